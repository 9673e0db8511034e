"""A run's input format: a new model's, a kept head's, and that of a run that began under earlier defaults."""

import dataclasses

import pytest
import tiny
from test_declared_use import END, decoder, log_probability, released

import gptbert as gb
from gptbert.text.tokenizer import with_usage
from gptbert.text.usage import Usage


def test_fresh_weights_do_not_take_the_bos_of_a_borrowed_vocabulary(corpus, tmp_path):
    released(decoder(), tmp_path, {"bos_token": "<|go|>"})
    start = tiny.dataset("gpt", corpus, tokenizer=tmp_path).model
    model = dataclasses.replace(start, params=tiny.random_params(start.config))
    assert model.score("a")["log_probability"] == pytest.approx(log_probability(model, [END, *b"a"], 1), abs=1e-4)


def test_a_decoders_kept_head_gets_no_new_special_tokens():
    model, head = decoder(), {"head": {"linear": {}}}
    model = dataclasses.replace(model, task=gb.Classify(labels=("x", "y")), params=model.params | head)
    assert gb.inspect(gb.Finetune(model=model, keep_head=True, train=[("ab", "x")]))[0]["ids"] == [[*b"ab"]]


def test_a_run_keeps_the_truncation_side_and_the_units_that_it_began_with(tmp_path):
    model = released(tiny.random_model("bert", layers=1), tmp_path / "given", {"truncation_side": "left"})
    earlier = dataclasses.replace(model, tokenizer=with_usage(model.tokenizer, Usage(recorded=False)))
    options = {"train": [("abcdef", 100), ("ghijkl", 300)], "seq_len": 5, "epochs": 1, "out": tmp_path / "run"}
    first = gb.finetune(gb.Finetune(model=earlier, task=gb.Regress(label_scale=1), **options))
    with tiny.edited_spec(first.out) as spec:  # as if that had been the default
        spec["data"]["carried"]["defaults"].append("task.label_scale")
    again = gb.finetune(gb.Finetune(model=model, task=gb.Regress(), **options))
    assert again.resumed_from == 1 and again.model.predict("abcdef") == first.model.predict("abc")
