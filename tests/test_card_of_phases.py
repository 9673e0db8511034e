"""A model card never passes the last phase of training off as the whole."""

import json
import shutil

import pytest
import tiny

import gptbert as gb
from gptbert.hub.run_records import RunRecord


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (folder / "better.txt").write_text(" ".join(map(str, range(2000))))
    gb.pretrain(tiny.settings("gpt", corpus, folder / "runs/a", steps=2, schedule="constant", lr=0.0123))
    gb.pretrain(gb.Pretrain(branch_from=folder / "runs/a", data=folder / "better.txt", steps=3, out=folder / "runs/b"))
    gb.pretrain(gb.Pretrain(branch_from=folder / "runs/b", lr=0.0456, steps=5, out=folder / "runs/c"))
    return folder / "runs"


def card(run, out):
    gb.load(run).export(out, run=run)
    return (out / "README.md").read_text()


def test_each_phase_has_its_own_recipe_and_data(runs, corpus, tmp_path):
    text = card(runs / "c", tmp_path)
    opening, first, second, third = text.split("### Steps ")
    assert "started from random weights" in opening and "private" not in text
    assert [each.splitlines()[0] for each in (first, second, third)] == ["1 to 2", "3 to 3", "4 to 5"]
    assert f"`{corpus.name}`" in first and "`better.txt`" not in first and "0.0123" in first
    assert "`better.txt`" in second and "0.0123" in second
    assert "`better.txt`" in third and "0.0456" in third and "0.0123" not in third  # its data is inherited


@pytest.mark.parametrize("fate", ["moved too", "deleted", "replaced"])
def test_a_trunk_is_described_only_if_it_is_the_same_run(fate, runs, tmp_path):
    moved = shutil.copytree(runs, tmp_path / "moved")
    (record := moved / "b/run.json").write_text(record.read_text().replace(str(runs), str(tmp_path / "gone")))
    if fate == "deleted":
        shutil.rmtree(moved / "a")
    elif fate == "replaced":
        progress = moved / "a/checkpoints/2/progress/metadata"
        progress.write_text(progress.read_text().replace('"tokens": ', '"tokens": 1'))
    text, is_found = card(moved / "b", tmp_path / "export"), fate == "moved too"
    assert ("random weights" in text, "Steps 1 to 2" in text, "lacks the recipe" not in text) == (is_found,) * 3
    assert "Steps 3 to 3" in text


@pytest.mark.parametrize(("change", "is_described"), [("steps: 2 -> 9", True), ("data.sources: 1 -> 2", False)])
def test_a_trunks_later_settings_are_not_shown_for_its_earlier_steps(change, is_described, runs, tmp_path):
    moved = shutil.copytree(runs, tmp_path / "moved")
    record = json.loads((moved / "a/run.json").read_text())
    record["attempts"].append(record["attempts"][0] | {"from_step": 2, "changes": [change]})
    (moved / "a/run.json").write_text(json.dumps(record))
    first = card(moved / "b", tmp_path / "export").split("### Steps ")[1]
    assert ("0.0123" in first, "does not describe" not in first) == (is_described, is_described)


@pytest.mark.parametrize("fields", [{}, {"window": 4}])
def test_pretraining_says_at_its_start_if_the_model_cannot_be_exported(fields, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gb.Trainer, "run", lambda trainer: None)
    gb.pretrain(tiny.settings("gpt", corpus, tmp_path, arch=tiny.arch("gpt", **fields)))
    assert ("cannot express window=4" in " ".join(capsys.readouterr().err.split())) == bool(fields)


class Quiet(gb.Hook):
    pass


def test_a_trainers_card_says_how_it_began_and_names_its_data(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    (tmp_path / "private/dev.txt").write_text("a dog " * 99)
    data = tiny.dataset("gpt", corpus, validation="private/dev.txt")
    gb.Trainer(gb.Training(model=data.model, out="run"), data.task, data, steps=1, hooks=[Quiet()]).run()
    text = card("run", tmp_path / "export")
    assert "from random weights" in text and "`dev.txt`" in text and "Quiet" in text and "private" not in text


def test_a_mixture_on_trained_weights_did_not_begin_at_random(corpus):
    for start, is_random in ({}, True), ({"model": tiny.random_model("gpt")}, False):
        record = gb.Mixture({"text": tiny.dataset("gpt", corpus, **start)}).record(1)
        assert RunRecord(None, record, [], {}, 1, []).began_at_random == is_random
