"""Sweeps: what is called, reused, retried and noticed, and which results are averaged."""

import csv
import dataclasses
import io
import json
import os
import shutil
from pathlib import Path

import pytest
import texts
import tiny
from test_buckets import bucket  # noqa: F401

import gptbert as gb
from gptbert.evaluation import evaluating, keeping
from gptbert.study import plotting, sweeping

STORED = Path(__file__).with_name("stored")


class _Calls(list):
    def __call__(self, *call):
        self.append(call)

    def take(self):
        made, self[:] = list(self), []
        return made


@pytest.fixture
def calls():
    return _Calls()


def states(table):
    return [cell.state for cell in table.cells]


def files_of(table):
    return [table.markdown().replace("\\", ""), table.latex().replace("\\", ""), table.csv()]


def trainings(folder):
    """Changes if any run in the folder trains, or if one is added."""
    return {path: path.stat().st_mtime_ns for path in folder.rglob("metrics.jsonl")}


def test_failed_cells_are_retried_a_grid_may_grow_and_finished_cells_can_be_skipped(calls, tmp_path):
    def trial(size, kind, seed, out):
        calls(size, seed)
        return {"score": size + kind + seed / 10 + 0 / (size != 2 or (tmp_path / "mended").exists())}

    table = gb.sweep(trial, {"size": [1, 2], "kind": {"ten": 10}}, seeds=2, out=tmp_path / "s")
    assert calls.take() == [(1, 0), (2, 0), (1, 1), (2, 1)] and states(table) == ["done", "done", "failed", "failed"]
    assert table.cells[2].error == "ZeroDivisionError: division by zero" and "failed" in table.markdown()
    (tmp_path / "mended").touch()
    table = gb.sweep(trial, {"kind": {"ten": 10}, "size": [1, 2, 3]}, seeds=2, out=tmp_path / "s", skip_finished=True)
    assert calls.take() == [(2, 0), (3, 0), (2, 1), (3, 1)]
    assert table.values({"size": 1, "kind": "ten"}, "score") == {0: 11, 1: 11.1}
    read = gb.Table.read(tmp_path / "s")
    assert read.cells == table.cells and not calls
    assert all("did not check 2 of the results" in text for text in files_of(table) + files_of(read))
    table = gb.sweep(trial, {"size": [1], "kind": {"ten": 20}}, seeds=[1], out=tmp_path / "s")
    assert calls.take() == [(1, 1)] and table.cells[0].metrics == {"score": 21.1}


def test_whatever_a_trial_reads_gives_a_new_result(tmp_path, monkeypatch):
    def trial(seed, out):
        return float(os.environ.get("WEIGHT")) * float(Path("factor.txt").read_text())

    found = []
    for weight, folder, factor in [(1, "a", 3), (100, "a", 3), (100, "a", 5), (100, "b", 7)]:
        monkeypatch.setenv("WEIGHT", str(weight))
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        Path("factor.txt").write_text(str(factor))
        found.append(gb.sweep(trial, seeds=1, out=tmp_path / "s").cells[0].metrics["value"])
    assert found == [3, 300, 500, 700]


def test_changed_settings_or_data_give_what_a_fresh_sweep_gives_and_undoing_trains_nothing(
    corpus, tmp_path, monkeypatch, capsys
):
    for name in ("here", "there"):
        shutil.copytree(corpus, tmp_path / name / "text")
    (tmp_path / "there/text/new.txt").write_text(texts.document(99, 60))

    def swept(steps, out="s", folder="here", **options):
        monkeypatch.chdir(tmp_path / folder)

        def trial(seed, out):
            return gb.pretrain(tiny.settings("gpt", "text", out, steps=steps, seed=seed))

        return gb.sweep(trial, seeds=1, out=tmp_path / out, **options).cells[0]

    first = swept(4)
    assert "Cell: seed 0" in capsys.readouterr().err
    assert swept(4) == first and not capsys.readouterr().err
    longer, moved = swept(6), swept(6, folder="there")
    assert first.metrics != longer.metrics == swept(6, "fresh").metrics  # and not the short run, stretched
    assert longer.metrics != moved.metrics == swept(6, "fresher", "there").metrics
    assert [Path(each.folder).name for each in (first, longer, moved)] == ["seed-0", "seed-0.2", "seed-0.3"]
    before = trainings(tmp_path)
    assert swept(6) == longer and swept(4) == first and trainings(tmp_path) == before
    shutil.rmtree(tmp_path / "here/text")
    assert swept(4).state == "failed" and swept(4, skip_finished=True) == first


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
        ({"grid": {"size": [object()]}}, "give them names"),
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


def test_cells_that_were_not_called_since_an_edit_are_not_averaged(tmp_path):
    def swept(factor, **options):
        return gb.sweep(lambda seed, out: factor * (seed + 1), out=tmp_path, **{"seeds": 3} | options)

    first = swept(1)
    assert states(swept(1, part=(0, 3))) == ["done"] * 3
    edited = swept(100, part=(0, 3))
    assert states(edited) == states(gb.Table.read(tmp_path)) == ["done", "outdated", "outdated"]
    assert edited.values({}, "value") == {0: 100} and edited.to_pandas()["value"].mean() == 100
    assert all("outdated: 2.000" in text and "Not averaged: seed 1, seed 2" in text for text in files_of(edited))
    assert next(csv.DictReader(io.StringIO(edited.csv())))["mean"] == "100.0"
    assert swept(100, part=(1, 3)).values({}, "value") == {0: 100, 1: 200}
    assert swept(100, seeds=4, skip_finished=True).values({}, "value") == {0: 100, 1: 200, 3: 400}
    assert states(swept(None)) == ["failed"] * 3
    assert swept(1) == first
    assert gb.Table.read(tmp_path).values({}, "value") == {0: 1, 1: 2, 2: 3}  # without the seed that was dropped


def test_a_seed_that_an_edit_leaves_alone_does_not_vouch_for_the_others(tmp_path):
    gb.sweep(lambda seed, out: seed, seeds=3, out=tmp_path)
    gb.sweep(lambda seed, out: 10 * seed, seeds=2, out=tmp_path)
    assert states(gb.Table.read(tmp_path)) == ["done", "done", "outdated"]


def test_a_new_seed_joins_unchecked_ones_only_if_its_settings_and_gptbert_are_the_same(corpus, tmp_path, monkeypatch):
    def swept(seeds, lr=0.01, **options):
        def trial(seed, out):
            return gb.pretrain(tiny.settings("gpt", corpus, out, lr=lr, seed=seed))

        return gb.sweep(trial, seeds=seeds, out=tmp_path, **options)

    swept(1)
    assert states(swept(2, skip_finished=True)) == ["done", "done"]
    table = swept(3, lr=0.02, skip_finished=True)
    assert states(table) == ["outdated", "outdated", "done"] and "lr" in table.cells[0].reason
    upgraded = sweeping.versions() | {"gptbert source": "another"}
    monkeypatch.setattr(sweeping, "versions", lambda: upgraded)
    before = trainings(tmp_path)
    assert swept(2, part=(0, 2)).cells[1].reason.startswith("gptbert changed")
    assert states(swept(2)) == ["done", "done"] and trainings(tmp_path) == before


def test_seeds_may_differ_in_their_pretraining_and_come_from_separate_calls(corpus, tmp_path, monkeypatch):
    data = {"train": texts.write_labelled(tmp_path / "t.tsv", 8), "dev": texts.write_labelled(tmp_path / "d.tsv", 9)}

    def trial(seed, out):
        base = gb.pretrain(tiny.settings("gpt", corpus, out / "base", seed=seed))
        tuned = gb.finetune(gb.Finetune(model=base.model, **data, dev_limit=7, epochs=1, seed=seed, out=out / "tuned"))
        return gb.evaluate(gb.Evaluate(model=tuned.model, data=data["dev"], limit=7))

    gb.sweep(trial, seeds=2, out=tmp_path / "s", part=(0, 2))
    assert states(gb.sweep(trial, seeds=2, out=tmp_path / "s", part=(1, 2))) == ["done", "done"]
    assert (tmp_path / "s/seed-0.json").stat().st_size < 12_000
    monkeypatch.setattr(evaluating, "_score", lambda *args: 1 / 0)
    assert states(gb.sweep(trial, seeds=2, out=tmp_path / "s")) == ["done", "done"]


@pytest.mark.slow
def test_a_table_names_the_defaults_that_differ_between_arms_and_does_not_average_over_them(tmp_path):
    data = {"train": texts.write_labelled(tmp_path / "t.tsv", 8), "dev": texts.write_labelled(tmp_path / "d.tsv", 9)}

    def trial(family, size, seed, out):
        model = tiny.random_model(family)
        return gb.finetune(gb.Finetune(model=model, **data, epochs=1, dev_limit=7, out=tmp_path / family))

    table = gb.sweep(trial, {"size": [1, 2], "family": ["gpt", "bert"]}, seeds=1, out=tmp_path / "s")
    for text in files_of(table) + files_of(gb.Table.read(tmp_path / "s")):
        assert "task.lm_weight differs between the arms: 0.5 for gpt; 0.0 for bert." in text

    # Two runs of one trial that took different defaults, as an old seed and a new one can.
    mixed = gb.sweep(lambda seed, out: trial(["gpt", "bert"][seed], 1, seed, out), seeds=2, out=tmp_path / "mixed")
    assert states(mixed) == ["done", "different"] and list(mixed.values({}, "accuracy")) == [0]
    assert all("Not averaged: seed 1, as it took the default" in text for text in files_of(mixed))


def test_branches_share_their_trunk_and_are_drawn_from_the_fork(corpus, tmp_path, monkeypatch):
    def trial(lr, seed, out):
        trunk = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / f"trunk-{seed}", seed=seed, keep_steps=(3,)))
        return gb.pretrain(gb.Pretrain(branch_from=trunk.out, branch_step=3, lr=lr, out=out))

    options = {"grid": {"lr": [0.01, 0.02]}, "seeds": 2, "out": tmp_path / "s", "keep_checkpoints": False}
    gb.sweep(trial, **options, part=(0, 3))
    gb.sweep(trial, **options, part=(1, 3))
    table, before = gb.sweep(trial, **options, part=(2, 3)), trainings(tmp_path)
    assert states(table) == ["done"] * 4 and gb.sweep(trial, **options) == table and trainings(tmp_path) == before
    assert len(json.loads((tmp_path / "trunk-0/run.json").read_text())["attempts"]) == 1
    drawn = {}
    monkeypatch.setattr(plotting, "of_curves", lambda name, curves: drawn.update({name: curves}) or b"")
    gb.report(table.cells[0].folder, tmp_path / "report.html")
    (branch,), (trunk,) = drawn["loss"].values()
    assert (branch[0], trunk[0]) == ((3, 4, 5, 6), (1, 2, 3, 4, 5, 6)) and branch[1][0] == trunk[1][2]


def test_a_second_sweep_in_a_folder_hides_nothing(tmp_path):
    gb.sweep(lambda size, seed, out: size / (size - 3), {"size": [1, 2, 3]}, seeds=2, out=tmp_path / "s")
    second = gb.sweep(lambda kind, size, seed, out: 7, {"kind": ["new"], "size": [4]}, seeds=[5], out=tmp_path / "s")
    table = gb.Table.read(tmp_path / "s")
    assert len(second.cells) == 1 and table.values({"kind": "new", "size": 4}, "value") == {5: 7}
    assert table.values({"kind": "(none)", "size": 2}, "value") == {0: -2, 1: -2} and "failed" not in str(table)
    assert {len(row) for row in csv.reader(io.StringIO(table.csv()))} == {10}
    table.save(tmp_path / "table.svg")
    assert "-0.500" in gb.report(tmp_path / "s", tmp_path / "report.html").read_text()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Private(gb.Causal):
    api_key: str = dataclasses.field(default="hunter2", repr=False)


def test_an_evaluation_is_kept_until_anything_behind_it_changes(calls, tmp_path, monkeypatch):
    (data := tmp_path / "questions.jsonl").write_text('{"goal": "zebra", "sol1": "a", "sol2": "b"}\n')
    (labels := tmp_path / "questions-labels.lst").write_text("0\n")
    score, model, found = evaluating._score, tiny.random_model("gpt"), []
    monkeypatch.setattr(evaluating, "_score", lambda *given: calls() or score(*given))

    def scorings(**changes):
        def trial(seed, out):
            found.append(gb.evaluate(gb.Evaluate(**{"model": model, "task": "piqa", "data": data} | changes)))
            return found[-1]

        assert states(gb.sweep(trial, seeds=1, out=tmp_path / "s")) == ["done"]
        return len(calls.take())

    assert [scorings(), scorings()] == [1, 0] and json.dumps(found[0].summary()) == json.dumps(found[1].summary())
    assert found[1].records == found[0].records and "zebra" in str(found[1].records) and calls.take()
    labels.write_text("1\n")
    assert scorings() == 1 and found[-1].metrics["accuracy"] == 1 - found[0].metrics["accuracy"]
    labels.write_text("0\n")
    assert scorings() == 0 and found[-1].metrics == found[0].metrics
    assert scorings(model=dataclasses.replace(model, params=tiny.random_params(model.config, seed=1))) == 1
    assert [scorings(limit=1), scorings(out=tmp_path / "a.jsonl"), scorings(out=tmp_path / "a.jsonl")] == [1, 1, 1]
    rows = [{"goal": "zebra", "sol1": "a", "sol2": "b", "label": 0}]
    assert [scorings(data=rows), scorings(data=rows), scorings(data=[rows[0] | {"label": 1}])] == [1, 0, 1]
    (text := tmp_path / "a.txt").write_text("the zebra walked. " * 9)
    assert [scorings(task=task, data=text) for task in ("causal", "causal", Private(), Private())] == [1, 0, 1, 1]
    monkeypatch.setattr(keeping, "versions", lambda: {"gptbert source": "another"})
    assert scorings() == 1
    stored = b"".join(path.read_bytes() for path in (tmp_path / "s").rglob("*.json"))
    assert b"zebra" not in stored and b"hunter2" not in stored and "hunter2" not in found[-2].protocol


def test_the_message_of_an_error_is_printed_and_not_stored(tmp_path, capsys):
    def trial(seed, out):
        raise KeyError("hunter2")

    assert gb.sweep(trial, seeds=1, out=tmp_path / "s").cells[0].error == "KeyError: 'hunter2'"
    page = gb.report(tmp_path / "s", tmp_path / "report.html").read_text()
    assert "hunter2" in capsys.readouterr().err and "hunter2" not in page + (tmp_path / "s/seed-0.json").read_text()
    assert f"KeyError at line {trial.__code__.co_firstlineno + 1} of test_sweeps.py" in page


def test_the_checkpoints_that_a_trial_reads_are_not_deleted(corpus, tmp_path):
    def trial(seed, out):
        run = gb.pretrain(tiny.settings("gpt", corpus, out, keep_steps=(2,)))
        return float(gb.load(run.out, step=2).params["tokens"]["embedding"].sum())

    first, again = (gb.sweep(trial, seeds=1, out=tmp_path, keep_checkpoints=False) for _ in range(2))
    assert first.cells == again.cells and states(again) == ["done"]


@pytest.mark.parametrize("version", "123")
def test_a_stored_sweep_opens_and_trains_nothing_even_without_its_runs(version, tmp_path, monkeypatch):
    import stored_code

    plain = shutil.copytree(STORED / version / "sweep", tmp_path / "plain")
    assert gb.Table.read(plain).values(5, "score") == {0: 5, 1: 6}
    table = gb.sweep(lambda size, seed, out: {"score": size + seed}, {"size": [5]}, seeds=3, out=plain)
    assert table.values(5, "score") == {0: 5, 1: 6, 2: 7} and gb.Table.read(plain).values(1, "score") == {0: 1, 1: 2}
    monkeypatch.chdir(shutil.copytree(STORED / f"own-code-{version}", tmp_path / "own"))
    shutil.rmtree(run := next(Path("sweep").glob("*/seed-0")))
    for table in (stored_code.sweep(), stored_code.sweep(), gb.Table.read("sweep")):
        assert table.cells[0].metrics == json.loads(Path("expected.json").read_text())["metrics"] and not run.exists()


def test_a_stored_cell_with_several_results_gives_the_one_that_its_grid_names(tmp_path):
    folder = shutil.copytree(STORED / "3/sweep", tmp_path / "s")
    for seed, keeps_its_own in enumerate([True, False]):
        record = json.loads((path := folder / f"5_bcd474/seed-{seed}.json").read_text())
        (own,) = record["results"].values()
        record["results"] = record["results"] if keeps_its_own else {}
        record["results"]["of an edited trial"] = own | {"metrics": {"score": 99}}
        path.write_text(json.dumps(record))
    table = gb.Table.read(folder)
    assert table.values(5, "score") == {0: 5} and states(table)[-1] == "outdated"


STRIDE = 1


def every_nth(tokens, words):
    return words // STRIDE


@pytest.mark.slow
def test_a_run_notices_a_global_of_the_users_rule(corpus, tmp_path, monkeypatch):
    def trial(seed, out):
        return gb.pretrain(
            tiny.settings("bert", corpus, out, objective=gb.Masked(unit=every_nth), steps=1, holdout=0)
        ).loss

    first = gb.sweep(trial, seeds=1, out=tmp_path).cells[0]
    monkeypatch.setitem(globals(), "STRIDE", 2)
    second = gb.sweep(trial, seeds=1, out=tmp_path).cells[0]
    assert second.folder == f"{first.folder}.2" and first.metrics != second.metrics
