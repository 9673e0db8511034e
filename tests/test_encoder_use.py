"""Benchmarks for encoders, inputs that are too long, and the attention weights of shared blocks."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.cli.main import main


def pseudo_log_likelihood(model, context, answer):
    cls, end, mask = map(model.tokenizer.special, ("cls", "end", "mask"))
    ids = np.array([cls, *(context + answer).encode(), end])
    places = range(1 + len(context), len(ids) - 1)
    hidden = (tiny.log_probabilities(model, np.where(np.arange(len(ids)) == at, mask, ids)) for at in places)
    return sum(each[at, ids[at]] for each, at in zip(hidden, places, strict=True))


def ranked(model, file, prompt, *choices):
    data = file("a.tsv", f"text\tone\tother\tlabel\n{prompt}\t{choices[0]}\t{choices[1]}\t0\nx\ta\tb\t1\n")
    task = gb.prompting.Prompt(template="{text}", choices=("{one}", "{other}"))
    return gb.evaluate(gb.Evaluate(model=model, task=task, data=data))


def test_an_encoder_ranks_choices_by_pseudo_log_likelihood(file):
    model, prompt = tiny.random_model("bert"), "abcdefghijklmnopqrstuvwxyz"
    result = ranked(model, file, prompt, "no", "maybe")
    expected = [pseudo_log_likelihood(model, prompt, " no"), pseudo_log_likelihood(model, prompt[:24], " maybe")]
    np.testing.assert_allclose(result.records[0]["log_probabilities"], expected, rtol=1e-4)
    assert "1 prompt(s) were cut" in result.protocol and "ranks by pseudo-log-likelihood" in result.protocol
    for task in (gb.prompting.Prompt(template="{text}"), "lambada"):
        with pytest.raises(gb.UsageError, match="needs causal attention"):
            gb.evaluate(gb.Evaluate(model=model, task=task, data=file("b.jsonl", '{"text": "a b"}')))


def test_an_encoder_takes_cola(file):
    model, text = tiny.random_model("bert"), "abcdefghijklmnopqrstuvwxyz0123456"
    result = gb.evaluate(gb.Evaluate(model=model, task="cola", data=file("a.tsv", f"text\tlabel\n{text}\t1\nb\t0\n")))
    total = pseudo_log_likelihood(model, "", text[:30]) + pseudo_log_likelihood(model, text[3:30], text[30:])
    assert result.records[0]["score"] == pytest.approx(total / 33, rel=1e-4)
    assert "pseudo-log-likelihood per token" in result.protocol


def test_a_choice_longer_than_the_context_is_cut_and_counted(file):
    model, long = tiny.random_model("gpt"), "the quick brown fox jumps over the lazy dog"
    result, ids = ranked(model, file, "Q:", long, "no"), list(long.encode())[-33:]
    expected = tiny.log_probabilities(model, ids[:-1])[np.arange(32), ids[1:]].sum()
    assert result.records[0]["log_probabilities"][0] == pytest.approx(expected, rel=1e-4)
    assert result.count == 2 and "1 answer(s) were longer than the context" in result.protocol


@pytest.mark.parametrize("side", ["right", "left"])
def test_embed_cuts_a_long_text_only_if_asked(side):
    model, text = tiny.random_model("bert"), "the quick brown fox jumps over the lazy dog"[1:-1]
    model.tokenizer.usage = dataclasses.replace(model.tokenizer.usage, truncation_side=side)
    with pytest.raises(gb.UsageError, match=r"Text 2 is longer than the context of 32.*truncate"):
        model.embed(["a", text])
    cut, short = (model.embed(each, pooling="word", truncate=True) for each in (text, text[:30]))
    if side == "left":
        short = model.embed(text[-30:], pooling="word")
    whole = np.s_[:] if side == "right" else np.s_[1:]
    assert cut.tokens == short.tokens and cut.words[0] == short.words[0][whole]
    np.testing.assert_allclose(cut.vectors[0], short.vectors[0][whole], atol=1e-5)


def test_embed_names_the_line_that_is_too_long(file, tmp_path, capsys):
    tiny.random_model("bert").save(tmp_path / "model")
    with pytest.raises(SystemExit):
        main(["embed", "--model", str(tmp_path / "model"), "--data", str(file("a.tsv", f"text\na\n{'b' * 40}\n"))])
    assert "a.tsv, line 3" in capsys.readouterr().err


class Cycle(nn.Module):
    config: gb.Config

    @nn.compact
    def __call__(self, x_BTD, context):
        first, second = (gb.nn.Block(self.config, name=name) for name in ("z", "a"))
        return second(first(second(first(x_BTD, context), context), context), context)


def test_attention_weights_show_every_call_of_a_shared_block_in_order():
    shared, plain = tiny.random_model("gpt", layers=1, block=Cycle), tiny.random_model("gpt", layers=4)
    backbone = dict(shared.params["backbone"])
    blocks = backbone.pop("layer_0")
    backbone |= {f"layer_{layer}": blocks[name] for layer, name in enumerate("zaza")}
    plain = dataclasses.replace(plain, params=shared.params | {"backbone": backbone})
    found, expected = (model.embed("abc", attention=True).attention[0] for model in (shared, plain))
    assert found.shape == (4, 2, 3, 3)
    np.testing.assert_allclose(found, expected, atol=1e-5)
