"""Training, scoring and prediction give a model the same tokens, however a tokenizer treats white space."""

import numpy as np
import pytest
import tiny
import tokenizers
from tokenizers import normalizers

import gptbert as gb
from gptbert.data.datasets.examples import Example
from gptbert.text.backends import Tokenizers


def layout_of(family, tokenizer=None):
    model = tiny.random_model(family, layers=1, context=64)
    return gb.Layout(model.config, tokenizer or model.tokenizer, 32)


@pytest.mark.parametrize("template", ["{q} A:", "{q} A: ", "{q}\\n\\n", "{q}\\n"])
def test_a_completion_is_trained_on_all_that_it_must_generate(template):
    layout = layout_of("gpt", tiny.random_model("gpt", layers=1).add_tokens(["\n4"]).tokenizer)
    task, examples = gb.Complete(template=template), [Example(("a",), ("4",))]
    trained, asked = (task.encode(examples, layout, training)[0].arrays for training in (True, False))
    assert trained["tokens"][: trained["scored"].argmax() + 1].tolist() == asked["tokens"].tolist()
    assert layout.tokenizer.decode(trained["targets"][trained["scored"] > 0][:-1]).strip() == "4"


@pytest.mark.parametrize(
    "options", [{"target": "{a} END", "stop": ("END",)}, {"target": "{a}<|endoftext|>", "special_tokens": True}]
)
def test_the_end_of_a_target_is_no_part_of_the_answer(options):
    examples = [Example(("q",), (options["target"].format(a=answer),)) for answer in ("Paris", "Rome")]
    assert gb.Complete(**options).score([{"text": "Paris"}] * 2, examples).metrics["exact_match"] == 0.5


@pytest.mark.parametrize(
    ("task", "rest"), [(gb.Complete(), ()), (gb.Span(), ("a dog",)), (gb.Choice(), ("", "a", "b"))]
)
def test_a_text_for_predict_is_trimmed_as_one_in_a_file_is(task, rest):
    rows = task.encode([Example((text, *rest), None) for text in ("Who?", " Who?\n")], layout_of("gpt"), False)
    np.testing.assert_array_equal(*(row.arrays["tokens"] for row in rows))


def test_a_tokenizer_that_adds_its_own_space_gets_no_second_one():
    pieces = ["▁", "a", "b", "▁a", "▁b"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, [("▁", "a"), ("▁", "b")])
    )
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])  # as Llama 2's
    tokenizer = gb.Tokenizer(Tokenizers(inner.to_str().encode()), {})
    task = gb.Tag(labels=("X", "Y"))
    (row,) = task.encode([task.example(["a", "b"], "")], layout_of("gpt", tokenizer), False)
    assert tokenizer.tokens(row.arrays["tokens"]) == ["▁a", "▁b"]


def test_a_frozen_decoder_says_no_answer_outside_the_passage(tmp_path):
    train = [{"question": "Who?", "context": "to Lyon", "answers": {"text": ["Lyon"], "answer_start": [3]}}]
    model = tiny.random_model("gpt", layers=1)
    settings = gb.Finetune(model=model, task=gb.Span(), train=train, freeze_backbone=True, epochs=1, out=tmp_path)
    assert gb.inspect(settings)[0]["ids"][0][-2:] == [ord("n"), model.tokenizer.special("end")]
    assert gb.finetune(settings).flops is None  # the backbone's share is not known
    assert gb.finetune(settings).resumed_from == 1


def test_a_space_after_a_template_changes_no_normalised_score():
    model, rows = tiny.random_model("gpt", layers=1), [{"q": "q", "a": a, "b": "b", "label": 0} for a in "acdefghijklm"]

    def predictions(template):
        task = gb.prompting.Prompt(template=template, choices=("{a}", "{b}"), normalization="unconditional")
        return [each["prediction"] for each in gb.evaluate(gb.Evaluate(model=model, task=task, data=rows)).records]

    assert predictions("{q}:") == predictions("{q}: ")


def test_a_space_after_a_template_is_no_choice():
    task, rows = gb.prompting.Prompt(template="{q}: ", choices=("{a}", "b")), [{"q": "q", "a": "", "label": 0}]
    with pytest.raises(gb.UsageError, match="empty choice"):
        gb.evaluate(gb.Evaluate(model=tiny.random_model("gpt", layers=1), task=task, data=rows))
