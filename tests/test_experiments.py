"""Every experiment's command at its smallest scale. `make test-examples` runs them."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny

import gptbert as gb
from gptbert.recipes.pretraining import Ramp

FOLDER = Path(__file__).parent.parent / "experiments"
SCRIPTS = sorted(
    path.stem
    for subject in ("gpt", "bert", "masking", "elmo", "cove", "hybrid")
    for path in FOLDER.glob(f"{subject}*.py")
)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.parametrize("name", SCRIPTS)
def test_smoke(name, real_data, out, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "smoke", "--data", str(real_data), "--out", str(out)])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    if name.endswith(("_pretrain", "hybrid")):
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
    tokens = [2048 * ramp.examples_before(step) for step in (1, run.warmup, run.decay_steps, run.steps)]
    assert tokens == pytest.approx([32768, 375e6, 260e9, 300e9], rel=0.02)


def test_the_hybrid_is_a_language_model_on_causal_rows_and_a_shifted_masked_one_on_the_rest(corpus, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from hybrid import Hybrid

    model, objective = tiny.random_model("bert"), Hybrid(causal_share=0.25)
    batch = tiny.dataset("bert", corpus, objective=objective, batch_size=400).batch(0)
    assert batch["causal"].mean() == pytest.approx(0.25, abs=0.07)
    causal, masked = (
        {name: each[rows][:2] for name, each in batch.items()} for rows in (batch["causal"], ~batch["causal"])
    )
    assert (causal["tokens"][:, 1:] == causal["targets"]).all() and causal["scored"].all()
    changed = masked["tokens"][:, 1:] != masked["targets"]
    assert changed.any() and not (changed & ~masked["scored"]).any()

    late = tiny.dataset("bert", corpus, objective=objective, batch_size=400, steps=10).batch(9)
    assert [each["scored"][~each["causal"]].sum(1).mean() / 14 for each in (batch, late)] == pytest.approx(
        [0.3, 0.165], abs=0.03
    )

    means = []
    for rows, direction in ((causal, "causal"), (masked, "bidirectional")):
        alone = dataclasses.replace(model, config=dataclasses.replace(model.config, attention=direction))
        for tokens, targets, scored in zip(rows["tokens"], rows["targets"], rows["scored"], strict=True):
            means.append(-tiny.log_probabilities(alone, tokens)[np.arange(15), targets][scored].mean())
    both = {name: np.concatenate([causal[name], masked[name]]) for name in batch}
    term = model.network().run(model.params, objective.loss, both)["token_loss"]
    assert term.total / term.count == pytest.approx(np.mean(means), rel=1e-5)


@pytest.mark.parametrize("name", ["gpt1_pretrain", "gpt2_pretrain", "gpt3_pretrain", "bert_pretrain", "hybrid"])
def test_the_papers_recipes_fit_their_slices_by_the_estimate(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("gptbert.devices.chips.has_compiler", lambda target: False)
    monkeypatch.setattr(gb, "connect", lambda **options: None)
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "paper", "--plan"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(FOLDER / f"{name}.py", run_name="__main__")
    shown = capsys.readouterr().out
    assert not ended.value.code and shown.count("fits=True") == shown.count("estimated=True") > 0


def test_experiments_use_public_names_alone():
    for path in FOLDER.glob("*.py"):
        code = path.read_text()
        assert "from gptbert" not in code and set(re.findall(r"\bgb\.(\w+)", code)) <= set(gb.__all__), path.name
