"""Checkpoints, resuming, and starting from trained weights."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import texts
import tiny
from orbax.checkpoint._src.handlers import json_checkpoint_handler

import gptbert as gb
from gptbert.store.checkpoints import saved_steps


class Stop(Exception):
    pass


def stop_at(last):
    def callback(model, step):
        if step == last:
            raise Stop

    return {"callback": callback, "callback_every": 1}


def interrupt(settings, step):
    with pytest.raises(Stop):
        gb.pretrain(dataclasses.replace(settings, **stop_at(step)))


def without_speeds(out):
    return [{name: value for name, value in entry.items() if "second" not in name} for entry in tiny.log(out)]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """So small that twelve steps cross several epochs."""
    return {texts.write_documents(tmp_path_factory.mktemp("part"), 2, count): count for count in (3, 4)}


def run_of(mixture, out, **changes):
    return tiny.settings("bert", mixture, out, **{"steps": 12, "checkpoint_every": 3, "holdout": 0.2} | changes)


@pytest.fixture(scope="module")
def unbroken(mixture, tmp_path_factory):
    return gb.pretrain(run_of(mixture, tmp_path_factory.mktemp("unbroken")))


def test_several_restarts_give_the_unbroken_run_bit_for_bit(mixture, unbroken, tmp_path):
    for step in (2, 5, 11):
        interrupt(run_of(mixture, tmp_path), step)
        with (tmp_path / "metrics.jsonl").open("a") as log:
            log.write('{"step": 99, "lo')
    with pytest.raises(gb.UsageError, match=r"not finished.*\[6, 9\]"):
        gb.load(tmp_path)
    result = gb.pretrain(run_of(mixture, tmp_path))
    assert result.resumed_from == 9 and unbroken.resumed_from is None
    tiny.assert_trees_equal(result.model.params, unbroken.model.params)
    assert without_speeds(tmp_path) == without_speeds(unbroken.out)


KILLED = """
import json, os, signal, sys, tiny, gptbert as gb
from test_resuming import run_of
mixture, out, moment = sys.argv[1:]
commit = os.rename

def die_instead_of_committing(source, target):
    if str(target).endswith(moment):
        os.kill(os.getpid(), signal.SIGKILL)
    commit(source, target)

os.rename = os.replace = die_instead_of_committing
gb.pretrain(run_of(json.loads(mixture), out))
"""


@pytest.mark.parametrize(
    ("moment", "resumed_from"),
    [
        ("checkpoints/9", 6),
        pytest.param("checkpoints/3", None, marks=pytest.mark.slow),
        pytest.param("run.json", None, marks=pytest.mark.slow),
        pytest.param(".safetensors", 12, marks=pytest.mark.slow),
        pytest.param("result.json", 12, marks=pytest.mark.slow),
    ],
)
def test_a_kill_in_the_middle_of_a_save(moment, resumed_from, mixture, unbroken, tmp_path):
    sources = json.dumps({str(path): weight for path, weight in mixture.items()})
    killed = subprocess.run([sys.executable, "-c", KILLED, sources, tmp_path, moment], cwd=Path(__file__).parent)
    assert killed.returncode == -signal.SIGKILL
    result = gb.pretrain(run_of(mixture, tmp_path))
    assert result.resumed_from == resumed_from and sorted(os.listdir(tmp_path / "checkpoints")) == ["12", "9"]
    tiny.assert_trees_equal(gb.load(tmp_path).params, unbroken.model.params)
    assert without_speeds(tmp_path) == without_speeds(unbroken.out)
    assert (result.loss, *result.metrics.values()) == (unbroken.loss, *unbroken.metrics.values())


@pytest.mark.slow
def test_resuming_on_other_devices_continues_the_same_losses(mixture, unbroken, tmp_path):
    interrupt(run_of(mixture, tmp_path), 5)
    script = "from test_resuming import *; gb.pretrain(run_of(json.loads(sys.argv[1]), sys.argv[2], mesh='fsdp=2'))"
    sources = json.dumps({str(path): weight for path, weight in mixture.items()})
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run(
        [sys.executable, "-c", script, sources, tmp_path], check=True, cwd=Path(__file__).parent, env=environment
    )
    np.testing.assert_allclose(tiny.losses(tmp_path), tiny.losses(unbroken.out), atol=2e-5)


def test_rerunning_a_finished_run_does_nothing(mixture, unbroken):
    def dates():
        return {path: path.stat().st_mtime_ns for path in unbroken.out.rglob("[!.]*")}

    before, again = dates(), gb.pretrain(run_of(mixture, unbroken.out, log_every=5, microbatches=2))
    assert dates() == before and again.summary() == unbroken.summary() | {"resumed_from": 12}
    tiny.assert_trees_equal(again.model.params, unbroken.model.params)


def test_extending_a_run_goes_on_at_the_next_row(mixture, tmp_path, capsys):
    steady = {"schedule": "constant", "warmup": 0}
    gb.pretrain(run_of(mixture, tmp_path / "a", steps=5, **steady))
    extended, whole = (gb.pretrain(run_of(mixture, tmp_path / name, steps=9, **steady)) for name in "ab")
    assert extended.resumed_from == 5 and "steps: 5 -> 9" in capsys.readouterr().err
    assert tiny.losses(extended.out) == tiny.losses(whole.out)
    with pytest.raises(gb.UsageError, match="already at step 9"):
        gb.pretrain(run_of(mixture, tmp_path / "a", steps=7, **steady))


def test_changes_to_the_maths_are_listed_and_refused_unless_allowed(mixture, tmp_path):
    interrupt(run_of(mixture, tmp_path), 5)
    changed = run_of(mixture, tmp_path, lr=0.5, objective=gb.Masked(mix=(1, 0, 0)), limit=None, sentences="line")
    with pytest.raises(gb.UsageError, match=r"(?s)data.sources: .*lr: 0.001953125 -> 0.5.*task.mix: "):
        gb.pretrain(changed)
    assert gb.pretrain(run_of(mixture, tmp_path, lr=0.001, allow_changes=True)).resumed_from == 3
    assert json.loads((tmp_path / "run.json").read_text())["attempts"][1]["changes"] == ["lr: 0.001953125 -> 0.001"]


def test_editing_ones_own_block_is_a_change(corpus, tmp_path, module):
    source = (Path(__file__).parent / "own_code.py").read_text()

    def run(block):
        return gb.pretrain(
            tiny.settings("gpt", corpus, tmp_path / "run", arch=tiny.arch("gpt", layers=1, block=block), holdout=0)
        )

    run(module("first", source).Sandwich)
    assert run(module("moved", source).Sandwich).resumed_from == 6
    with pytest.raises(gb.UsageError, match="your loss, block or optimiser"):
        run(module("edited", source.replace("x += ", "x -= ")).Sandwich)


def test_a_moved_corpus_and_a_lost_cache_still_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("gptbert.runs.folder.prepare_compiling", lambda *cache, **hosts: None)  # keeps its folder
    data = texts.write_documents(tmp_path / "data", 3, 20)
    options = {
        "tokenizer": "bpe",
        "arch": tiny.arch("gpt", layers=1, vocab_size=300),
        "checkpoint_every": 2,
        "holdout": 0,
    }
    interrupt(tiny.settings("gpt", data, tmp_path / "run", cache=tmp_path / "one", **options), 3)
    moved = shutil.copytree(data, tmp_path / "moved")
    assert (
        gb.pretrain(tiny.settings("gpt", moved, tmp_path / "run", cache=tmp_path / "two", **options)).resumed_from == 2
    )
    assert not (tmp_path / "two/vocabularies").exists()


@pytest.mark.parametrize(("rule", "pick"), [("min:loss", min), ("max:validation_loss", max)])
def test_the_newest_and_the_best_checkpoint_survive_a_limit_of_one_and_restarts(rule, pick, mixture, tmp_path):
    settings = run_of(mixture, tmp_path, keep_last=1, keep_best=rule, validate_every=2, lr=0.05)
    interrupt(settings, 8)
    result = gb.pretrain(settings)
    best = pick(
        (entry for entry in tiny.log(tmp_path) if "validation_loss" in entry), key=lambda entry: entry[rule[4:]]
    )
    assert result.best_step == best["step"] and saved_steps(tmp_path / "checkpoints") == sorted({best["step"], 12})


def test_a_failed_background_save_reaches_the_caller(mixture, tmp_path, monkeypatch):
    async def full_disk(*args, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(json_checkpoint_handler.JsonCheckpointHandler, "_save_fn", full_disk)
    with pytest.raises(OSError, match="No space left"):
        gb.pretrain(run_of(mixture, tmp_path, checkpoint_every=0))
    assert not (tmp_path / "result.json").exists()


def test_a_damaged_checkpoint_or_model_is_named(mixture, unbroken, tmp_path):
    copy = shutil.copytree(unbroken.out, tmp_path / "run")
    for path in [*copy.glob("checkpoints/12/params/**/d/*"), *copy.glob("model/*.safetensors")]:
        os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(gb.UsageError, match=r"weights-00000\.safetensors"):
        gb.load(copy)
    with pytest.raises(gb.UsageError, match="checkpoints/12 is damaged"):
        gb.pretrain(run_of(mixture, copy, steps=13))
    shutil.rmtree(copy / "checkpoints/12")
    assert gb.pretrain(run_of(mixture, copy, steps=13)).resumed_from == 9


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"layers": 3}, "layer_2/attention/key/bias is missing"),
        ({"layers": 1}, "layer_1/.* is not expected"),
        ({"mlp_width": 8}, r"mlp/down/kernel is \(24, 16\), not \(8, 16\)"),
    ],
)
def test_weights_that_do_not_fit_are_named(edit, message, mixture, unbroken, tmp_path):
    misfit = dataclasses.replace(unbroken.model, config=dataclasses.replace(unbroken.model.config, **edit))
    misfit.save(tmp_path / "model")
    with pytest.raises(gb.UsageError, match=message):
        gb.load(tmp_path / "model")
    with pytest.raises(gb.UsageError, match=message):
        gb.pretrain(run_of(mixture, tmp_path / "onward", model=misfit))
    copy = shutil.copytree(unbroken.out, tmp_path / "copy")
    with pytest.raises(gb.UsageError, match=message):
        gb.pretrain(run_of(mixture, copy, arch=tiny.arch("bert", **edit), steps=13, allow_changes=True))


def test_a_second_phase_has_its_own_schedule_and_keeps_what_it_does_not_train(mixture, unbroken, tmp_path):
    options = {"seq_len": 32, "steps": 4, "lr": 1e-4, "warmup": 2, "objective": gb.Masked(sentence_task="none")}
    gb.pretrain(run_of(mixture, tmp_path, model=unbroken.out, **options))
    assert [entry["lr"] for entry in tiny.log(tmp_path)] == pytest.approx([5e-5, 1e-4, 1e-4, 5e-5])
    before = unbroken.model.params
    for after in (gb.load(tmp_path).params, gb.load(tmp_path, step=3).params):
        tiny.assert_trees_equal([after["pooler"], after["order"]], [before["pooler"], before["order"]])
        moved = np.abs(after["backbone"]["positions"]["embedding"] - before["backbone"]["positions"]["embedding"])
        assert moved.max(axis=1).min() > 0 and moved.max() < 1e-3


def test_a_folder_that_is_not_ours_to_use_is_left_alone(mixture, unbroken, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(gb.UsageError, match="holds other files"):
        gb.pretrain(run_of(mixture, tmp_path))
    assert os.listdir(tmp_path) == ["thesis.tex"]
    with filelock.FileLock(unbroken.out / ".lock"), pytest.raises(gb.UsageError, match="Another run"):
        gb.pretrain(run_of(mixture, unbroken.out))


def test_a_newer_format_is_refused(unbroken, tmp_path):
    description = shutil.copytree(unbroken.out / "model", tmp_path / "model") / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"version": 99}))
    with pytest.raises(gb.UsageError, match="upgrade gptbert"):
        gb.load(tmp_path / "model")


def test_kept_steps_outlive_the_flag_and_a_misspelt_best_is_refused_at_once(mixture, tmp_path):
    with pytest.raises(gb.UsageError, match="one of loss, validation_loss"):
        gb.pretrain(run_of(mixture, tmp_path, keep_best="min:val_loss"))
    assert tiny.log(tmp_path) == []
    gb.pretrain(run_of(mixture, tmp_path, steps=4, keep_last=1, keep_steps=(1, 2)))
    gb.pretrain(run_of(mixture, tmp_path, steps=7, keep_last=1))
    assert saved_steps(tmp_path / "checkpoints") == [1, 2, 4, 7]
    with pytest.raises(gb.UsageError, match="past them"):
        gb.pretrain(run_of(mixture, tmp_path, steps=8, keep_steps=(5,)))


def test_a_finished_run_can_be_scored_anew_but_not_relabelled(mixture, unbroken, tmp_path):
    copy = shutil.copytree(unbroken.out, tmp_path / "run")
    with pytest.raises(gb.UsageError, match=r"seed: 0 -> 7\nUse another folder for a new run\.$"):
        gb.pretrain(run_of(mixture, copy, seed=7, allow_changes=True))
    rescored = gb.pretrain(run_of(mixture, copy, validation_tokens=13, allow_changes=True))
    assert rescored.loss == unbroken.loss and rescored.count < unbroken.count


@pytest.mark.parametrize("patience", [None, 1])
def test_scoring_anew_keeps_the_best_model(patience, mixture, tmp_path):
    chosen = {"keep": "best", "keep_best": "max:validation_loss", "validate_every": 3, "patience": patience}
    first = gb.pretrain(run_of(mixture, tmp_path, **chosen))
    again = gb.pretrain(run_of(mixture, tmp_path, validation_tokens=13, allow_changes=True, **chosen))
    assert again.model_step == first.model_step < first.step == again.step and again.count < first.count
    tiny.assert_trees_equal(again.model.params, first.model.params)


def test_a_length_that_is_left_out_does_not_extend_a_run(mixture, unbroken, tmp_path):
    copy = shutil.copytree(unbroken.out, tmp_path / "run")
    with pytest.raises(gb.UsageError, match="steps: 12 -> 1000"):
        gb.pretrain(run_of(mixture, copy, steps=gb.Pretrain.steps))
    settings = {"model": unbroken.model, "train": [("a", 0), ("b", 1)], "out": tmp_path / "tuned"}
    gb.finetune(gb.Finetune(**settings, epochs=1))
    with pytest.raises(gb.UsageError, match="epochs: 1 -> 3"):
        gb.finetune(gb.Finetune(**settings))
    assert gb.finetune(gb.Finetune(**settings, epochs=3)).resumed_from == 1
    data = gb.dataset(gb.Finetune(**settings | {"out": None}))
    for steps in (1, data.steps):  # given, although it is the data set's own length
        result = gb.Trainer(gb.Training(model=data.model, out=tmp_path / "own"), data.task, data, steps=steps).run()
    assert (result.resumed_from, result.step) == (1, 3)


def test_an_extension_that_saved_nothing_can_be_given_up(mixture, unbroken, tmp_path):
    copy = shutil.copytree(unbroken.out, tmp_path / "run")
    interrupt(run_of(mixture, copy, steps=20), 13)
    assert [gb.pretrain(run_of(mixture, copy)).metrics for _ in range(2)] == [unbroken.metrics] * 2
    tiny.assert_trees_equal(gb.load(copy).params, unbroken.model.params)


def test_nothing_is_deleted_beside_another_tools_record(mixture, tmp_path):
    for name in ("run.json", "test.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(gb.UsageError, match=r"run\.json"):
        gb.pretrain(run_of(mixture, tmp_path))
    assert (tmp_path / "test.json").exists()


def test_a_metric_with_nothing_to_average_survives_a_rerun(mixture, tmp_path):
    settings = run_of(mixture, tmp_path, steps=1, objective=gb.Masked(mix=(0, 0.2, 0.8)))
    assert all(np.isnan(gb.pretrain(settings).metrics["mask_loss"]) for _ in range(2))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 7])
def test_pretraining_with_another_batch_size_goes_on_from_the_examples_seen(size, corpus, tmp_path):
    def settings(**changes):
        return tiny.settings("gpt", corpus, tmp_path, checkpoint_every=2, allow_changes=True, **changes)

    interrupt(settings(), 3)
    interrupt(settings(batch_size=size), 5)
    result = gb.pretrain(settings(batch_size=size))
    seen = [row["ids"] for step in range(1, 7) for row in gb.inspect(settings(batch_size=size), step)]
    in_order = gb.inspect(tiny.settings("gpt", corpus, batch_size=2 * 4 + 4 * size))
    assert seen == [row["ids"] for row in in_order] and result.tokens == 16 * len(seen)
    assert result.resumed_from == 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counting(gb.Regress):
    """Each label is a power of two, so their sum says which examples a step had."""

    def terms(self, logits, batch):
        return super().terms(logits / 1e9, batch) | {
            "sum": gb.Term(batch["labels"].sum(), batch["lengths"].max() > 0, 0)
        }


@pytest.mark.slow
@pytest.mark.parametrize(("size", "steps"), [(2, 2 + 3 + 7), (8, 2 + 1 + 2)])
def test_fine_tuning_with_another_batch_size_takes_each_example_once_an_epoch(size, steps, tmp_path):
    options = {"model": tiny.random_model("bert", layers=1), "task": Counting(), "epochs": 2, "log_every": 1}
    options |= {"train": [("a", 2.0**n) for n in range(13)], "checkpoint_every": 2, "by_length": False}
    with pytest.raises(Stop):
        gb.finetune(gb.Finetune(out=tmp_path, batch_size=4, **options, **stop_at(3)))
    changed = gb.Finetune(out=tmp_path, batch_size=size, allow_changes=True, **options)
    assert [gb.finetune(changed).resumed_from for _ in range(2)] == [2, steps]
    seen = [n for entry in tiny.log(tmp_path) for n in range(13) if int(entry["sum"]) >> n & 1]
    assert sorted(seen[:13]) == sorted(seen[13:]) == list(range(13))
