"""Sweeps: what is run, skipped, retried and noticed."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
import texts
import tiny
from test_buckets import bucket  # noqa: F401
from test_resuming import Stop

import gptbert as gb
from gptbert.data.io.files import find_files
from gptbert.store.code import fingerprint


class _Calls:
    fingerprint = "what it holds is no part of a trial"

    def __init__(self):
        self._made = []

    def __call__(self, *call):
        self._made.append(call)

    def take(self):
        made, self._made = self._made, []
        return made


@pytest.fixture
def calls():
    return _Calls()


def states(table):
    return [cell.state for cell in table.cells]


def test_finished_cells_are_skipped_failed_ones_retried_and_a_grid_may_grow(calls, tmp_path):
    def trial(size, kind, seed, out):
        calls(size, seed)
        return {"score": size + kind + seed / 10 + 0 / (size != 2 or (tmp_path / "mended").exists())}

    table = gb.sweep(trial, {"size": [1, 2], "kind": {"ten": 10}}, seeds=2, out=tmp_path / "s")
    assert calls.take() == [(1, 0), (2, 0), (1, 1), (2, 1)] and states(table) == ["done", "done", "failed", "failed"]
    assert table.cells[2].error == "ZeroDivisionError: division by zero" and "failed" in table.markdown()
    (tmp_path / "mended").touch()
    table = gb.sweep(trial, {"kind": {"ten": 10}, "size": [1, 2, 3]}, seeds=2, out=tmp_path / "s")
    assert calls.take() == [(2, 0), (3, 0), (2, 1), (3, 1)]
    assert table.values({"size": 1, "kind": "ten"}, "score") == {0: 11, 1: 11.1}
    assert gb.Table.read(tmp_path / "s").cells == table.cells
    table = gb.sweep(trial, {"size": [1], "kind": {"ten": 20}}, seeds=[1], out=tmp_path / "s")
    assert calls.take() == [(1, 1)] and table.cells[0].metrics == {"score": 21.1}


SCRIPT = """
import argparse, dataclasses, functools, os, pathlib, types, numpy as np
STEPS = {steps}
ARGS = argparse.Namespace(data=pathlib.Path('{path}'), inner=types.SimpleNamespace(sizes=range({size})))
class Base:
    def doubled(self):
        return self.rate * {factor} * len(ARGS.inner.sizes)
@dataclasses.dataclass(frozen=True)
class Options(Base):
    rate: float = {rate}
@functools.cache
def helper(x, power={power}):
    return [STEPS * each ** power for each in x]  # {comment}
def make(offset):
    return lambda seed, out: helper((seed,))[0] + Options().doubled() + offset + np.pi + len(os.sep)
trial = make({offset})
"""


def test_a_fingerprint_follows_globals_helpers_classes_and_closures_but_not_comments():
    def of(**changes):
        usual = {"steps": 1, "rate": 1.0, "factor": 2, "power": 2, "offset": 0, "path": 0, "size": 1, "comment": ""}
        exec(SCRIPT.format(**usual | changes), script := {"__name__": __name__})
        return fingerprint(script["trial"])

    assert of() == of(comment="another")
    assert (
        len({of(), *(of(**{name: 7}) for name in ("steps", "rate", "factor", "power", "offset", "path", "size"))}) == 8
    )
    models = [tiny.random_model("gpt"), tiny.random_model("gpt"), tiny.random_model("gpt").add_tokens(["zzz"])]
    assert len({fingerprint(lambda model=model: model) for model in models}) == 2


def test_changed_settings_or_data_give_what_a_fresh_sweep_gives(corpus, calls, tmp_path):
    shutil.copytree(corpus, text := tmp_path / "text")

    def swept(steps, out="s"):
        def trial(seed, out):
            calls()
            return gb.pretrain(tiny.settings("gpt", text, out, steps=steps, seed=seed))

        return gb.sweep(trial, seeds=1, out=tmp_path / out).cells[0].metrics

    first = swept(4)
    assert swept(4) == first and len(calls.take()) == 1
    assert first != swept(6) == swept(6, "fresh")  # and not the short run, stretched
    assert json.loads((tmp_path / "s/seed-0/result.json").read_text())["step"] == 4
    (text / "new.txt").write_text(texts.document(99, 60))
    assert swept(6) == swept(6, "fresher") != swept(4)
    calls.take()
    shutil.rmtree(text)
    assert swept(4) and not calls.take()


def test_cells_share_a_pretraining_run_and_a_compilation_and_drop_only_their_own_checkpoints(corpus, tmp_path):
    data = {"train": texts.write_labelled(tmp_path / "t.tsv", 8), "dev": texts.write_labelled(tmp_path / "d.tsv", 9)}

    def trial(lr, seed, out):
        base = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "base"))
        return {
            "pets": gb.finetune(gb.Finetune(model=base.model, **data, dev_limit=7, epochs=1, lr=lr, seed=seed, out=out))
        }

    options = {"out": tmp_path / "s", "keep_checkpoints": False}
    gb.sweep(trial, {"lr": [0.001]}, seeds=2, **options)
    with tiny.counting_compilations() as compiled:
        table = gb.sweep(trial, {"lr": [0.001, 9.0]}, seeds=2, **options)
    assert not compiled and len(json.loads((tmp_path / "base/run.json").read_text())["attempts"]) == 1
    assert (tmp_path / "base/checkpoints").exists() and not list(tmp_path.glob("s/**/checkpoints"))
    assert gb.load(table.cells[0].runs[1]).predict(["a dog"]) and table.cells[0].protocols[0].count("; 7 examples")
    assert "pets accuracy" in table.cells[-1].collapsed and "†" in table.markdown()


def test_an_interrupted_cell_stops_the_sweep_and_resumes(corpus, tmp_path):
    def stop(model, step):
        if step == 3 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            os.kill(os.getpid(), 15)

    def trial(seed, out):
        run = gb.pretrain(tiny.settings("gpt", corpus, out, callback=stop, callback_every=1))
        return {"loss": run.loss, "from": run.resumed_from or 0}

    with pytest.raises(gb.Interrupted):
        gb.sweep(trial, seeds=2, out=tmp_path / "s")
    assert states(gb.Table.read(tmp_path / "s")) == ["not run"] * 2
    resumed, unbroken = (cell.metrics for cell in gb.sweep(trial, seeds=2, out=tmp_path / "s").cells)
    assert (resumed["from"], unbroken["from"]) == (3, 0) and resumed["loss"] == unbroken["loss"]


def test_parts_divide_the_cells_on_a_bucket(bucket, calls):  # noqa: F811
    def trial(name, seed, out):
        calls(name)
        return float("nan") if name == "a/../B" else len(name)

    grid = {"name": ["a/../b", "a/../B", "北京"]}
    assert states(gb.sweep(trial, grid, seeds=1, out="gs://b/s", part=(0, 2))) == ["done", "not run", "done"]
    table = gb.sweep(trial, grid, seeds=1, out="gs://b/s", part=(1, 2))
    assert len(calls.take()) == 3 == len(list(bucket.glob("s/*/seed-0.json")))
    assert [line[1] for line in table._sheet().lines()] == ["value", "6.000", "nan", "2.000"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"sise": [1]}}, "must take sise, seed, out"),
        ({"grid": {"size": "abc"}}, "must list its values"),
        ({"grid": {"size": [1, "1"]}}, "each once"),
        ({"grid": {"size": [Stop()]}}, "give them names"),
        ({"seeds": 0}, "give a count"),
        ({"part": (2, 2)}, "from 0 to n - 1"),
    ],
)
def test_mistakes(options, message, tmp_path):
    with pytest.raises(gb.UsageError, match=message):
        gb.sweep(lambda seed, out, size=1: size, out=tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_a_trial_that_returns_nothing_fails(tmp_path):
    assert "return a result" in gb.sweep(lambda seed, out: None, seeds=1, out=tmp_path).cells[0].error


def test_old_results_are_never_mixed_with_new_ones_and_come_back_when_a_change_is_undone(calls, tmp_path):
    (file := tmp_path / "a.txt").write_text("1")

    @functools.cache
    def read():
        return int(find_files(file)[0].read_text())

    def swept(factor, **options):
        read.cache_clear()
        return gb.sweep(lambda seed, out: calls() or factor * read(), seeds=2, out=tmp_path / "s", **options)

    first = swept(1)
    assert states(swept(100, part=(0, 2))) == states(gb.Table.read(tmp_path / "s")) == ["done", "outdated"]
    assert states(swept(None)) == ["failed"] * 2 and len(calls.take()) == 5
    assert swept(1) == first and not calls.take()
    file.write_text("22")
    assert states(gb.Table.read(tmp_path / "s")) == ["outdated"] * 2  # the second cell read it from the cache
    assert swept(1).values({}, "value") == {0: 22, 1: 22}


STRIDE = 1


def every_nth(tokens, words):
    return words // STRIDE


def test_a_run_notices_a_global_of_the_users_rule(corpus, tmp_path, monkeypatch):
    def trial(seed, out):
        return gb.pretrain(
            tiny.settings("bert", corpus, out, objective=gb.Masked(unit=every_nth), steps=1, holdout=0)
        ).loss

    first = gb.sweep(trial, seeds=1, out=tmp_path).cells[0]
    monkeypatch.setitem(globals(), "STRIDE", 2)
    second = gb.sweep(trial, seeds=1, out=tmp_path).cells[0]
    assert second.folder == f"{first.folder}.2" and first.metrics != second.metrics


def test_a_fingerprint_is_the_same_in_another_process():
    script = """if True:
        import numpy as np, own_code, tiny
        from gptbert.store.code import fingerprint
        held = [np.array(["a" * 40, {"b", "c", "d"}], object), own_code.Sandwich, own_code.TwoViews(), tiny.settings]
        print(fingerprint(lambda: held))"""
    runs = [{"cwd": os.path.dirname(__file__), "env": os.environ | {"PYTHONHASHSEED": seed}} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", script], **each) for each in runs}) == 1
