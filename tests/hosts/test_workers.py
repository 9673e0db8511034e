"""A sweep in several processes, started from a script as a user would. TPUs and GPUs are stand-ins."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest
import stand_in_bucket
import tiny
from test_buckets import bucket  # noqa: F401

import gptbert as gb
from gptbert.devices import shares

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="Two workers need two cores.")

SCRIPT = """
import dataclasses, json, sys
import flax.linen as nn
import gptbert as gb, tiny

corpus, folder, workers, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
print("The script runs.", file=sys.stderr)


class Mixing(nn.Module):
    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        return x + gb.nn.Attention(self.config, name="attention")(x, context)


@dataclasses.dataclass(frozen=True)
class Halved(gb.Hook):
    def after_step(self, trainer, entry):
        entry["half"] = entry["loss"] / 2


def trial(lr, seed, out):
    arch = tiny.arch("gpt", layers=1, block=Mixing)
    base = gb.pretrain(tiny.settings("gpt", corpus, f"{folder}/base", arch=arch, steps=2))
    settings = tiny.settings("gpt", corpus, out, model=base.model, lr=lr, seed=seed, steps=steps)
    data = gb.dataset(settings)
    return gb.Trainer(settings, data.task, data, model=data.model, hooks=[Halved()]).run()


table = gb.sweep(trial, {"lr": [0.01, 0.1]}, seeds=1, out=f"{folder}/sweep", workers=workers)
print(json.dumps([cell.metrics for cell in table.cells]))
"""


@pytest.fixture
def start(corpus, tmp_path):
    (script := tmp_path / "study.py").write_text(SCRIPT)
    path = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])

    def started(folder, workers, steps=2):
        words = [sys.executable, *map(str, (script, corpus, tmp_path / folder, workers, steps))]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
        return subprocess.Popen(words, env=os.environ | {"PYTHONPATH": path}, text=True, **options)

    return started


def attempts(run):
    return len(json.loads((run / "run.json").read_text())["attempts"])


@pytest.mark.slow
def test_workers_give_the_same_table_and_train_a_shared_run_once(start, tmp_path):
    (found, said), (expected, _) = (each.communicate(timeout=120) for each in [start("two", 2), start("one", 1)])
    assert [pytest.approx(each, rel=1e-5) for each in json.loads(expected)] == json.loads(found), said
    assert attempts(tmp_path / "two/base") == said.count("The script runs.") == 1 and "failed" not in said
    again, said = start("two", 1).communicate(timeout=120)  # a worker records the script's code as the script does
    assert again == found and "Training" not in said and not list(tmp_path.glob("two/sweep/*/seed-0.2"))


@pytest.mark.slow
@pytest.mark.parametrize("to_all", [pytest.param(True, id="Ctrl-C"), pytest.param(False, marks=pytest.mark.slow)])
def test_a_signal_stops_all_workers_with_their_checkpoints(to_all, start, tmp_path):
    sweep = start("runs", 2, steps=10**6)
    try:
        while sum(bool(log.stat().st_size) for log in tmp_path.glob("runs/sweep/*/*/metrics.jsonl")) < 2:
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.2)
        os.killpg(sweep.pid, signal.SIGINT) if to_all else sweep.terminate()
        _, said = sweep.communicate(timeout=60)  # this also waits for every worker, as they hold its pipes
    finally:
        sweep.kill()
    assert sweep.returncode == 75 and "the same sweep resumes" in said and "Traceback" not in said
    assert len(list(tmp_path.glob("runs/sweep/*/seed-0/checkpoints/[1-9]*"))) >= 2
    assert {cell.state for cell in gb.Table.read(tmp_path / "runs/sweep").cells} == {"not run"}


@pytest.mark.slow
def test_a_workers_death_costs_no_other_cell_and_each_has_its_own_cores(tmp_path):
    model, marks = tiny.random_model("gpt", layers=1).on(), tmp_path

    def trial(deaths, seed, out):
        with (marks / str(deaths)).open("a") as mark:
            mark.write("x")
        if len((marks / str(deaths)).read_text()) <= deaths:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"cores": len(os.sched_getaffinity(0)), "score": model.score("a dog")["log_probability"]}

    table = gb.sweep(trial, {"deaths": [2, 1, 0]}, seeds=1, out=tmp_path / "sweep", workers=2)
    assert [cell.error for cell in table.cells] == ["its worker died with status -9", None, None]
    assert table.cells[1].metrics["score"] == pytest.approx(model.score("a dog")["log_probability"])
    assert table.cells[2].metrics["cores"] <= (len(os.sched_getaffinity(0)) + 1) // 2


@pytest.mark.slow
def test_workers_train_a_shared_run_on_a_bucket_once(bucket):  # noqa: F811
    def trial(seed, out):
        stand_in_bucket.keep_orbax_away()
        return gb.pretrain(tiny.settings("gpt", "gs://b/text", "gs://b/base", arch=tiny.arch("gpt", layers=1)))

    table = gb.sweep(trial, seeds=2, out="gs://b/sweep", workers=2)
    assert [cell.state for cell in table.cells] == ["done"] * 2 and attempts(bucket / "base") == 1


def test_a_tokenizer_that_was_sent_still_reads_a_special_token_as_text():
    tokenizer = gb.load_tokenizer("bytes")
    assert pickle.loads(pickle.dumps(tokenizer)).encode("[MASK]") == [*b"[MASK]"]


def test_each_worker_sees_its_own_chips(monkeypatch):
    monkeypatch.setattr(shares, "_accelerators", lambda: ("gpu", 5))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in shares.shares(2)] == ["3,4", "5,6"]
    monkeypatch.setattr(shares, "_accelerators", lambda: ("tpu", 8))
    found = [each.environment for each in shares.shares(8)]
    assert [each["TPU_VISIBLE_CHIPS"] for each in found] == list("01234567")
    assert len({each["TPU_PROCESS_PORT"] for each in found}) == 8
    assert {(each["TPU_PROCESS_BOUNDS"], each["TPU_CHIPS_PER_PROCESS_BOUNDS"]) for each in found} == {("1,1,1",) * 2}
    with pytest.raises(gb.UsageError, match="has 8 TPU"):
        shares.shares(9)


def test_mistakes(tmp_path, monkeypatch):
    with open(__file__, "rb") as file, pytest.raises(gb.UsageError, match="cannot be sent to a worker"):
        gb.sweep(lambda seed, out, lines=(line for line in file): {"score": 1}, out=tmp_path, workers=2)
    with pytest.raises(gb.UsageError, match="workers is 0"):
        gb.sweep(lambda seed, out: {"score": 1}, out=tmp_path, workers=0)
    jax.devices()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(gb.UsageError, match="already taken the TPUs"):
        gb.sweep(lambda seed, out: {"score": 1}, out=tmp_path, workers=2)
