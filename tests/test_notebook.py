"""What someone in a notebook sees: help, reprs, progress, single strings and padded batches."""

import dataclasses
import itertools
import pydoc

import nbclient
import nbformat
import numpy as np
import pytest
import tiny
import tokenizers

import gptbert as gb
from gptbert.text.tokenizer import serialized
from gptbert.text.training import train_vocabulary

TEXTS = ["the dog", "", "a dog jumps over the lazy river", "over the lazy dog"]


@pytest.mark.parametrize("name", ["Training", "Pretrain", "Finetune"])
def test_help_describes_each_field(name):
    shown = " ".join(pydoc.plain(pydoc.render_doc(getattr(gb, name))).replace("|", " ").split())
    assert shown.count("Fields:") == 1 and "lr = None The peak learning rate." in shown
    for field in dataclasses.fields(getattr(gb, name)):
        description = field.metadata["help"] or field.metadata["python"]
        assert description and description[:20] in shown, field.name


def test_help_names_a_flag_that_differs_from_its_field():
    assert "The flag is --mask-rate." in " ".join(gb.Masked.__doc__.split())


def test_reprs_are_one_short_line():
    model = tiny.random_model("gpt")
    assert repr(model.tokenizer) == "<Tokenizer: 259 tokens, cased, special tokens: <|endoftext|> [CLS] [MASK]>"
    assert repr(model).startswith("<Model gpt-tiny: 2 layers, hidden size 16, ") and len(repr(model)) < 100


@pytest.mark.slow
def test_a_single_string_gives_its_result_alone():
    gpt, bert = tiny.random_model("gpt"), tiny.random_model("bert")
    assert [gpt.generate("ab", 3, 0)] == gpt.generate(["ab"], 3, 0)
    assert [gpt.score("ab", "c")] == gpt.score(["ab"], "c")
    assert [bert.fill_mask("a [MASK]")] == bert.fill_mask(["a [MASK]"])
    assert bert.embed("ab").tokens == [["[CLS]", "a", "b", "<|endoftext|>"]]
    assert len(gpt.tokenizer.with_tokens("<new>")) == len(gpt.tokenizer) + 1


@pytest.fixture(scope="module")
def wordpiece():
    return train_vocabulary(TEXTS, "wordpiece", 100, True)


@pytest.mark.parametrize("max_length", [8, 9, 12, 20])
@pytest.mark.parametrize("paired", [False, True])
def test_a_padded_batch_is_that_of_the_tokenizers_library(wordpiece, paired, max_length):
    peer = tokenizers.Tokenizer.from_str(serialized(wordpiece)[1].decode())
    peer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    peer.enable_truncation(max_length)
    peer.enable_padding()
    pairs = list(itertools.product(TEXTS, TEXTS))
    found = wordpiece(*zip(*pairs, strict=True) if paired else [TEXTS], truncation=True, max_length=max_length)
    expected = peer.encode_batch(pairs if paired else TEXTS)
    for ours, theirs in {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}.items():
        np.testing.assert_array_equal(found[ours], [getattr(each, theirs) for each in expected])


def test_a_gpt_vocabulary_adds_nothing_and_pads_with_its_end_token():
    tokenizer = gb.load_tokenizer("bytes")
    batch = tokenizer(["a", "bc"], padding="max_length", max_length=3)
    assert batch["input_ids"].tolist() == [[97, 256, 256], [98, 99, 256]]
    assert batch["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 0]]
    assert tokenizer("a", add_special_tokens=True)["input_ids"].tolist() == [[257, 97, 256]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_length": 5}, "Input 3 has 9 tokens"),
        ({"truncation": True}, "Give max_length"),
        ({"pairs": ["a"]}, "same number"),
        ({"pairs": TEXTS, "truncation": "only_second", "max_length": 8}, "Input 3 has 17 tokens"),
    ],
)
def test_a_batch_that_cannot_be_made_is_refused(wordpiece, arguments, message):
    with pytest.raises(gb.UsageError, match=message):
        wordpiece(TEXTS, **arguments)


CELL = """
from gptbert.console import note, progress, quiet
note("A note.")
with progress("Training", 1000) as show:
    for step in range(1, 1001):
        show(step, f"step {step}")
with progress("Running", 1, transient=True) as show:
    show(1, "quick")
with quiet(), progress("Unseen", 1) as show:
    show(1, "quiet")
"""


def test_in_a_real_kernel_progress_is_one_output_and_notes_are_plain_text(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    outputs = nbclient.execute(notebook, kernel_name="python3", startup_timeout=180).cells[0].outputs
    assert [each.text for each in outputs if each.output_type == "stream"] == ["A note.\n"]
    (bar,) = [each.data for each in outputs if each.output_type == "display_data"]
    assert bar["text/html"] == '<progress value="1000" max="1000"></progress> Training: step 1000'
