"""A decoder that is continued as an encoder and fine-tuned gives the same predictions in transformers."""

from pathlib import Path

import decoder_to_encoder
import numpy as np
import pytest
import texts
import tiny
import torch
import transformers
from peer_models import assert_close

import gptbert as gb

SETTINGS = {"steps": 3, "batch_size": 4, "seq_len": 16, "validation_tokens": 64}


def difference(start, corpus, folder, examples):
    train, dev = (texts.write_labelled(folder / f"{seed}.tsv", examples, seed) for seed in range(2))
    found = decoder_to_encoder.run(corpus, train, dev, folder, start, epochs=1, **SETTINGS)
    assert transformers.AutoConfig.from_pretrained(folder / "exported").model_type == "eurobert"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "exported")
    assert tokenizer.decode(tokenizer("a dog").input_ids) == "[CLS]a dog<|endoftext|>"
    shares = [each["probabilities"]["dog"] for each in gb.load(folder / "tuned").predict(["dog", "the fox walked"])]
    assert abs(shares[0] - shares[1]) > 1e-3  # so that agreement means something
    return found


@pytest.mark.slow
def test_from_fresh_weights(corpus, tmp_path):
    assert Path(decoder_to_encoder.__file__).read_text().count("\n") <= 40
    assert difference(tiny.arch("gpt-modern", vocab_size=320, init_std=0.3), corpus, tmp_path, 16) < 1e-5


def test_both_directions_export_with_their_input_format(tmp_path):
    encoder = tiny.random_model("gpt-modern").with_config(attention="bidirectional")
    encoder.export(tmp_path / "encoder")
    decoder = gb.load(tmp_path / "encoder").with_config(attention="causal")
    decoder.export(tmp_path / "decoder")
    for name, model, kind, expected in [
        ("encoder", encoder, transformers.AutoModelForMaskedLM, [257, 97, 98, 256]),
        ("decoder", decoder, transformers.AutoModelForCausalLM, [97, 98]),
    ]:
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / name)("ab").input_ids == expected
        np.testing.assert_array_equal(gb.load(tmp_path / name).tokenizer("ab")["input_ids"], [expected])
        assert_close(model.logits([expected]), kind.from_pretrained(tmp_path / name)(torch.tensor([expected])).logits)
    with pytest.raises(gb.UsageError, match="transformers"):
        tiny.random_model("gpt").with_config(attention="bidirectional").export(tmp_path / "gpt2")


@pytest.mark.slow
def test_from_smollm2(corpus, tmp_path):
    print(found := difference("HuggingFaceTB/SmolLM2-135M", corpus, tmp_path, 8))
    assert found < 1e-4
