"""Data sets on the Hub, against a stand-in that the Hub's own client talks to."""

import gzip
import json
import shutil
import time
import types
from pathlib import Path

import fsspec
import pyarrow.parquet
import pytest
import stand_in_hub
import texts
import tiny
from etils import epath
from huggingface_hub import constants
from huggingface_hub.utils import _http
from test_resuming import interrupt

import gptbert as gb
from gptbert.data.tokens import corpus as corpus_module
from gptbert.store import hub_data, remote

AT = "hf://datasets/lab/prose"


def forget_clients():
    fsspec.get_filesystem_class("hf").clear_instance_cache()
    epath.backend.fsspec_backend._get_filesystem.cache_clear()


@pytest.fixture
def hub(monkeypatch):
    impatient = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    for module in (hub_data, _http):
        monkeypatch.setattr(module, "time", impatient)
    with stand_in_hub.serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)  # for worker processes
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        forget_clients()
        yield server
        forget_clients()


@pytest.fixture
def prose(hub, tmp_path):
    (folder := tmp_path / "first/data").mkdir(parents=True)
    for number in range(8):
        rows = [texts.document(3 * number + row, 20) for row in range(3)]
        pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": rows}), folder / f"train-{number}.parquet")
    (folder / "test-0.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": texts.document(99, 20)}).encode()))
    (folder.parent / "README.md").write_text("About the data.")
    hub.commit("lab/prose", folder.parent)
    return folder


def described(data, **changes):
    found = gb.prepare(tiny.settings("gpt", data, **changes))
    return found["data"], found["validation"]


def test_it_reads_as_from_a_disk_through_pages_limits_and_dropped_connections(hub, prose, monkeypatch):
    monkeypatch.setattr(remote, "_READ_BYTES", 1000)
    hub.faults = {"info": ["limit", "drop", "ok"], "tree": ["ok", "limit", "drop"], "resolve": ["drop", "ok", "limit"]}
    there = described(f"{AT}/data/train-*.parquet", validation=f"{AT}/data/test-0.jsonl.gz")
    assert there == described(f"{prose}/train-*.parquet", validation=prose / "test-0.jsonl.gz")
    assert there[0][0]["documents"] == 24
    assert all(hub.failed[kind, fault] for kind in hub.faults for fault in ("limit", "drop"))


def test_a_limit_that_outlasts_the_clients_own_patience_is_waited_out(hub, prose):
    hub.faults = {"resolve": ["limit"] * 14 + ["ok"]}
    assert described(f"{AT}/data/train-1.parquet") == described(prose / "train-1.parquet")
    hub.faults = {"resolve": ["limit"]}
    with pytest.raises(ConnectionError, match=r"Hub does not answer \(status 429\)"):
        described(f"{AT}/data/train-2.parquet")


def test_worker_processes_read_it_without_listing_it_again(hub, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_GROUP_BYTES", 1)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    found = corpus_module.Corpus((f"{AT}/data/train-*",)).parts
    listings = hub.asked["tree"]
    assert described(f"{AT}/data/train-*", cache=tmp_path / "cache")[0][0]["documents"] == 24 and len(found) == 8
    assert hub.asked["tree"] == listings > 2 and len(hub.served) == 8


def commits_of(run):
    return json.loads((run / "run.json").read_text())["configuration"]["data"]["carried"]["commits"]


def test_a_run_stays_on_its_commit_and_a_new_run_takes_the_new_one(hub, prose, tmp_path, monkeypatch):
    def settings(out, cache):
        return tiny.settings("gpt", f"{AT}/data/train-*", tmp_path / out, cache=tmp_path / cache, checkpoint_every=2)

    first, whole = (
        hub.commits["lab/prose"]["main"][0],
        gb.pretrain(tiny.settings("gpt", f"{prose}/train-*", tmp_path / "a")),
    )
    monkeypatch.setattr("gptbert.runs.folder.prepare_compiling", lambda *args, **options: None)
    interrupt(settings("run", "one"), 3)
    later = shutil.copytree(prose.parent, tmp_path / "second")
    (later / "data/train-0.parquet").unlink()
    second = hub.commit("lab/prose", later)
    assert gb.pretrain(settings("run", "another machine")).resumed_from == 2
    gb.pretrain(settings("new", "one"))
    assert tiny.losses(tmp_path / "run") == tiny.losses(whole.out) != tiny.losses(tmp_path / "new")
    commits = [commits_of(tmp_path / name) for name in ("run", "new")]
    assert commits == [{"lab/prose": first}, {"lab/prose": second}]
    assert described(f"{AT}@{first}/data/train-*") == described(f"{prose}/train-*")


def test_a_commit_that_changes_no_file_of_the_corpus_tokenises_nothing(hub, prose, tmp_path):
    before = described(f"{AT}/data/train-*")
    (later := shutil.copytree(prose.parent, tmp_path / "second")).joinpath("README.md").write_text("Better.")
    hub.commit("lab/prose", later, "v2")
    hub.served.clear()
    assert described(f"{AT}@v2/data/train-*") == before and not hub.served


def test_a_token_cache_can_be_shared_through_it(hub, corpus):
    (folder,) = gb.prepare(tiny.settings("bert", corpus))["caches"].values()
    hub.commit("lab/tokens", Path(folder))
    there, here = (tiny.dataset("bert", data).batch(3) for data in ("hf://datasets/lab/tokens", corpus))
    tiny.assert_trees_equal(there, here)


def test_labelled_sets_come_from_it_too(hub, tmp_path):
    (folder := tmp_path / "set").mkdir()
    rows = {"text": ["a dog", "the fox"] * 4, "label": ["dog", "fox"] * 4}
    pyarrow.parquet.write_table(pyarrow.table(rows), folder / "train-0.parquet")
    (folder / "dev.csv").write_text("text,label\nmy dog,dog\nmy fox,fox\nno fox,fox\n")
    (folder / "test.jsonl").write_text('{"text": "one dog", "label": "dog"}\n{"text": "one fox", "label": "fox"}\n')
    commit = hub.commit("lab/pets", folder)

    def tuned(top, out):
        sets = {"train": f"{top}/train-*", "dev": f"{top}/dev.csv", "test": f"{top}/test.jsonl"}
        model = tiny.random_model("bert", layers=1)
        return gb.finetune(gb.Finetune(model=model, **sets, epochs=1, batch_size=4, out=tmp_path / out))

    there = tuned("hf://datasets/lab/pets", "there")
    assert there.metrics == tuned(folder, "here").metrics and "test_accuracy" in there.metrics and there.count == 3
    assert commits_of(there.out) == {"lab/pets": commit}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("hf://datasets/lab/absent/*", "no data set lab/absent that you may read"),
        (f"{AT}@v9/data/*", "no branch, tag or commit v9"),
        (f"{AT}@{'0' * 40}/data/*", "does not exist"),
        (f"{AT}/data/none-*", "does not exist"),
        (f"{AT}/nowhere/*.parquet", "does not exist"),
        (AT, "holds the splits test, train; name one with a glob"),
        ("hf://lab/prose/data/*", "give hf://datasets/OWNER/NAME/FILES"),
    ],
)
def test_a_wrong_address_is_named(data, message, prose):
    with pytest.raises(gb.UsageError, match=message):
        described(data)


def test_a_folder_is_read_without_the_data_sets_description(hub, tmp_path):
    texts.write_documents(folder := tmp_path / "plain", 3, 20)
    expected = described(folder)
    (folder / "README.md").write_text("About the data.")
    hub.commit("lab/plain", folder)
    assert described("hf://datasets/lab/plain") == expected
    with pytest.raises(gb.UsageError, match="only reads"):
        gb.pretrain(tiny.settings("gpt", folder, "hf://datasets/lab/plain/run"))
