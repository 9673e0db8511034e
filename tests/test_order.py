"""A batch is a pure function of the seed and the step."""

import itertools

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import gptbert as gb
from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.order import hashed, interleave, shuffled


def order(size, seed=0, epoch=0):
    return shuffled(np.arange(size), size, hashed(seed, "order", epoch))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(size=st.integers(1, 3000), seed=st.integers(0, 2**32 - 1))
def test_an_epoch_visits_each_row_once(size, seed):
    assert sorted(order(size, seed)) == list(range(size))


def test_no_two_seeds_and_epochs_share_an_order():
    assert len({tuple(order(50, seed, epoch)) for seed in range(12) for epoch in range(12)}) == 144


def test_early_batches_mix_a_sorted_source():
    topics = order(100_000)[:1000] // 10_000
    assert np.bincount(topics, minlength=10).min() > 65 and abs(np.corrcoef(topics[1:], topics[:-1])[0, 1]) < 0.1


def test_order_takes_no_memory():
    found = shuffled(np.arange(100), 10**13, hashed(0))
    assert len(set(found)) == 100 and 10**12 < found.max() < 10**13


def test_a_mixture_keeps_its_shares_and_numbers_each_source_in_turn():
    sources, counts = interleave(np.arange(1000), [0.5, 0.2, 0.3])
    for source, share in enumerate([0.5, 0.2, 0.3]):
        assert counts[sources == source].tolist() == list(range((sources == source).sum()))
        assert np.abs(np.cumsum(sources == source) - share * np.arange(1, 1001)).max() <= 2


@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_a_row_depends_on_its_number_and_not_on_the_batch_size(family, corpus):
    data = {f"{corpus}/00[0-4].txt": 3, f"{corpus}/00[5-9].txt": 1}
    large, small = tiny.dataset(family, data, batch_size=12), tiny.dataset(family, data, batch_size=4)
    parts = [small.batch(step) for step in (3, 4, 5)]
    tiny.assert_trees_equal(large.batch(1), {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    assert (tiny.dataset(family, data, batch_size=12, seed=1).batch(1)["tokens"] != large.batch(1)["tokens"]).any()


def test_weights_set_the_share_of_rows_however_small_a_source(tmp_path):
    (tmp_path / "a.txt").write_text("a " * 50)
    (tmp_path / "b.txt").write_text("b " * 5000)
    batch = tiny.dataset("gpt", [tmp_path / "a.txt", tmp_path / "b.txt"], weights=(3, 1), batch_size=400).batch(2)
    assert (batch["tokens"] == ord("a")).any(axis=1).sum() == pytest.approx(300, abs=1)


@pytest.mark.parametrize("direction", ["causal", "right-to-left"])
def test_an_epoch_scores_every_token_once_and_end_tokens_count(direction, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(lines := ["abcdefghijk", "lmnopqrstuvw", "xyz0123456789ABC"]))
    options = {"arch": tiny.arch("gpt", attention=direction), "documents": "line", "holdout": 0, "batch_size": 3}
    batch = tiny.dataset("gpt", tmp_path / "a.txt", **options).batch(0)
    real = np.arange(16) < batch["lengths"][:, None]
    stream = [byte for line in lines for byte in [*line.encode(), 256]]
    pairs = itertools.pairwise(stream if direction == "causal" else stream[::-1])
    assert sorted(zip(batch["tokens"][real], batch["targets"][real], strict=True)) == sorted(pairs)


@pytest.mark.parametrize("direction", ["causal", "right-to-left"])
def test_an_isolated_document_has_the_loss_that_it_would_have_alone(direction, tmp_path):
    (tmp_path / "a.txt").write_text("abcd\nefghijk\nlmn")
    model = tiny.random_model("gpt", attention=direction)

    def loss(isolate):
        objective = gb.Causal(isolate_documents=isolate)
        batch = tiny.dataset(
            "gpt", tmp_path / "a.txt", model=model, objective=objective, documents="line", holdout=0
        ).batch(0)
        return total({name: array[:1] for name, array in batch.items()})

    def total(batch):
        return float(model.network().run(model.params, gb.Causal().loss, batch)["token_loss"].total)

    alone = 0
    for ids in ([*b"abcd", 256], [256, *b"efghijk", 256], [256, *b"lmn", 256]):
        tokens, targets = (ids[:-1], ids[1:]) if direction == "causal" else (ids[1:], ids[:-1])
        padded = {"tokens": tokens, "targets": targets}
        alone += total(
            {"lengths": np.array([len(tokens)])}
            | {k: np.pad([v], ((0, 0), (0, 16 - len(v)))) for k, v in padded.items()}
        )
    assert loss(True) == pytest.approx(alone, rel=1e-5) and loss(False) != pytest.approx(alone, rel=1e-3)


def test_a_late_step_reads_no_more_than_an_early_one(corpus, monkeypatch):
    dataset, reads, read = tiny.dataset("bert", corpus), [], TokenCache.read_into
    monkeypatch.setattr(
        TokenCache, "read_into", lambda self, wanted: reads.extend(len(out) for out, _ in wanted) or read(self, wanted)
    )
    dataset.batch(0)
    early = sum(reads)
    dataset.batch(10**9)
    assert 0 < sum(reads) - early <= early


def test_the_held_out_part_and_the_vocabulary_do_not_depend_on_the_seed(corpus, tmp_path):
    one, other = (
        gb.prepare(tiny.settings("bert", corpus, tokenizer="wordpiece", seed=seed, cache=tmp_path / str(seed)))
        for seed in (0, 1)
    )
    assert one | {"caches": None} == other | {"caches": None}


def test_a_growing_batch_takes_the_same_rows_in_the_same_order(corpus, tmp_path):
    whole, ramped = tiny.dataset("gpt", corpus), tiny.dataset("gpt", corpus, ramp_steps=3, ramp_from=1)
    batches = [ramped.batch(done)["tokens"] for done in range(5)]
    assert list(map(len, batches)) == [1, 2, 3, 4, 4]
    rows = np.concatenate([whole.batch(done)["tokens"] for done in range(4)])
    np.testing.assert_array_equal(np.concatenate(batches), rows[:14])
    assert gb.pretrain(tiny.settings("gpt", corpus, tmp_path, ramp_steps=2, ramp_from=2)).tokens == 16 * (2 + 3 + 4 * 4)
