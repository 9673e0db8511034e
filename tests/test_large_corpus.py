"""A corpus that no disk holds: its order, and what reading it costs."""

import collections
import gc
import re
import shutil
import time
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import texts
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_bucket import StandIn

import gptbert as gb
from benchmarks.pipeline import linked_cache
from gptbert.data.tokens import blocks, cache, layout, order
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream

V5E_8 = 1.1e6  # the tokens that BERT-base needs in a second


class Length(int):
    """A large stream, of which the order needs only the length."""

    cache = types.SimpleNamespace(is_large=True, prefetches=False)

    def __len__(self):
        return int(self)


def starts(tokens, stride, counts, seed=0):
    return Windows.numbered(Length(tokens + 1), stride, np.asarray(counts), seed, "training").starts_B


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(windows=st.integers(1, 9000), piece=st.integers(1, 9), seed=st.integers(0, 2**32 - 1))
def test_each_epoch_visits_each_sequence_once_in_an_order_of_its_own(windows, piece, seed):
    stride = order._PIECE_TOKENS // piece
    first, second = starts(windows * stride, stride, range(2 * windows), seed).reshape(2, -1) // stride
    assert sorted(first) == sorted(second) == list(range(windows))
    assert windows < 20 or first.tolist() != second.tolist()
    late = np.arange(windows // 2, windows + windows // 2)  # whatever else is in the batch
    np.testing.assert_array_equal(
        starts(windows * stride, stride, late, seed) // stride, np.append(first, second)[late]
    )


def test_the_order_never_changes():
    """Stored runs resume on it."""
    assert (starts(10**11, 125, [0, 1, 10**7, 799_999_999, 10**9]) // 125).tolist() == [
        584322928,
        63779190,
        377522208,
        58273361,
        481092832,
    ]


@pytest.mark.parametrize("step", [0, 8000, 1_000_000, 3_100_000])
def test_a_corpus_sorted_by_topic_is_mixed_as_well_as_by_a_whole_shuffle(step):
    shares = np.array([0.4, 0.25, 0.15, 0.1, 0.05, 0.03, 0.02])
    found = starts(10**11, 125, step * 256 + np.arange(400 * 256)).reshape(400, 256)
    topics = np.searchsorted(np.cumsum(shares) * 1e11, found)
    counts = np.array([np.bincount(batch, minlength=len(shares)) for batch in topics])
    # Under a whole shuffle a batch's counts are multinomial, and this ratio is 1.
    spread = ((counts - 256 * shares) ** 2 / (256 * shares)).sum(axis=1).mean() / (len(shares) - 1)
    print(f"spread {spread:.3f}, worst share off by {np.abs(counts.mean(axis=0) / 256 - shares).max():.4f}")
    assert 0.85 < spread < 1.15 and np.abs(counts.mean(axis=0) / 256 - shares).max() < 0.01
    assert abs(np.corrcoef(found.ravel()[1:], found.ravel()[:-1])[0, 1]) < 0.02


def test_a_run_on_a_tenth_of_the_corpus_sees_a_tenth_of_a_small_topic():
    found = starts(10**11, 125, np.arange(0, 80_000_000, 500))
    parts = np.bincount(found // 10**8, minlength=1000)  # of 0.1% each
    assert parts.min() > 0 and parts.std() / parts.mean() < 0.35


@pytest.fixture
def on_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_BUCKETS", str(tmp_path))
    (tmp_path / "b").mkdir()
    return tmp_path / "b"


def prepared(tmp_path, family):
    (text := tmp_path / "a.txt").write_text("\n".join(texts.document(number, 15) for number in range(200)))
    (folder,) = gb.prepare(tiny.settings(family, text, documents="line"))["caches"].values()
    return Path(folder)


@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_a_batch_is_the_same_from_a_disk_a_bucket_and_a_full_disk(family, on_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK_BYTES", 1000)  # which divides no record
    monkeypatch.setattr(cache, "LARGE", 3000)
    monkeypatch.setattr(order, "_LANES", 4)
    monkeypatch.setattr(order, "_PIECE_TOKENS", 400)
    shutil.copytree(prepared(tmp_path, family), on_bucket / "tokens")
    here, there = (tiny.dataset(family, data) for data in (on_bucket / "tokens", "gs://b/tokens"))
    for step in [*range(90), 10**6]:
        if step == 45:
            monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(0))
        tiny.assert_trees_equal(there.batch(step), here.batch(step))
    copy = next(iter(there.training.values()))[0].cache._blocks
    assert copy._held_bytes <= copy.capacity < (on_bucket / "tokens/000000-0000.tokens").stat().st_size / 5


def test_a_false_next_sentence_is_from_another_document_nearby(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE", 3000)
    monkeypatch.setattr(order, "_LANES", 4)
    monkeypatch.setattr(order, "_PIECE_TOKENS", 2000)
    wide = tiny.arch("bert", context=128)
    rows = gb.inspect(tiny.settings("bert", prepared(tmp_path, "bert"), arch=wide, seq_len=128, batch_size=60))
    sides = [[set(re.findall(r"D(\d+) s", side)) for side in row["text"].split("<|endoftext|>")[:2]] for row in rows]
    false = [
        (first, second) for (first, second), row in zip(sides, rows, strict=True) if row["label"] and first and second
    ]
    assert len(false) > 10 and all(first != second for first, second in false)
    assert len({document for pair in sides for side in pair for document in side}) < 30  # of 200


def mapped_bytes():
    """Of the local copy's files, which have no name."""
    spans = re.findall(rb"\n(\w+)-(\w+) [^/\n]*+/.*\.block-", Path("/proc/self/maps").read_bytes())
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_100_billion_tokens_on_a_bucket(rounds, on_bucket, tmp_path):
    linked_cache(prepared(tmp_path, "bert"), on_bucket / "tokens", 6000, 2**24)
    arch = tiny.arch("bert", context=128)
    asked = tiny.settings("bert", "gs://b/tokens", arch=arch, seq_len=128, batch_size=256, steps=10**6)

    def requests():
        count, size = len(StandIn.read) + len(StandIn.looked_up), sum(size for _, size in StandIn.read)
        StandIn.read.clear()
        StandIn.looked_up.clear()
        return count, size

    requests()
    gc.collect()  # the copies of earlier tests
    began = time.monotonic()
    data = gb.dataset(asked)
    data.batch(500_000)
    seconds, (at_start, first_bytes) = time.monotonic() - began, requests()
    stream, steps_in_round = next(iter(data.training.values()))[0], 2**20 // 125
    assert stream.cache.tokens > 1e11 and at_start < 2000 and first_bytes < 2e9

    # Every 50th batch is made. That touches the same blocks as all of them would, in a fiftieth of the time.
    for step in range(500_000, 500_020):
        data.batch(step)
    requests()
    first, counts, sizes, disk, waited = 500_020, [], [], 0, []
    copy, fetch = stream.cache._blocks, stream.cache._blocks._now.submit
    copy._now.submit = lambda *args: waited.append(args) or fetch(*args)
    tracemalloc.start()
    for step in range(first, first + rounds * steps_in_round, 50):
        data.batch(step)
        for future, _ in list(copy._held.values()):
            future.result()  # as it would have in the 1.5 s that 50 steps take
        count, size = requests()
        counts, sizes, disk = [*counts, count], [*sizes, size], max(disk, mapped_bytes())
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rates = np.array(counts) / (50 * 256 * 125 / V5E_8)
    print(
        f"start: {seconds:.1f} s, {at_start} requests, {first_bytes / 1e9:.2f} GB; then {rates.mean():.1f} requests a "
        f"second, at most {rates.max():.0f}, of {sum(sizes) / sum(counts) / 1e6:.1f} MB; {len(waited)} of "
        f"{sum(counts)} were waited for; disk {disk / 1e9:.2f} GB, memory {memory / 1e6:.0f} MB"
    )
    assert rates.max() < 100 and sum(sizes) / sum(counts) > 1e6 and len(waited) < 0.05 * sum(counts)
    assert 0 < disk <= 1.02 * copy.capacity < 5.5e9 and memory < 2e8


def test_no_file_stays_open_and_none_is_mapped_twice(tmp_path, monkeypatch):
    linked = linked_cache(prepared(tmp_path, "bert"), tmp_path / "linked", 1500, 5000)
    mapped, original, before = [], blocks._mapped, len(list(Path("/proc/self/fd").iterdir()))
    monkeypatch.setattr(blocks, "_mapped", lambda path: mapped.append(path) or original(path))
    data = tiny.dataset("bert", linked, batch_size=256)
    for step in range(30):
        data.batch(step)
    assert len(mapped) == len(set(mapped)) > 2900 and len(list(Path("/proc/self/fd").iterdir())) < before + 10


@pytest.mark.parametrize("ending", ["tokens", "ends"])
@pytest.mark.parametrize("version", [1, 2])
def test_zeros_in_a_cache_are_damage(version, ending, tmp_path):
    stored = Path(__file__).with_name("stored") / "2"
    folder = shutil.copytree(stored / "tokens" if version == 1 else prepared(tmp_path, "bert"), tmp_path / "copy")

    def read():
        stream = Stream(cache.TokenCache(folder))
        return stream.read(np.zeros(1, np.int64), 9), stream.document_around(np.arange(9))

    read()
    content = (file := next(folder.glob(f"*.{ending}"))).read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(gb.UsageError, match=f"damaged: .*{file.name} does not match"):
        read()


def test_a_shard_is_checked_once_until_it_changes(tmp_path, monkeypatch):
    linked, checked = linked_cache(prepared(tmp_path, "gpt"), tmp_path / "linked", 1, 2**21), []
    monkeypatch.setattr(cache, "crc", lambda content: checked.append(len(content)) or layout.crc(content))
    size, totals = (file := linked / "000000-0000.tokens").stat().st_size, []
    for change in (False, False, True):
        if change:
            file.write_bytes(file.read_bytes())
        gb.inspect(tiny.settings("gpt", linked, holdout=0))
        totals.append(sum(checked))
    assert totals == [size, size, 2 * size]


def test_damage_behind_a_reader_is_not_recorded_as_whole(tmp_path):
    linked = linked_cache(prepared(tmp_path, "gpt"), tmp_path / "linked", 1, 2**21)
    (stream := Stream(cache.TokenCache(linked))).read(np.array([0]), 9)
    with (linked / "000000-0000.tokens").open("r+b") as file:
        file.write(bytes(1000))
    stream.read(np.array([len(stream) - 9]), 9)
    with pytest.raises(gb.UsageError, match="damaged"):
        Stream(cache.TokenCache(linked)).read(np.array([0]), 9)


def test_zeros_in_a_models_weights_are_damage(tmp_path):
    tiny.random_model("gpt").save(tmp_path)
    content = (file := next(tmp_path.glob("*.safetensors"))).read_bytes()
    file.write_bytes(content[:-400] + bytes(400))
    with pytest.raises(gb.UsageError, match="damaged"):
        gb.load(tmp_path)
