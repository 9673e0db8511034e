"""The papers' scripts, shrunk. `make test-examples` runs them."""

import dataclasses
import gzip
import json
import re
import sys

import numpy as np
import pytest
import shrinking
import texts
import tiny
from shrinking import FOLDER

import gptbert as gb
from gptbert.data.tokens.phases import Phase
from gptbert.study.cells import Cell
from gptbert.train.hyperparameters import defaults_for

RECIPES = ["bert_pretrain", "ettin_pretrain", "gpt1_pretrain", "gpt2_pretrain", "gpt3_pretrain", "hybrid"]
TABLES = {  # a task, whether `paper` pretrains, and the family of the released model
    "bert_features": ("WNUT-17", True, "bert"),
    "bert_glue": ("SST-2", True, "bert"),
    "bert_mask_mix": ("NER, features", True, None),
    "bert_objectives": ("SST-2", True, None),
    "bert_size": ("MRPC", True, "bert"),
    "bert_squad": ("SQuAD 1.1", True, "bert"),
    "bert_swag": ("PIQA", True, "bert"),
    "cove_translation": (None, True, None),
    "elmo_comparison": ("SST-2", True, None),
    "ettin_zero_shot": (None, False, "gpt"),
    "gpt1_ablations": ("CoLA", True, "gpt"),
    "gpt1_layers": ("CoLA", True, "gpt"),
    "gpt1_tasks": ("STS-B", True, "gpt"),
    "gpt1_zero_shot": ("SST-2", True, "gpt"),
    "gpt2_language_modelling": ("LAMBADA", False, "gpt"),
    "gpt2_prompted": ("NQ", False, "gpt"),
    "gpt3_scaling": (None, True, None),
    "gpt3_shots": ("SST-2", True, "gpt"),
    "masking_units": ("SQuAD 1.1", True, "bert"),
    "modernbert_cola": (None, False, "bert"),
}
LONG = ("bert_objectives", "masking_units", "bert_mask_mix", "bert_features", "elmo_comparison", "bert_size")
RUNS = [(name, "paper" if has[0] else "released", False) for name, (_, *has) in TABLES.items() if name not in LONG]
RUNS += [
    pytest.param(name, scale, True, marks=pytest.mark.slow)
    for name, (_, *has) in TABLES.items()
    for scale, has_it in zip(["paper", "released"], has, strict=True)
    if has_it
]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(name, *flags):
        shrinking.run(monkeypatch, name, *flags)
        return capsys.readouterr()

    monkeypatch.syspath_prepend(FOLDER)
    return run


@pytest.fixture(scope="module")
def released(real_data, tmp_path_factory):
    """The first lines of the original files, made-up files for the rest, and models that stand in for released ones."""
    folder = tmp_path_factory.mktemp("released")

    def write(content, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    lines = {"stsb/*.tsv": 9, "stsb/original/*": 7, "cola/*.tsv": 24, "wnut17/*": 1500, "lambada/*": 2, "mrpc/*": 9}
    lines |= {
        "sst2/*": 60,
        "nq_open/*": 12,
        "chnsenticorp/*": 9,
        "afqmc/*": 4,
        "arc/*": 2,
        "siqa/*": 2,
        "winogrande/*": 2,
    }
    for pattern, count in (lines | {"wsc/*": None}).items():
        for path in real_data.glob(pattern):
            write(b"".join(path.read_bytes().splitlines(keepends=True)[:count]), str(path.relative_to(real_data)))
    write(b"Rome\tB-location\nis\tO\n", "wnut17/emerging.dev.conll", "wnut17/emerging.test.annotated")
    write(b"Rome B-LOC\nis O\n", *(f"conll2003/eng.{split}" for split in ("train", "testa", "testb")))
    question = {"id": "1", "question": "Who?", "answers": [{"text": "dog", "answer_start": 2}]}
    squad = json.dumps({"data": [{"paragraphs": [{"context": "A dog ran.", "qas": [question]}]}]}).encode()
    for split in ("train", "dev"):
        write(squad, f"squad_v1/{split}-v1.1.json", f"cmrc2018/cmrc2018_{split}.json")
    write(b'{"goal": "Go", "sol1": "a", "sol2": "b", "label": 0}\n', "piqa/train.jsonl", "piqa/valid.jsonl")
    sentences = "".join(f"the {word} ran\n" for word in texts.WORDS).encode()
    for name in ("wmt/train", "multi30k/train", "multi30k/val", "multi30k/test_2016_flickr"):
        write(sentences, f"{name}.en.gz", f"{name}.de.gz")
    write(b"the 1 2 3 4 5 6 7 8\nran 8 7 6 5 4 3 2 1\n", "glove.840B.300d.txt")
    corpora = ["books", "wikipedia", "wikipedia-zh", "webtext", "ettin/pretraining", "ettin/extension", "ettin/decay"]
    for number, name in enumerate(corpora):
        texts.write_documents(folder / name, 4, 30 + number)
    for family, layers in (("bert", 2), ("gpt", 1)):
        tiny.random_model(family, layers=layers, context=512).save(folder / family)
    return folder


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


def test_every_script_is_tested():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*RECIPES, *TABLES, "command", "labelled"}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_pretrains(name, released, command, out, monkeypatch):
    shrinking.shrink(monkeypatch)
    losses = re.findall(r"'token_loss': ([\d.]+)", command(name, "paper", "--data", released, "--out", out).out)
    assert len(losses) == {"bert_pretrain": 2, "ettin_pretrain": 6}.get(name, 1)
    assert all(0 < float(loss) < 6.5 for loss in losses)


@pytest.mark.parametrize(("name", "scale", "every_value"), RUNS)
def test_a_table_is_made(name, scale, every_value, released, command, out, monkeypatch):
    shrinking.shrink(monkeypatch, every_value)
    task, _, family = TABLES[name]
    flags = [*["--tasks", task] * bool(task), *["--model", released / str(family)] * (scale == "released")]
    flags += ["--seeds", 1] * (name not in ("cove_translation", "ettin_zero_shot", "gpt3_scaling"))
    command(name, scale, "--data", released, "--out", out, *flags)
    cells = gb.Table.read(out / scale / name).cells
    assert all(cell.metrics and np.isfinite(list(cell.metrics.values())).all() for cell in cells)
    table = (out / f"{scale}/results/{name}.md").read_text()
    assert re.search(rf"python experiments/{name}.py {scale}.* commit \w+.*\nProcessor: \d+ cores? of \w", table)
    assert "--data" not in table and "--out" not in table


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
    from command import Arguments

    arguments = Arguments(str(tmp_path), "out")
    assert labelled.files(arguments, "MNLI")["dev"]["mismatched"] == "tfds:glue/mnli:validation_mismatched"
    (tmp_path / "MNLI").mkdir()
    for name in ("train", "dev_matched"):
        (tmp_path / f"MNLI/{name}.tsv").touch()
    assert labelled.files(arguments, "MNLI")["dev"]["mismatched"] == f"{tmp_path}/MNLI/dev_mismatched.tsv"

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
    from command import Arguments

    run = gpt3_pretrain.recipe(Arguments("data", "out"), size)
    ramp = {name: getattr(run, name) for name in ("batch_size", "ramp_steps", "ramp_from")}
    tokens = [
        2048 * Phase(step=0, seed=0, weights={}, length=2048, **ramp).rows(step)
        for step in (1, run.warmup, run.decay_steps, run.steps)
    ]
    assert tokens == pytest.approx([32768, 375e6, 260e9, 300e9], rel=0.02)


def test_ettins_phases_are_the_papers_in_tokens_and_learning_rates(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import ettin_pretrain
    from command import Arguments

    first, second, third = ettin_pretrain.phases(Arguments("data", "out"), "encoder")
    ramp = {name: getattr(first, name) for name in ("batch_size", "ramp_steps", "ramp_from")}
    phase = Phase(step=0, seed=0, weights={}, length=1024, **ramp)
    tokens = [1024 * phase.rows(step) for step in (first.warmup, first.ramp_steps, first.steps)]
    tokens += [
        (run.steps - trunk.steps) * run.batch_size * run.seq_len for trunk, run in [(first, second), (second, third)]
    ]
    assert tokens == pytest.approx([4e9, 125e9, 1.7e12, 250e9, 50e9], rel=0.002)
    rates, chosen, start = [], defaults_for(first.arch), first.warmup
    for run in (first, second, third):
        schedule = (chosen := chosen.overridden(run)).make_schedule(run.steps)
        rates, start = [*rates, schedule(start), schedule(run.steps)], run.steps
    assert rates == pytest.approx(3e-3 * np.array([1, 1, 1, 0.5, 0.5, 0.02]))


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


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_papers_recipes_fit_their_slices_by_the_estimate(name, monkeypatch, capsys):
    monkeypatch.setattr("gptbert.devices.chips.has_compiler", lambda target: False)
    monkeypatch.setattr(gb, "connect", lambda **options: None)
    with pytest.raises(SystemExit) as ended:
        shrinking.run(monkeypatch, name, "paper", "--plan")
    shown = capsys.readouterr().out
    assert not ended.value.code and shown.count("fits=True") == shown.count("estimated=True") > 0


def test_experiments_use_public_names_alone():
    for path in FOLDER.rglob("*.py"):
        names = set(re.findall(r"\bgb\.(\w+)", code := path.read_text()))
        assert "from gptbert" not in code and names <= {*gb.__all__, "__version__"}, path.name
