"""A tokenizer's padded batches against transformers', with released vocabularies."""

import numpy as np
import pytest
import transformers

import gptbert as gb

FIRSTS = ["The dog.", "A rather unbelievable fox jumps over 3 lazy dogs in Zürich.", "One two three four five"]
SECONDS = ["It sleeps all day long, and then all through the night.", "Yes", "six seven eight nine ten"]


@pytest.mark.parametrize(
    "name",
    [
        "google/bert_uncased_L-2_H-128_A-2",
        "distilbert/distilgpt2",
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
    ],
)
def test_batches_are_equal(name):
    ours, theirs = gb.load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    for texts, options in [
        (["One text."], {}),
        ([FIRSTS], {"add_special_tokens": False}),
        ([FIRSTS], {"truncation": True, "max_length": 7}),
        ([FIRSTS, SECONDS], {"padding": "max_length", "max_length": 40}),
        *(([FIRSTS, SECONDS], {"truncation": True, "max_length": length}) for length in (8, 9, 12, 17)),
        ([FIRSTS[:1], SECONDS[:1]], {"truncation": "only_second", "max_length": 10}),
        ([SECONDS[:1], FIRSTS[:1]], {"truncation": "only_first", "max_length": 10}),
    ]:
        expected = theirs(*texts, **{"padding": True} | options, return_tensors="np", return_token_type_ids=True)
        for key, array in ours(*texts, **options).items():
            np.testing.assert_array_equal(array, expected[key], f"{key}, {options}")
