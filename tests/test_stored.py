"""What earlier releases stored still opens, resumes and predicts. freeze.py wrote the folders under stored/."""

import dataclasses
import json
import shutil
from pathlib import Path

import flax.linen as nn
import freeze
import jax
import numpy as np
import pytest
import stored_code
import tiny

import gptbert as gb
from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.stream import Stream
from gptbert.runs.folder import RunFolder
from gptbert.store.code import source_hash
from gptbert.store.files import FORMATS, read_versioned
from gptbert.store.records import describe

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


@pytest.mark.parametrize("folder", sorted(path.name for path in STORED.glob("own-code-*")))
def test_what_was_stored_with_a_users_own_code_resumes_or_counts_as_finished(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / folder, tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    assert stored_code.sweep().cells[0].metrics == expected["metrics"]
    assert "Training" not in capsys.readouterr().err
    (tuned,) = Path("sweep").rglob("model.json")
    assert gb.load(tuned.parent, task=stored_code.Doubled()).task.labels == ("dog", "fox")
    with monkeypatch.context() as edited, pytest.raises(gb.UsageError, match="has changed"):
        edited.setattr(stored_code, "GAIN", 0.7)
        gb.pretrain(stored_code.pretraining("run"))
    assert [gb.pretrain(stored_code.pretraining("run")).resumed_from for _ in range(2)] == [2, 4]
    assert tiny.losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_branch_of_a_stored_run_reads_on_and_equals_it(expected):
    result = gb.pretrain(gb.Pretrain(branch_from="run", out="branch", log_every=1))
    assert tiny.losses(result.out) == pytest.approx(expected["losses"][2:], rel=1e-4)


def test_the_migration_gives_every_field_a_value(expected):
    spec, model = RunFolder("run").spec(), gb.load("models/regress")
    assert spec.arch.keys() == describe(gb.Config()).keys() and spec.task.keys() == describe(gb.Masked()).keys()
    assert read_versioned(Path("models/regress/model.json"), "model")["task"].keys() == describe(model.task).keys()


class Head(nn.Module):
    def __call__(self, x):
        return f"{x['a']}"


def test_a_users_source_has_the_same_hash_under_another_flax_or_python():
    """`make test-newest` runs this too."""
    assert source_hash(Head()) == "ec3eb5e25f669624"
