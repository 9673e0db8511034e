"""One command, from the Hub through a bucket, on the accelerator's path, killed as it prepares and as it trains."""

import functools
import os
import random
import re
import sys
import time
from pathlib import Path

import jax
import psutil
import pyarrow.parquet
import pytest
import stand_in_bucket
import stand_in_hub
import texts
import tiny
from test_kills import as_a_program, start, statuses

from gptbert.data.tokens import corpus
from gptbert.store.checkpoints import saved_steps

ARCH = "--layers 1 --width 128 --heads 1 --mlp-width 128 --context 128 --seq-len 128 --dropout 0 --batch-size 4"
PATH = "--precision bfloat16 --mesh fsdp=2 --kernel splash --validation-tokens 512"
RUN = "--data hf://datasets/lab/books/data/*.parquet --steps 8 --log-every 1 --checkpoint-every 2"


def on_a_new_machine(hub, root, group_bytes, argv):
    """Only the bucket is left from before."""
    assert "huggingface_hub.constants" not in sys.modules  # it reads the endpoint once
    disk = root / f"disk-{os.getpid()}"
    os.environ |= {"HF_ENDPOINT": hub, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "STAND_IN_BUCKETS": str(root)}
    jax.config.update("jax_compilation_cache_dir", None)
    compiled = Path(os.environ["GPTBERT_CACHE"], "compiled").resolve()
    os.environ["GPTBERT_CACHE"] = str(disk)
    if not (link := root / "b/.gptbert-cache/compiled").exists() and argv[-1] == "0":
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(compiled)
    stand_in_bucket.register()
    stand_in_bucket.keep_orbax_away()
    corpus._GROUP_BYTES = group_bytes
    as_a_program(argv)


def write_books(folder, paragraphs, files, size):
    """Each document is a run of paragraphs from a random place, with numbers put into it."""
    (folder / "data").mkdir(parents=True)
    for number in range(files):
        draws, rows, written = random.Random(number), [], 0
        while written < size / files:
            first = draws.randrange(len(paragraphs))
            rows.append("\n\n".join(paragraphs[first : first + 12]).replace(",", f" ({draws.randrange(999)}),", 2))
            written += len(rows[-1])
        table = pyarrow.table({"text": rows})
        pyarrow.parquet.write_table(table, folder / f"data/train-{number:03d}.parquet", row_group_size=1000)
    return folder


def kill_when(processes, has_come):
    while not has_come():
        assert all(process.is_alive() for process in processes)
        time.sleep(0.01)
    workers = [child for process in processes for child in psutil.Process(process.pid).children()]
    for process in processes:
        process.kill()
    assert statuses(processes) == [-9, -9]
    _, left = psutil.wait_procs(workers, 30)
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """With GPTBERT_TEST_GIGABYTE=1 it is 1.05 GB of the novels, in groups of the real size."""
    folder = tmp_path_factory.mktemp("books")
    if not os.environ.get("GPTBERT_TEST_GIGABYTE"):
        return write_books(folder, [texts.document(number, 5) for number in range(500)], 32, 6e6), 1
    novels = sorted(Path(os.environ["GPTBERT_DATA"], "english_novels").glob("*.txt"))
    paragraphs = [each for path in novels for each in re.split(r"\n\s*\n", path.read_text("utf-8-sig"))]
    return write_books(folder, paragraphs, 120, 1.05e9), corpus._GROUP_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt"])
def test_killed_twice_it_gives_the_uninterrupted_losses(family, books, tmp_path):
    folder, group_bytes = books
    argv = ["pretrain", "--arch", f"{family}-tiny", *f"{ARCH} {PATH} {RUN} --out gs://b/run".split()]
    with stand_in_hub.serving(page=25) as hub:
        hub.commit("lab/books", folder)
        hub.faults = {"resolve": ["ok"] * 30 + ["drop"] + ["ok"] * 30 + ["limit"]}

        def started(name):
            (tmp_path / name / "b").mkdir(parents=True, exist_ok=True)
            return start(argv, 2, functools.partial(on_a_new_machine, hub.url, tmp_path / name, group_bytes))

        def finished_groups():
            receipts = bucket.glob(".gptbert-cache/tokens/*/*.done")
            return {path: path.stat().st_mtime_ns for path in receipts}

        began = time.monotonic()
        assert statuses(started("whole"), 6000) == [0, 0]
        print(f"{family}: {time.monotonic() - began:.0f} s uninterrupted; requests {dict(hub.asked)}")
        bucket = tmp_path / "killed/b"
        kill_when(started("killed"), lambda: len(finished_groups()) > 3)
        assert not list(bucket.rglob("manifest.json"))
        before = finished_groups()
        kill_when(started("killed"), lambda: saved_steps(bucket / "run/checkpoints"))
        assert before.items() < finished_groups().items() and not (bucket / "run/result.json").exists()
        hub.served.clear()
        assert statuses(started("killed"), 6000) == [0, 0] and not hub.served
    losses = tiny.losses(bucket / "run")
    print(f"{len(before)} of {len(finished_groups())} groups outlived the first kill; losses {losses}")
    assert losses == tiny.losses(tmp_path / "whole/b/run") and len(losses) == 8
