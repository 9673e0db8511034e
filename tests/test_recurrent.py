"""ELMo, CoVe and the LSTM language model."""

import dataclasses
import functools
import gzip
import itertools
import random

import flax.linen as nn
import jax
import numpy as np
import pytest
import texts
import tiny

import gptbert as gb
from gptbert.baselines.characters import spelt_words, word_starts
from gptbert.baselines.lstm import LstmWeights
from gptbert.data.datasets.examples import Example
from gptbert.data.datasets.vectors import read_vectors
from gptbert.data.io.source import Source
from gptbert.nn.network import parameter_shapes
from gptbert.text.spellings import PAD, SENTENCE_START, WORD_END, WORD_START
from gptbert.text.tokenizer import spellings_of
from gptbert.text.training import train_vocabulary

TEXT = "the remarkable dog walked over the little river"


@pytest.fixture(scope="module")
def pieces():
    """Few enough that long words are divided."""
    tokenizer = train_vocabulary([texts.document(0, 200)], "wordpiece", 110, False)
    assert len(tokenizer.encode("remarkable")) > 1 == len(tokenizer.encode("the"))
    return tokenizer


def find(tokenizer, token):
    return tokenizer.tokens(range(len(tokenizer))).index(token)


def test_the_lstm_is_flaxs_in_both_directions_and_starts_afresh_in_each_document():
    x = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
    lstm = LstmWeights(4).init_with_output(jax.random.key(0), 3)[0]._replace(bias_G=np.linspace(-1, 1, 16))
    params = {}
    for number, gate in enumerate("ifgo"):
        own = np.s_[..., 4 * number : 4 * number + 4]
        params[f"i{gate}"] = {"kernel": lstm.input_IG[own]}
        params[f"h{gate}"] = {"kernel": lstm.recurrent_OG[own], "bias": lstm.bias_G[own] + (gate == "f")}
    for backward in (False, True):
        flaxs = functools.partial(
            nn.RNN(nn.LSTMCell(4), reverse=backward, keep_order=True).apply, {"params": {"cell": params}}
        )
        found = lstm.over(x, np.array([[0, 0, 1, 1, 1, 1]] * 2), backward)
        np.testing.assert_allclose(found, np.concatenate([flaxs(x[:, :2]), flaxs(x[:, 2:])], axis=1), atol=1e-6)


def test_the_papers_elmo_has_its_93_6_million_parameters_below_the_softmax():
    shapes = parameter_shapes(gb.preset("elmo"))
    size = sum(leaf.size for leaf in jax.tree.leaves([shapes["tokens"], shapes["backbone"]]))
    assert round(size / 1e6, 1) == 93.6


def test_elmo_reads_whole_words_as_bytes(pieces):
    ids = np.array([[pieces.special("cls"), *pieces.encode("remarkable dog understanding")]])
    words = spelt_words(spellings_of(pieces), ids, word_starts(spellings_of(pieces), ids, None), 12)[0, :4].tolist()
    spelt = [[SENTENCE_START], b"remarkable", b"dog", b"understand"]
    assert words == [[WORD_START, *word, WORD_END, *[PAD] * (10 - len(word))] for word in spelt]


def test_neither_of_elmos_directions_sees_its_target(pieces, corpus):
    model = tiny.random_model("elmo", pieces)
    batch = tiny.dataset("elmo", corpus, tokenizer=pieces, seq_len=32, batch_size=1).batch(0)
    states = jax.jit(lambda tokens: model.network().run(model.params, lambda network: network(tokens)))
    tokens, (forward, backward) = batch["tokens"][0], np.split(states(batch["tokens"])[0], 2, axis=-1)
    starts = [i for i, token in enumerate(pieces.tokens(tokens)) if i < 2 or not token.startswith("##")]
    words = list(itertools.pairwise(starts[1:]))
    assert any(end - start > 1 for start, end in words)
    assert np.flatnonzero(batch["scored"][0, 0]).tolist() == [start - 1 for start, _ in words]
    assert np.flatnonzero(batch["scored"][0, 1]).tolist() == [end for _, end in words]
    for start, end in words[1:]:
        target = tokens[start] if end - start == 1 else pieces.special("unk")
        assert batch["targets"][0, 0, start - 1] == batch["targets"][0, 1, end] == target
        for place in {start, end - 1}:  # a word's last piece must not reach its first's neighbour, nor the reverse
            other = batch["tokens"].copy()
            other[0, place] = next(
                i
                for i in map(functools.partial(find, pieces), ["##q", "##z"] if place > start else ["q", "z"])
                if i != tokens[place]
            )
            new_forward, new_backward = np.split(states(other)[0], 2, axis=-1)
            np.testing.assert_array_equal(new_forward[:start], forward[:start])
            np.testing.assert_array_equal(new_backward[end:], backward[end:])
            assert (new_forward[start] != forward[start]).any() and (new_backward[end - 1] != backward[end - 1]).any()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lstm", "elmo", "cove"])
def test_padding_changes_nothing_and_context_changes_a_word(family, pieces):
    model = tiny.random_model(family, pieces, context=64)
    sentences = ["the dog", "a dog", TEXT]
    together = model.embed(sentences, layers=(0, -1), pooling="word").vectors
    np.testing.assert_allclose(model.embed(sentences[:1], (0, -1), "word").vectors[0], together[0], atol=1e-6)
    (one_static, one), (other_static, other) = (np.split(each[1], 2) for each in together[:2])
    np.testing.assert_allclose(one_static, other_static, atol=1e-6)
    assert np.abs(one - other).max() > 1e-3

    ids = np.array([pieces.encode(TEXT)])
    padded = np.pad(ids, ((0, 0), (0, 5)), constant_values=find(pieces, "##z"))
    run = functools.partial(model.network().run, model.params, gb.nn.Network.__call__)
    np.testing.assert_allclose(run(padded, np.array([ids.size]))[:, : ids.size], run(ids), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "change"),
    [("lstm", {"cells": 16}), ("elmo", {"cells": 8}), ("elmo", {"filters": (4, 4)}), ("elmo", {"word_bytes": 5})],
)
def test_each_size_changes_the_states(family, change, pieces):
    one, other = (tiny.random_model(family, pieces, layers=1, **each).embed([TEXT]).vectors for each in ({}, change))
    assert np.abs(one - other).max() > 1e-4


def test_mean_pooling_gives_the_head_the_mean_of_the_real_states():
    states, lengths = np.arange(12.0).reshape(1, 3, 4), np.array([2])
    for mean_pooled, expected in ((True, [2, 3, 4, 5]), (False, [0, 1, 2, 3])):
        network = gb.nn.Network(tiny.arch("bert", mean_pooled=mean_pooled))
        assert network.run({}, gb.nn.Network.summary, states, lengths)[0].tolist() == expected


@pytest.mark.slow
def test_elmo_resumes_loads_and_serves_as_frozen_features(pieces, corpus, tmp_path):
    def stop(model, step):
        raise KeyError

    settings = tiny.settings("elmo", corpus, tmp_path / "whole", tokenizer=pieces, checkpoint_every=2)
    whole, broken = gb.pretrain(settings), dataclasses.replace(settings, out=tmp_path / "broken")
    with pytest.raises(KeyError):
        gb.pretrain(dataclasses.replace(broken, callback=stop, callback_every=3))
    assert gb.pretrain(broken).resumed_from == 2
    tiny.assert_trees_equal(gb.load(broken.out).params, whole.model.params)
    assert whole.metrics["loss"] == pytest.approx((whole.metrics["forward_loss"] + whole.metrics["backward_loss"]) / 2)

    examples, task = [("the dog", "dog"), ("a fox", "fox")], gb.Classify(head_layers=(0, 1, 2), combine="mix")
    tuning = gb.Finetune(model=whole.out, task=task, train=examples, freeze_backbone=True, out=tmp_path / "tuned")
    tuned = gb.finetune(dataclasses.replace(tuning, epochs=20, lr=0.1)).model
    assert [each["label"] for each in tuned.predict(["the dog", "a fox"])] == ["dog", "fox"]
    assert np.ptp(tuned.params["head"]["mix"]) > 0
    tiny.assert_trees_equal(tuned.params["backbone"], whole.model.params["backbone"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), [("elmo-tiny", {}), ("lstm-tiny", {})])
def test_a_tiny_recurrent_model_learns_more_than_word_frequencies(name, changes, real_data, tmp_path):
    text = {"data": real_data / "tinyshakespeare/input.txt", "tokenizer": "wordpiece", "validation_tokens": 4096}
    arch = gb.preset(name, vocab_size=2048, **changes)
    settings = gb.Pretrain(arch=arch, **text, steps=200, batch_size=16, seq_len=32, log_every=1, out=tmp_path)
    batches = map(gb.dataset(settings).batch, range(40))
    targets = [each["targets"][each["scored"]] if "scored" in each else each["tokens"].ravel() for each in batches]
    counts = np.unique_counts(np.concatenate(targets)).counts
    unigram_entropy = -(counts * np.log(counts / counts.sum())).sum() / counts.sum()
    assert np.mean(tiny.losses(gb.pretrain(settings).out)[-20:]) < unigram_entropy - 0.3  # one batch varies by 0.14


def test_elmo_answers_with_whole_words(pieces):
    task, passage = gb.Span(), "the remarkable understanding"
    rows = task.encode([Example(("who", passage), None, "")], gb.Layout(tiny.arch("elmo"), pieces, 32), False)
    (found,) = task.decode([np.zeros((32, 2))], rows, [Example(("who", passage), None, "")])
    assert {"remarkable", passage} <= {each["answer"] for each in found["candidates"]}
    assert all(set(each["answer"].split()) <= set(passage.split()) for each in found["candidates"])


def test_a_translator_keeps_its_direction(tmp_path):
    english, german = tmp_path / "a.en", tmp_path / "a.de"
    english.write_text("the dog\na fox\n")
    german.write_text("der Hund\nein Fuchs\n")
    files = {"train": [english, german], "dev": [english, german], "out": tmp_path / "run"}
    settings = gb.Finetune(arch=tiny.arch("cove", layers=1), task=gb.Translate(), epochs=1, **files)
    with pytest.raises(gb.UsageError, match="translates en to de"):
        gb.finetune(dataclasses.replace(settings, dev=[german, english]))
    task = gb.load(gb.finetune(settings).out).task
    assert task.read(Source.of([german, english]))[0].texts == ("the dog",)


def test_a_run_that_trains_a_vocabulary_and_adds_marks_and_vectors_is_found_again(tmp_path):
    (glove := tmp_path / "glove.txt").write_text(f"unseen{' 1' * 8}\n")
    arch, examples = tiny.arch("lstm", layers=1, width=8), [("a dog", 0), ("a fox", 1)]
    settings = gb.Finetune(arch=arch, tokenizer="wordpiece", word_vectors=glove, train=examples, out=tmp_path / "run")
    assert gb.finetune(settings).model.fingerprint == gb.finetune(settings).model.fingerprint
    glove.write_text(f"unseen{' 2' * 8}\n")
    with pytest.raises(gb.UsageError, match="word_vectors"):
        gb.finetune(settings)


def test_the_lstm_generates_what_its_logits_say():
    model = tiny.random_model("lstm")
    ids = model.tokenizer.encode("ab")
    for _ in range(3):
        ids.append(int(tiny.log_probabilities(model, ids)[-1].argmax()))
    assert model.generate(["ab"], 3, temperature=0) == [model.tokenizer.decode(ids[2:])]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda pieces, corpus: gb.preset("elmo-tiny", heads=2), "heads: no effect on elmo-tiny"),
        (lambda pieces, corpus: gb.preset("gpt-tiny", cells=8), "no effect on a Transformer"),
        (lambda pieces, corpus: tiny.dataset("bert", corpus, objective=gb.TwoWay()), "each sees its targets"),
        (lambda pieces, corpus: tiny.dataset("elmo", corpus), "needs a WordPiece vocabulary"),
        (lambda pieces, corpus: tiny.dataset("cove", corpus), "translate"),
        (lambda pieces, corpus: tiny.dataset("lstm", corpus, attention_dropout=0.1), "has no attention"),
        (lambda pieces, corpus: tiny.random_model("elmo", pieces).fill_mask(["a [MASK]"]), "do not predict tokens"),
        (lambda pieces, corpus: tiny.random_model("cove", pieces).export(corpus.parent / "none"), "cannot express"),
    ],
)
def test_refusals(mistake, message, pieces, corpus):
    with pytest.raises(gb.UsageError, match=message):
        mistake(pieces, corpus)


@pytest.mark.slow
def test_cove_learns_to_translate_over_fixed_vectors_and_its_encoder_is_reused(tmp_path):
    words, draws = {"dog": "Hund", "fox": "Fuchs", "river": "Fluß", "house": "Haus"}, random.Random(0)
    sources = [draws.choices(list(words), k=draws.randint(4, 5)) for _ in range(288)]
    pairs = [(" ".join(source), " ".join(words[word] for word in reversed(source))) for source in sources]
    vectors = dict(zip([*words, "unseen"], np.eye(8, dtype=np.float32), strict=False))
    (glove := tmp_path / "glove.txt").write_text("".join(f"{w} {' '.join(map(str, v))}\n" for w, v in vectors.items()))
    settings = gb.Finetune(
        arch=tiny.arch("cove", layers=1),
        task=gb.Translate(),
        train=pairs[:256],
        dev=pairs[256:],
        word_vectors=glove,
        epochs=100,
        lr=0.03,
        dropout=0,
        validate_every=0,
        checkpoint_every=0,
        out=tmp_path / "cove",
    )
    result, model = gb.finetune(settings), gb.load(settings.out)
    assert result.metrics["bleu"] > 0.8 and result.details["bleu_of_copying"] == 0
    assert model.predict([pairs[0][0]]) == [{"text": pairs[0][1]}]
    short = gb.evaluate(gb.Evaluate(model=model, task=gb.Translate(max_new_tokens=1), data=pairs[256:]))
    assert short.metrics["bleu"] < 0.1
    found = model.embed(["dog unseen Hund"], pooling="word").vectors[0]
    np.testing.assert_array_equal(found[:, :8], [vectors["dog"], vectors["unseen"], np.zeros(8)])

    onward = gb.Finetune(model=model, train=[("dog", 0), ("fox", 1)], freeze_backbone=True, out=tmp_path / "onward")
    tiny.assert_trees_equal(gb.finetune(onward).model.params["backbone"], model.params["backbone"])


@pytest.mark.parametrize(
    "content",
    [
        "a 1 2\nb -3 4e-1\n",
        "\ufeff2 2\r\na 1 2 \r\n\r\nb -3 0.4 \r\n",
        "a\t1\t2\n. . . 5 6\nb\t-3\t.4",
    ],
)
def test_vectors_as_glove_word2vec_and_windows_write_them(content, tmp_path):
    (path := tmp_path / "vectors.txt.gz").write_bytes(gzip.compress(content.encode()))
    found = {word: vector.tolist() for word, vector in read_vectors(path, 2, "utf-8-sig")}
    assert found == {"a": [1, 2], "b": [-3, pytest.approx(0.4)]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no vectors"),
        ("a 1 2 3\n", "line 1, has 3 number"),
        ("a 1 2\nb 1 2 3\n", "line 2, has 3 number"),
        ("a 1 2\nb 1,5 2\n", "line 2, is not a word and its numbers"),
        ("a 1 nan\n", "not finite"),
    ],
)
def test_bad_vectors(content, message, tmp_path):
    (path := tmp_path / "vectors.txt").write_text(content)
    with pytest.raises(gb.UsageError, match=message):
        list(read_vectors(path, 2, "utf-8-sig"))
