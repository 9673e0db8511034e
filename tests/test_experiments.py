"""Every experiment's command at its smallest scale. `make test-experiments` runs them."""

import runpy
import sys
from pathlib import Path

import pytest

import gptbert as gb
from gptbert.training.schedules import Ramp

FOLDER = Path(__file__).parent.parent / "experiments"
SCRIPTS = sorted(path.stem for subject in ("gpt", "bert", "masking") for path in FOLDER.glob(f"{subject}*.py"))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.parametrize("name", SCRIPTS)
def test_smoke(name, real_data, out, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "smoke", "--data", str(real_data), "--out", str(out)])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    if name.endswith("_pretrain"):
        assert "token_loss" in printed
        return
    assert {cell.state for cell in gb.Table.read(out / "smoke" / name).cells} == {"done"}
    assert "Scale: smoke." in printed and "|---|" in (out / f"smoke/results/{name}.md").read_text()


@pytest.mark.parametrize("size", ["small", "175b"])
def test_gpt3s_schedule_is_the_papers_in_tokens(size, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import gpt3_pretrain
    from scales import Scale

    run = gpt3_pretrain.recipe(Scale("paper", "data", "out"), size)
    ramp = Ramp(run.ramp_from, run.batch_size, run.ramp_steps)
    tokens = [2048 * ramp.rows_before(step) for step in (1, run.warmup, run.decay_steps, run.steps)]
    assert tokens == pytest.approx([32768, 375e6, 260e9, 300e9], rel=0.02)
