"""Masked-LM rows: units, rates, replacements and sentence pairs."""

import re

import jax
import numpy as np
import pytest
import texts
import tiny
from test_text import KINDS, trained

import gptbert as gb

UNITS = ["token", "word", "ngram", "span"]


def draw(data, tokenizer=None, rows=512, seq_len=64, step=0, run=None, **objective):
    tokenizer = tokenizer or trained("wordpiece")
    options = {"arch": tiny.arch("bert", context=512), "tokenizer": tokenizer, "batch_size": rows, "seq_len": seq_len}
    dataset = tiny.dataset("bert", data, objective=gb.Masked(**objective), holdout=0, **options | (run or {}))
    batch = dataset.batch(step)
    original, chosen = dataset.task.uncorrupted(batch)
    maskable = ~tokenizer.is_control[original] & (np.arange(seq_len) < batch["lengths"][:, None])
    return batch, original, chosen, maskable


def chosen_words(original, chosen):
    """For each row, each run of chosen tokens as a list of words; by WordPiece's own prefix."""
    for ids, marks in zip(original, chosen, strict=True):
        shown = " ".join(
            token if mark else "|" for token, mark in zip(trained("wordpiece").tokens(ids), marks, strict=True)
        )
        yield [run.split() for run in shown.replace(" ##", "").split("|") if run.strip()]


def test_the_worked_example(tmp_path):
    vocabulary = [
        "the",
        "la",
        "[MASK]",
        "##zy",
        "dog",
        "[SEP]",
        "naps",
        "[UNK]",
        "[CLS]",
    ]  # no padding id, and 0 is a word
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    (tmp_path / "a.txt").write_text("the lazy dog naps " * 2)
    tokenizer = gb.load_tokenizer(tmp_path / "vocab.txt")

    def choices(**objective):
        _, original, chosen, _ = draw(tmp_path / "a.txt", tokenizer, seq_len=7, sentence_task="none", **objective)
        return {" ".join(tokenizer.tokens(ids[marks])) for ids, marks in zip(original, chosen, strict=True)}

    assert choices(unit="token") == {"the", "la", "##zy", "dog", "naps"}
    assert choices(unit="word", rate=0.4) == {"la ##zy", "the dog", "the naps", "dog naps"}
    assert choices(unit="ngram", lengths=(2,), rate=0.6) - {"the la ##zy dog naps"} == {
        "the la ##zy",
        "la ##zy dog",
        "dog naps",
    }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", UNITS[1:])
def test_a_word_is_chosen_whole_or_not_at_all_at_the_requested_rate(kind, unit, corpus):
    tokenizer = trained(kind)
    _, original, chosen, maskable = draw(corpus, tokenizer, rows=256, seq_len=128, unit=unit, sentence_task="none")
    spellings = tokenizer.tokens(range(len(tokenizer)))
    if kind == "wordpiece":
        continues = np.array([token.startswith("##") for token in spellings])[original[:, 1:]]
    else:  # a letter or digit straight after another, or after a lone space
        opens, closes = (
            np.array([bool(re.search(p, t)) for t in spellings]) for p in ("^[a-zA-Z0-9]", "[a-zA-Z0-9Ġ▁]$")
        )
        continues = opens[original[:, 1:]] & closes[original[:, :-1]]
    continues &= maskable[:, 1:] & maskable[:, :-1]
    assert (continues & chosen[:, 1:]).sum() > 500
    np.testing.assert_array_equal(chosen[:, 1:][continues], chosen[:, :-1][continues])
    assert chosen.sum() / maskable.sum() == pytest.approx(0.15, abs=0.003)


def test_chinese_words_are_masked_whole_by_jieba_or_a_word_list(tmp_path):
    (tmp_path / "a.txt").write_text("北京是中国的首都。" * 20)
    (tmp_path / "words").write_text("北京是\n中国的\n首都\n")
    tokenizer = trained("wordpiece")

    def choices(**run):
        found = draw(tmp_path / "a.txt", rows=200, seq_len=11, unit="word", rate=1 / 3, sentence_task="none", run=run)
        return {"".join(tokenizer.tokens(ids[marks])) for ids, marks in zip(found[1], found[2], strict=True)}

    assert all(re.fullmatch("(北京)?是?(中国)?的?(首都)?。?", text) for text in choices()) and "北京的" in choices()
    assert choices(segmenter=tmp_path / "words") == {"北京是", "中国的", "首都。"}


def test_the_unit_changes_which_positions_are_chosen_and_not_how_many(corpus):
    found = {unit: draw(corpus, unit=unit, seq_len=128) for unit in UNITS}
    counts = found["token"][2].sum(axis=1)
    for unit in UNITS[1:]:
        np.testing.assert_array_equal(found[unit][1], found["token"][1])  # the arms read the same text
        assert found[unit][2].sum() == pytest.approx(counts.sum(), rel=0.01)
    runs = [np.mean([len(run) for row in chosen_words(*found[unit][1:3]) for run in row]) for unit in UNITS[1:]]
    assert runs[0] + 0.3 < runs[1] < runs[2] - 0.3


@pytest.mark.parametrize("length", [2, 3])
def test_fixed_ngrams_take_that_many_whole_words(length, corpus):
    _, original, chosen, maskable = draw(corpus, unit="ngram", lengths=(length,), seq_len=128, short_pairs=0)
    assert {len(run) % length for row in chosen_words(original, chosen) for run in row} == {0}
    assert chosen.sum() / maskable.sum() == pytest.approx(0.15, abs=0.003)


@pytest.mark.parametrize(
    ("objective", "shares"),
    [
        ({"unit": "ngram"}, [6 / 11, 3 / 11, 2 / 11]),
        ({"unit": "ngram", "lengths": (1, 2, 3, 4), "length_weights": (4, 3, 2, 1)}, [0.4, 0.3, 0.2, 0.1]),
        ({"unit": "span"}, 0.8 ** np.arange(10) / (0.8 ** np.arange(10)).sum()),
    ],
)
def test_unit_lengths_follow_their_odds(objective, shares, tmp_path):
    (tmp_path / "a.txt").write_text("a " * 100_000)
    tokenizer = trained("wordpiece")
    # With one fate for each unit, and few of them masked, runs of [MASK] seldom touch.
    options = {"rate": 0.5, "mix": (0.05, 0, 0.95), "replace_by": "unit", "sentence_task": "none", "seq_len": 512}
    masked = draw(tmp_path / "a.txt", rows=1024, **options, **objective)[0]["tokens"] == tokenizer.special("mask")
    edges = np.flatnonzero(np.diff(masked.ravel()))
    found = np.bincount(edges[1::2] - edges[::2])[1 : len(shares) + 1] / (len(edges) / 2)
    np.testing.assert_allclose(found, shares, atol=0.03)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("seq_len", [16, 512])
def test_the_rate_holds_at_each_length_early_and_late_and_no_control_token_is_chosen(unit, seq_len, corpus):
    _, _, chosen, maskable = draw(corpus, rows=2**16 // seq_len, seq_len=seq_len, unit=unit, sentence_task="none")
    assert not (chosen & ~maskable).any()
    for half in np.split(np.arange(seq_len), 2):
        assert chosen[:, half].sum() / maskable[:, half].sum() == pytest.approx(0.15, abs=0.012)


@pytest.mark.parametrize("mix", [(0.8, 0.1, 0.1), (0.0, 0.2, 0.8)])
def test_replacements_follow_the_mix_and_are_ordinary_tokens(mix, corpus):
    tokenizer = trained("wordpiece")
    batch, original, chosen, maskable = draw(corpus, rows=2048, mix=mix)
    assert not (chosen & ~maskable).any() and (batch["tokens"] == original)[~chosen].all()
    now, was = batch["tokens"][chosen], original[chosen]
    masked, kept = now == tokenizer.special("mask"), now == was
    np.testing.assert_allclose([masked.mean(), (~masked & ~kept).mean(), kept.mean()], mix, atol=0.01)
    assert set(now[~masked & ~kept]) == set(range(5, len(tokenizer)))
    assert batch["hidden"].sum() == masked.sum()


def test_masks_are_redrawn_each_epoch_and_ignore_global_random_state(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 61 + " ")
    options = {"tokenizer": trained("bytes"), "rows": 1, "sentence_task": "none"}
    first, second = (draw(tmp_path / "a.txt", step=step, **options) for step in (0, 1))
    np.random.seed(1)
    tiny.assert_trees_equal(draw(tmp_path / "a.txt", **options), first)
    assert (first[1] == second[1]).all() and (first[2] != second[2]).any()


def test_a_masking_rule_of_ones_own(corpus):
    vowels = list(b"aeiou")
    _, original, chosen, _ = draw(
        corpus, trained("bytes"), unit=lambda ids, words: np.where(np.isin(ids, vowels), words, -1)
    )
    assert chosen.sum() > 3000 and set(original[chosen]) == set(vowels)


def segments(batch, original):
    for ids, length, kinds in zip(original, batch["lengths"], batch["segments"], strict=True):
        first = int((kinds[:length] == 0).sum())
        assert (ids[0], ids[first - 1], ids[length - 1]) == (257, 256, 256) and (ids[:length] >= 256).sum() == 3
        yield bytes(ids[1 : first - 1].tolist()).decode(), bytes(ids[first : length - 1].tolist()).decode()


@pytest.mark.parametrize("sentences", [60, 12, 3])
def test_next_sentences_are_half_true_and_half_from_another_document(sentences, tmp_path):
    data = texts.write_documents(tmp_path, 12, sentences)
    documents = [texts.document(index, sentences) for index in range(12)]
    batch, original, *_ = draw(data, trained("bytes"), rows=3000, seq_len=256)
    pairs = list(segments(batch, original))
    for (a, b), label in zip(pairs, batch["labels"], strict=True):
        home = {index for index, text in enumerate(documents) if a in text}
        assert home and any(a + b in documents[index] for index in home) == (label == 0)
        assert label == 0 or any(b in text for index, text in enumerate(documents) if index not in home)
    assert batch["labels"].mean() == pytest.approx(0.5, abs=0.03) and batch["labelled"].all()
    # Nothing but the text gives the label away.
    for cue in (
        lambda a, b: a.endswith("."),
        lambda a, b: b.startswith(" D"),
        lambda a, b: b.endswith("."),
        lambda a, b: len(b) / 256,
        lambda a, b: len(a + b) / 256,
    ):
        true, false = (
            np.mean([cue(*pair) for pair, label in zip(pairs, batch["labels"], strict=True) if label == k])
            for k in (0, 1)
        )
        assert true == pytest.approx(false, abs=0.05)
    assert np.mean([a.endswith(".") and b.startswith(" D") for a, b in pairs]) > 0.95


def test_sentence_order_swaps_neighbours_even_in_one_document(tmp_path):
    text = (texts.write_documents(tmp_path, 1, 300) / "000.txt").read_text()
    batch, original, *_ = draw(tmp_path, trained("bytes"), seq_len=256, sentence_task="sop")
    for (a, b), label in zip(segments(batch, original), batch["labels"], strict=True):
        assert (text.index(a) > text.index(b)) == label and abs(text.index(a) - text.index(b)) < 400
    assert batch["labels"].mean() == pytest.approx(0.5, abs=0.06)
    with pytest.raises(gb.UsageError, match="only one"):
        draw(tmp_path)


def test_chinese_pairs_divide_at_sentence_ends(tmp_path):
    (tmp_path / "a.txt").write_text("北京是中国的首都。" * 50 + "\n" + "我们喜欢语言！" * 50)
    batch, original, *_ = draw(tmp_path / "a.txt", seq_len=40, run={"documents": "line"})
    before_separator = original[np.arange(512), batch["segments"].argmax(axis=1) - 2]
    assert set(trained("wordpiece").tokens(before_separator)) == {"。", "！"}


def test_short_pairs_and_the_sentence_rule_take_effect(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.txt").write_text("the dog\n" * 400)
    assert draw(tmp_path, short_pairs=0, run={"sentences": "line"})[0]["lengths"].min() > 55
    batch, original, *_ = draw(tmp_path, short_pairs=1, run={"sentences": "line"})
    assert batch["lengths"].mean() < 45

    def last_words(batch, original, *_):
        return {
            trained("wordpiece").decode(ids[: kinds.argmax() - 1]).split()[-1]
            for ids, kinds in zip(original, batch["segments"], strict=True)
        }

    assert last_words(batch, original) == {"dog"} and last_words(*draw(tmp_path)) >= {"the", "dog"}


@jax.jit
def loss_and_gradients(params, batch):
    def loss(params):
        terms = tiny.random_model("bert").network().run(params, gb.Masked().loss, batch)
        return sum(term.weight * term.total / (term.count + 1e-9) for term in terms.values())

    return jax.value_and_grad(loss)(params)


@pytest.mark.parametrize("unit", UNITS)
def test_extra_padding_leaves_the_loss_unchanged(unit, corpus):
    params, batch = (
        tiny.random_model("bert").params,
        draw(corpus, trained("bytes"), rows=8, seq_len=16, unit=unit, short_pairs=1)[0],
    )
    padded = batch | {name: np.pad(batch[name], ((0, 0), (0, 9))) for name in ("tokens", "segments")}
    tiny.assert_trees_close(loss_and_gradients(params, padded), loss_and_gradients(params, batch))


def test_one_token_and_empty_rows_stay_finite(tmp_path):
    (tmp_path / "a.txt").write_text("a\n" * 50)
    batch = draw(tmp_path / "a.txt", trained("bytes"), rows=8, seq_len=16, run={"documents": "line"})[0]
    assert (batch["lengths"] == 4).all() and not batch["labelled"].any() and (batch["scored"].sum(axis=1) == 1).all()
    for rows in (batch, jax.tree.map(np.zeros_like, batch)):
        found = loss_and_gradients(tiny.random_model("bert").params, rows)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
