"""Pretraining opens a document as scoring and generating do."""

import dataclasses

import numpy as np
import tiny

import gptbert as gb
from gptbert.text.tokenizer import with_usage
from gptbert.text.usage import Usage


def test_a_decoder_reads_its_own_bos_before_each_document_and_still_predicts_the_end():
    usual, data = tiny.random_model("gpt"), [{"text": f"owl {number}"} for number in range(40)]
    end, bos = usual.tokenizer.special("end"), usual.tokenizer.special("cls")
    own = dataclasses.replace(usual, tokenizer=with_usage(usual.tokenizer, Usage(bos=bos)))
    before, after = (gb.dataset(tiny.settings("gpt", data, model=each, holdout=0)).batch(0) for each in (usual, own))
    opens = before["tokens"] == end
    assert opens.sum() > 4 and (after["tokens"][opens] == bos).all()
    np.testing.assert_array_equal(after["tokens"][~opens], before["tokens"][~opens])
    np.testing.assert_array_equal(after["targets"], before["targets"])
    assert after["tokens"].dtype == before["tokens"].dtype
