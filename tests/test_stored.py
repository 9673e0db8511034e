"""What earlier releases stored still opens, resumes and predicts. freeze.py wrote the folders under stored/."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import freeze
import jax
import numpy as np
import pytest
import stored_code
import tiny

import gptbert as gb
from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.stream import Stream
from gptbert.store.files import FORMATS

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in STORED.glob("[0-9]*")))
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_every_current_format_is_frozen():
    files = [json.loads(path.read_text()) for path in STORED.rglob("*.json")]
    assert set(FORMATS.items()) <= {(each["format"], each["version"]) for each in files if "format" in each}


def test_a_stopped_run_opens_and_resumes_to_the_unbroken_runs_result(expected):
    assert len(gb.load("run", step=2).fill_mask(["the [MASK] dog"])[0][0]) == 5
    result = gb.pretrain(freeze.run_settings("run", log_every=1))
    assert result.resumed_from == 2 and result.metrics == pytest.approx(expected["metrics"], rel=1e-4)
    assert tiny.losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_trainer_resumes_it_on_a_data_set_that_was_made_without_its_folder(expected):
    data = gb.dataset(freeze.run_settings(None))
    result = gb.Trainer(freeze.run_settings("run", log_every=1), data.task, data, model=data.model).run()
    assert result.resumed_from == 2 and tiny.losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_run_resumes_from_its_token_cache_without_the_text(expected):
    shutil.rmtree("text")
    assert gb.pretrain(dataclasses.replace(freeze.run_settings("run", log_every=1), data="tokens")).resumed_from == 2
    assert tiny.losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-4)


def test_each_model_predicts_what_it_did(expected):
    assert expected["predictions"].keys() >= freeze.MODELS.keys()
    for name, case in expected["predictions"].items():
        (found,) = gb.load(f"models/{name}").predict([case["input"]])
        assert jax.tree.structure(found) == jax.tree.structure(case["output"]), name
        assert jax.tree.leaves(found) == pytest.approx(jax.tree.leaves(case["output"]), abs=1e-4), name


def test_a_token_cache_holds_its_text(expected):
    cache, tokenizer = TokenCache(Path("tokens")), gb.load_tokenizer("run")
    documents = [
        [*tokenizer.encode(path.read_text()), tokenizer.special("end")] for path in sorted(Path("text").iterdir())
    ]
    ids, flags = Stream(cache).read(np.zeros(1, np.int64), cache.tokens)
    assert ids[0].tolist() == [each for document in documents for each in document]
    assert cache.document_starts(np.arange(1, 4)).tolist() == (np.flatnonzero(flags[0] & 4) + 1).tolist()


def test_a_sweep_gives_its_table(expected):
    assert gb.Table.read("sweep").values(5, "score") == {0: 5, 1: 6}


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a fingerprint holds the instructions of one Python version"
)
@pytest.mark.parametrize("folder", sorted(path.name for path in STORED.glob("own-code-*")))
def test_what_was_stored_with_a_users_own_code_resumes_or_counts_as_finished(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / folder, tmp_path / "stored"))
    expected, warnings = json.loads(Path("expected.json").read_text()), int(folder == "own-code-1")
    assert stored_code.sweep().cells[0].metrics == expected["metrics"]
    assert stored_code.trial(stored_code.Doubled(), 0, next(Path("sweep").glob("*/seed-0"))).resumed_from == 1
    assert "Cell:" not in (said := capsys.readouterr().err) and said.count("stored by gptbert 0.1") == 2 * warnings
    with monkeypatch.context() as edited, pytest.raises(gb.UsageError, match=r"arch\.block\.source"):
        edited.setattr(stored_code, "GAIN", 0.6)
        gb.pretrain(stored_code.pretraining("run"))
    assert [gb.pretrain(stored_code.pretraining("run")).resumed_from for _ in range(2)] == [2, 4]
    assert tiny.losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-4)
    assert capsys.readouterr().err.count("stored by gptbert 0.1") == warnings


def test_new_seeds_of_an_arm_of_the_first_release_choose_defaults_as_it_did(tmp_path, monkeypatch):
    def trial(task, seed, out):
        arch = tiny.arch("bert", name="bert-base", layers=1)
        settings = gb.Finetune(arch=arch, tokenizer="bytes", train=stored_code.TEXT, epochs=1, seed=seed, out=out)
        return {"lr": json.loads((gb.finetune(settings).out / "run.json").read_text())["configuration"]["lr"]}

    monkeypatch.chdir(shutil.copytree(STORED / "own-code-1", tmp_path / "stored"))
    old, new = gb.sweep(trial, {"task": ["doubled", "new"]}, seeds=1, out="sweep").cells
    assert old.metrics["lr"] == tiny.hyperparameters(gb.preset("bert-base"), gb.Classify()).lr != new.metrics["lr"]
