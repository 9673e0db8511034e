"""Every experiment's command at its smallest scale. `make test-examples` runs them."""

import dataclasses
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import texts
import tiny

import gptbert as gb
from gptbert.data.tokens.phases import Phase
from gptbert.study.cells import Cell

FOLDER = Path(__file__).parent.parent / "experiments"
SHARED = ["scales", "labelled", "laptop", "laptop_data", "laptop_measures"]  # test_laptop.py runs the last
WITHOUT_SCALES = ["every_task", "modern_recipe", "tiny_models", "tiny_shakespeare"]
SCRIPTS = sorted({path.stem for path in FOLDER.glob("*.py")} - {*SHARED, *WITHOUT_SCALES})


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


@pytest.fixture
def command(monkeypatch, capsys):
    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, flags)])
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return capsys.readouterr()

    monkeypatch.syspath_prepend(FOLDER)
    return run


@pytest.mark.parametrize("name", WITHOUT_SCALES)
def test_the_scripts_without_scales_run_when_shrunk(name, real_data, command, tmp_path, monkeypatch):
    pretrain, finetune = gb.pretrain, gb.finetune

    def few_steps(settings):
        name = getattr(settings.arch, "name", settings.arch)
        arch = tiny.arch("bert" if name.startswith("bert") else "gpt", layers=1, context=64)
        shape = {"steps": 2, "warmup": 0, "batch_size": 4, "validation_tokens": 64, "seed": 0}
        return pretrain(dataclasses.replace(settings, arch=arch, tokenizer="bytes", **shape))

    def few_examples(settings):
        fresh = {"model": None, "arch": tiny.arch("bert", layers=1, context=64), "tokenizer": "bytes"}
        return finetune(dataclasses.replace(settings, **fresh, limit=8, batch_size=8, seq_len=16))

    texts.write_documents(tmp_path / "english_novels", 4, 200)
    for folder in ("sst2", "stsb", "piqa", "tinyshakespeare"):
        (tmp_path / folder).symlink_to(real_data / folder)
    monkeypatch.setenv("GPTBERT_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gb, "pretrain", few_steps)
    monkeypatch.setattr(gb, "finetune", few_examples)
    flags = {"every_task": ["bert-regress"], "tiny_models": ["runs", "gpt-tiny"]}.get(name, ["runs"])
    printed = command(name, *flags).out
    assert re.search(r"\d\.\d{3}", printed) and "failed" not in printed


@pytest.fixture(scope="module")
def released(real_data, tmp_path_factory):
    """The first lines of the original files, and models that stand in for released ones."""
    folder = tmp_path_factory.mktemp("released")
    lines = {"stsb/*.tsv": 9, "stsb/original/*": 7, "cola/*.tsv": 24, "wnut17/*": 1500, "lambada/*": 2, "mrpc/*": 9}
    for pattern, count in (lines | {"sst2/*": 20, "nq_open/*": 12}).items():
        for path in real_data.glob(pattern):
            (copy := folder / path.relative_to(real_data)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:count]))
    (folder / "wnut17/emerging.dev.conll").write_text("Rome\tB-location\nis\tO\n")
    (folder / "wnut17/emerging.test.annotated").write_text("Paris\tB-location\nis\tO\n")
    for split in ("train", "dev"):
        question = {"id": "1", "question": "Who?", "answers": [{"text": "dog", "answer_start": 2}]}
        (path := folder / f"squad_v1/{split}-v1.1.json").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"data": [{"paragraphs": [{"context": "A dog ran.", "qas": [question]}]}]}))
    for family, layers in (("bert", 2), ("gpt", 1), ("deep-gpt", 12)):
        tiny.random_model(family.removeprefix("deep-"), layers=layers, context=512).save(folder / family)
    return folder


def test_released_weights_give_a_table_with_test_beside_test(released, command, tmp_path):
    flags = ["released", "--data", released, "--out", tmp_path, "--model", released / "bert", "--seeds", 1]
    command("bert_glue", *flags, "--tasks", "stsb", "--lr", 1e-2, 1e-4)
    cells = gb.Table.read(tmp_path / "released/bert_glue").cells
    best = max(cells, key=lambda cell: cell.metrics["dev"])
    on_test = gb.evaluate(gb.Evaluate(model=best.runs[0], data=released / "stsb/original/sts-test.tsv"))
    table = (tmp_path / "released/results/bert_glue.md").read_text()
    heading, _, ours, *published = [line.strip("| ").split(" | ") for line in table.splitlines() if line[:1] == "|"]
    assert ours[heading.index("STS-B test")] == f"{on_test.metrics['spearman']:.3f}"
    assert ours[heading.index("CoLA")] == "not run" and "--tasks stsb" in table and "minutes" in table
    assert published[0][heading.index("STS-B test")] == "0.858" and published[2][heading.index("STS-B dev")] == "0.8848"
    assert not (tmp_path / "released/pretrained").exists()
    assert "Cell:" not in command("bert_glue", *flags, "--tasks", "STS-B", "--lr", 1e-4).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "task"),
    [
        ("bert_squad", "bert", "SQuAD 1.1"),
        ("bert_features", "bert", "WNUT-17"),
        ("bert_size", "bert", "MRPC"),
        ("masking_units", "bert", "SQuAD 1.1"),
        ("gpt1_tasks", "gpt", "STS-B"),
        ("gpt1_ablations", "gpt", "CoLA"),
        ("gpt1_layers", "deep-gpt", "CoLA"),
        ("gpt1_zero_shot", "gpt", "SST-2"),
        ("gpt2_language_modelling", "gpt", "LAMBADA"),
        ("gpt2_prompted", "gpt", "NQ"),
        ("gpt3_shots", "gpt", "SST-2"),
    ],
)
def test_every_released_scale_runs(name, model, task, released, command, tmp_path):
    flags = ["--model", released / model, "--tasks", task, "--seeds", 1]
    assert "Scale: released." in command(name, "released", "--data", released, "--out", tmp_path, *flags).out
    assert {cell.state for cell in gb.Table.read(tmp_path / "released" / name).cells} == {"done"}


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("bert_swag", [], "lacks swag/train.csv, swag/val.csv"),
        ("bert_features", [], "lacks conll2003/eng.train"),
        ("gpt1_zero_shot", ["--tasks", "race"], "lacks RACE/dev"),
        ("masking_units", [], "wikipedia-zh"),
        ("gpt1_tasks", ["--tasks", "SNLI"], "no task SNLI"),
        ("bert_glue", ["--tasks", "QQP"], "lacks the files of QQP. tfds:glue/qqp needs TensorFlow Datasets"),
    ],
)
def test_inputs_are_checked_before_any_pretraining(name, flags, cause, command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(SystemExit, match=cause):
        command(name, "paper", "--data", tmp_path, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_mnli_has_both_dev_sets_and_the_average_is_the_papers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import bert_glue
    import labelled
    from scales import Scale

    scale = Scale("released", str(tmp_path), "out")
    assert labelled.files(scale, "MNLI")["dev"]["mismatched"] == "tfds:glue/mnli:validation_mismatched"
    (tmp_path / "MNLI").mkdir()
    for name in ("train", "dev_matched"):
        (tmp_path / f"MNLI/{name}.tsv").touch()
    assert labelled.files(scale, "MNLI")["dev"]["mismatched"] == f"{tmp_path}/MNLI/dev_mismatched.tsv"

    base = dict(zip(bert_glue.COLUMNS, np.divide(bert_glue.ON_TEST["BERT-base"], 100), strict=True))
    metrics = {task: {"dev": base[task]} for task in labelled.GLUE}
    metrics["MNLI"]["dev-mm"] = base["MNLI-mm"]
    cells = tuple(Cell(arm={"task": task}, seed=0, state="done", metrics=own) for task, own in metrics.items())
    assert "gptbert 0.796" in labelled.averages(gb.Table(cells=cells), "bert")
    assert "not run" in labelled.averages(gb.Table(cells=cells[1:]), "bert")


@pytest.mark.parametrize("size", ["small", "175b"])
def test_gpt3s_schedule_is_the_papers_in_tokens(size, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import gpt3_pretrain
    from scales import Scale

    run = gpt3_pretrain.recipe(Scale("paper", "data", "out"), size)
    ramp = {name: getattr(run, name) for name in ("batch_size", "ramp_steps", "ramp_from")}
    tokens = [
        2048 * Phase(step=0, seed=0, weights={}, length=2048, **ramp).rows(step)
        for step in (1, run.warmup, run.decay_steps, run.steps)
    ]
    assert tokens == pytest.approx([32768, 375e6, 260e9, 300e9], rel=0.02)


def test_the_hybrid_is_a_language_model_on_causal_rows_and_a_shifted_masked_one_on_the_rest(corpus, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from hybrid import Hybrid

    model, objective = tiny.random_model("bert"), Hybrid(causal_share=0.25)
    batch = tiny.dataset("bert", corpus, objective=objective, batch_size=400).batch(0)
    assert objective.adapt(model).config.masks_from_previous  # so that fill_mask and score follow it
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


def test_a_cells_time_includes_an_attempt_that_was_killed(tmp_path):
    (script := tmp_path / "killed.py").write_text(
        f"""
import os, sys, time
sys.path.insert(0, {str(FOLDER)!r})
import scales

def trial(seed, out):
    if not os.path.exists("killed"):
        os.mkdir("killed")
        time.sleep(2)
        os.kill(os.getpid(), 9)
    return 1.0

scales._RECORD_EVERY = 0.1
for _ in range(2):
    (cell,) = scales.Scale("smoke", "data", "out").cells("sweep", trial).cells
print(scales._seconds(cell.folder)[0])
"""
    )
    first, second = (
        subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True) for _ in "12"
    )
    assert first.returncode == -9 and float(second.stdout) > 1
    assert second.stderr.count("Cell:") == 1
