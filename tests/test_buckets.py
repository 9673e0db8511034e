"""Runs, corpora and caches on gs://, against a stand-in that can do only what a bucket can."""

import collections
import dataclasses
import gzip
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import freeze
import numpy as np
import pyarrow.parquet
import pytest
import stand_in_bucket
import texts
import tiny
from stand_in_bucket import StandIn
from test_resuming import interrupt, without_speeds

import gptbert as gb
from gptbert.data.tokens import cache
from gptbert.data.tokens.corpus import Corpus
from gptbert.runs import logs
from gptbert.store.files import as_path


@pytest.fixture
def bucket(tmp_path, corpus, monkeypatch, own_compilation_cache):
    """The folder behind gs://b, with the corpus in it."""
    monkeypatch.setenv("STAND_IN_BUCKETS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    stand_in_bucket.keep_orbax_away(monkeypatch.setattr)
    shutil.copytree(corpus, tmp_path / "b/text")
    StandIn.written.clear()
    StandIn.read.clear()
    yield tmp_path / "b"
    assert not (tmp_path / "gs:").exists()


def test_a_run_wholly_on_a_bucket_resumes_and_equals_one_on_a_disk(bucket, corpus, tmp_path):
    local = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "local"))
    settings = tiny.settings("gpt", "gs://b/text", "gs://b/run", cache="gs://b/cache", checkpoint_every=2)
    interrupt(settings, 5)
    result = gb.pretrain(settings)
    assert result.resumed_from == 4 and str(result.out) == "gs://b/run"
    assert without_speeds(bucket / "run") == without_speeds(local.out)
    assert list((bucket / "run/tensorboard").iterdir()) and not list((bucket / "run/metrics-parts").iterdir())
    for step in (None, 6):
        tiny.assert_trees_equal(gb.load(result.out, step=step).params, local.model.params)
    assert gb.pretrain(settings).resumed_from == 6
    result.model.export("gs://b/exported")
    assert gb.load("gs://b/exported").tokenizer.encode("fox") == list(b"fox")


def test_every_format_and_pattern_reads_as_from_a_disk(bucket):
    folder = bucket / "mixed"
    (folder / "deep").mkdir(parents=True)
    (folder / "a.txt.gz").write_bytes(gzip.compress(texts.document(0, 9).encode()))
    (folder / "deep/b.jsonl").write_text(json.dumps({"text": texts.document(1, 9)}) + "\n")
    (folder / "deep/.hidden.txt").write_text("never read")
    pyarrow.parquet.write_table(pyarrow.table({"text": [texts.document(2, 9)]}), folder / "c.parquet")
    with pyarrow.output_stream(folder / "d.txt.zst") as file:
        file.write(texts.document(3, 9).encode())
    for ending, documents in {"": 4, "/": 4, "/**/*.jsonl": 1, "/[ac]*": 2, "/c.parquet": 1}.items():
        here, there = (
            gb.prepare(tiny.settings("gpt", f"{top}{ending}", holdout=0)) for top in (folder, "gs://b/mixed")
        )
        assert here["data"] == there["data"] and there["data"][0]["documents"] == documents


def test_a_prepared_cache_is_used_without_reading_the_corpus_until_that_changes(bucket):
    settings = tiny.settings("bert", "gs://b/text", cache="gs://b/cache", tokenizer=None)
    first = gb.prepare(settings)
    StandIn.read.clear()
    assert gb.prepare(settings) == first and not [name for name, _ in StandIn.read if "/text/" in name]
    (file := bucket / "text/000.txt").write_text(file.read_text().replace("dog", "fox"))
    assert gb.prepare(settings)["data"] != first["data"]


def test_a_run_on_a_bucket_tokenises_nothing_again_on_a_new_machine(bucket, tmp_path, monkeypatch):
    options = {"arch": tiny.arch("gpt", layers=1), "tokenizer": None, "checkpoint_every": 2}
    settings = tiny.settings("gpt", "gs://b/text", "gs://b/runs/one", **options)
    interrupt(settings, 3)
    monkeypatch.setenv("GPTBERT_CACHE", str(tmp_path / "new disk"))
    StandIn.read.clear()
    assert gb.pretrain(settings).resumed_from == 2
    (folder,) = gb.prepare(dataclasses.replace(settings, out="gs://b/runs/two"))["caches"].values()
    assert folder.startswith("gs://b/.gptbert-cache/") and not [name for name, _ in StandIn.read if "/text/" in name]


def test_the_size_of_a_corpus_takes_no_request_for_each_file(bucket):
    StandIn.looked_up.clear()
    assert len(Corpus(("gs://b/text",)).identity()[0]) == 12
    assert not [name for name in StandIn.looked_up if str(name).endswith(".txt")]


def test_it_is_the_same_with_tensorflow_installed(bucket, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AssertionError('TensorFlow was asked to read a file')")
    script = """
        import stand_in_bucket, tiny, gptbert as gb
        from etils import epath
        stand_in_bucket.register()
        assert epath.gpath._is_tf_installed()
        print(gb.prepare(tiny.settings("gpt", "gs://b/text", cache="gs://b/cache"))["data"])
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "EPATH_USE_TF": "1"}
    shown = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], env=environment, text=True)
    assert shown.strip() == str(gb.prepare(tiny.settings("gpt", bucket / "text"))["data"])


def test_a_stored_run_too_large_for_the_disk_keeps_its_order_and_reads_by_range(bucket, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored") / "2", bucket / "stored")
    settings = dataclasses.replace(freeze.run_settings(bucket / "stored/run"), data=bucket / "stored/text")
    expected = gb.dataset(settings)
    monkeypatch.setattr(cache, "LARGE", 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(1000))
    on_bucket = dataclasses.replace(settings, data="gs://b/stored/text")
    stored, new = (gb.dataset(dataclasses.replace(on_bucket, out=f"gs://b/stored/{out}")) for out in ("run", "new"))
    assert (new.batch(0)["tokens"] != expected.batch(0)["tokens"]).any()
    StandIn.read.clear()
    for step in range(50):
        tiny.assert_trees_equal(stored.batch(step), expected.batch(step))
    fetched = sum(size for name, size in StandIn.read if name.endswith(".tokens"))
    assert 0 < fetched <= 50 * 4 * 2 * 3 * 16 * 3  # rows, passages, tokens, bytes


@pytest.mark.parametrize("harm", [lambda file: file.write_bytes(b"short"), lambda file: file.unlink()])
def test_a_damaged_cache_on_a_bucket_is_refused(harm, bucket):
    tiny.dataset("bert", "gs://b/text", cache="gs://b/cache")
    harm(next(bucket.rglob("*.tokens")))
    with pytest.raises(gb.UsageError, match="damaged"):
        tiny.dataset("bert", "gs://b/text", cache="gs://b/cache")


def test_what_a_long_log_writes_grows_only_as_fast_as_the_log(bucket):
    log = logs.open_log(as_path("gs://b/run"), 0, lambda: None)
    for step in range(1, 3001):
        log.write({"step": step, "loss": 1 / step})
        if step % 100 == 0:
            log.flush()
    assert [entry["step"] for entry in logs.read_log(as_path("gs://b/run"))] == list(range(1, 3001))
    logs.open_log(as_path("gs://b/run"), 2550, lambda: None).close()  # as after a kill
    assert [entry["step"] for entry in tiny.log(bucket / "run")] == list(range(1, 2551))
    written = sum(size for name, size in StandIn.written if name.endswith(".jsonl"))
    assert written < 4 * (bucket / "run/metrics.jsonl").stat().st_size


def test_the_newer_claim_wins_and_the_older_run_writes_no_more(bucket, corpus):
    def newer_run(model, step):
        if step == 3:
            (bucket / "run/.claim").write_text("another")
            StandIn.written.clear()

    older = tiny.settings("gpt", corpus, "gs://b/run", checkpoint_every=2, callback=newer_run, callback_every=1)
    with pytest.raises(gb.UsageError, match="newer run has taken over"):
        gb.pretrain(older)
    assert not StandIn.written and [path.name for path in (bucket / "run/checkpoints").iterdir()] == ["2"]
    result = gb.pretrain(tiny.settings("gpt", corpus, "gs://b/run"))
    assert result.resumed_from == 2 and np.isfinite(tiny.losses(bucket / "run")).sum() == 6


@pytest.mark.parametrize(
    ("data", "message"),
    [("gs://absent/text", "Cannot list gs://absent"), ("gs://b/none", "does not exist"), ("gs:///text", "no bucket"),
     ("gs:/b/text", "lost a slash")],
)  # fmt: skip
def test_a_wrong_address_is_named(data, message, bucket):
    with pytest.raises(gb.UsageError, match=message):
        gb.prepare(tiny.settings("gpt", data))


def test_a_command_that_is_refused_leaves_the_live_run_alone(bucket):
    def intrude(model, step):
        if step == 5:
            with pytest.raises(gb.UsageError, match="other settings"):
                gb.pretrain(tiny.settings("gpt", "gs://b/text", "gs://b/run", lr=0.5))

    options = {"callback": intrude, "callback_every": 1, "checkpoint_every": 2}
    assert gb.pretrain(tiny.settings("gpt", "gs://b/text", "gs://b/run", **options)).step == 6
