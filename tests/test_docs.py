"""The manual's examples run as written, but for fewer steps and with tiny models under the released ones' names."""

import dataclasses
import functools
import itertools
import json
import math
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import texts
import tiny

import gptbert as gb
from gptbert.cli.main import _COMMANDS, main

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page.read_text() for page in [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {page: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
EXAMPLES = {  # the blocks of a tutorial run together, in a test of its own
    f"{page}-{index}": code
    for page, blocks in BLOCKS.items()
    for index, code in enumerate(blocks)
    if page not in ("tutorial_finetuning", "tutorial_ablation")
}
COMMANDS = {  # those that need a bucket or a TPU are left to test_tpu_setup.py and hosts/test_check.py
    page: lines
    for page, text in PAGES.items()
    if (
        lines := re.findall(
            r"^gptbert (?!check|.*[$])(.*)", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M
        )
    )
}
NUMBER = r"-?\d+\.\d+"
PRINTED = {
    "README-0": rf"(?s).*'token': .*'probability': {NUMBER}",
    "README.zh-0": rf"'accuracy': {NUMBER}.*'label': '[01]', 'probabilities'",
    "ablations-0": rf"(?s)token.* {NUMBER} ± {NUMBER}.*word.* {NUMBER} ± {NUMBER}",
    "data-0": r"^\['a.*'unbel.*'lazy', 'dog'\]$",
    "extending-3": r"^([2-9]|[1-9]\d)$",
    "finetuning-0": r"(?s)32 examples of dev.tsv.*'label': '[01]'.*\n\[.*\]$",
    "parameters-0": r"backbone/layer_0/mlp/up/kernel \(16, 24\)",
    "pretraining-0": rf"'mask_loss': {NUMBER}.*'token': .*'probability': {NUMBER}",
    "prompting-0": rf"'accuracy.*{NUMBER}.*32 item\(s\) of dev.tsv.*2",
}


def write_stsb(folder):
    """With the columns of GLUE's download, where only the original test file has scores, and no header."""
    header = "index genre filename year old_index source1 source2 sentence1 sentence2 score".replace(" ", "\t")
    glue = "{n}\tmain-captions\tMSRvid\t2012test\t{n:04}\tnone\tnone\t{a}\t{b}\t{score:.3f}"
    original = "main-captions\tMSRvid\t2012test\t{n:04}\t{score:.3f}\t{a}\t{b}"
    for shift, name in enumerate(["train.tsv", "dev.tsv", "original/sts-test.tsv"]):
        row, lines = (original, []) if "test" in name else (glue, [header])
        lines += [row.format(n=n, a=texts.WORDS[n], b=texts.WORDS[n + shift], score=n % 6) for n in range(16)]
        (folder / name).write_text("\n".join([*lines, ""]))


@pytest.fixture(scope="module")
def files(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(corpus, folder / "novels")
    for split in ("train", "dev", "test", "other"):
        texts.write_labelled(path := folder / f"{split}.tsv", 32)
        path.write_text(path.read_text().replace("\tdog", "\t0").replace("\tfox", "\t1"))
    for name in ("piqa", "chnsenticorp", "STS-B/original"):
        (folder / name).mkdir(parents=True)
    header, *reviews = re.findall(r"```tsv\n(.*?)```", PAGES["README.zh"], re.DOTALL)[0].splitlines()
    for split in ("train", "dev", "test"):
        lines = [f"{review}{split}{number}" for number in range(50) for review in reviews]
        (folder / f"chnsenticorp/{split}.tsv").write_text("\n".join([header, *lines, ""]))
    write_stsb(folder / "STS-B")
    for name, line in {
        "texts.txt": "a dog",
        "lambada_test.jsonl": '{"text": "the lazy dog"}',
        "piqa/valid.jsonl": '{"goal": "a N", "sol1": "b", "sol2": "c"}',
        "piqa/valid-labels.lst": "0",
        "dev.jsonl": '{"question": "a N", "answer": "b"}',
        **dict.fromkeys(["test.fr", "train.de"], "un chien N"),
        **dict.fromkeys(["test.en", "train.en"], "a dog N"),
    }.items():
        (folder / name).write_text("".join(f"{line.replace('N', str(number))}\n" for number in range(8)))
    for family, names in {
        "gpt": ["openai-community/gpt2", "M"],
        "gpt-modern": ["HuggingFaceTB/SmolLM2-135M"],
        "bert": [
            "google-bert/bert-base-chinese",
            "google/bert_uncased_L-2_H-128_A-2",
            "sentence-transformers/all-MiniLM-L6-v2",
        ],
    }.items():
        for name in names:
            tiny.random_model(family, context=512, layers=1).save(folder / name)
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(monkeypatch):
    """Runs blocks as one script, with two steps for each pretraining, and returns its variables."""
    pretrain = gb.pretrain
    monkeypatch.setattr(gb, "pretrain", lambda settings: pretrain(dataclasses.replace(settings, steps=2)))

    def run(*blocks):
        Path("example.py").write_text("\n".join(blocks))
        return runpy.run_path("example.py")

    return run


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, run, capsys):
    run(EXAMPLES[name])
    assert re.search(PRINTED.get(name, "^$"), capsys.readouterr().out.strip())
    for out in re.findall(r'out="(runs/[\w-]+)"', EXAMPLES[name]):
        results = [json.loads(path.read_text()) for path in Path(out).rglob("result.json")]
        assert results and all(0 < each["loss"] < 20 and each["tokens"] for each in results), out


def test_the_finetuning_tutorial_reports_the_test_score_of_the_best_learning_rate_on_dev(run):
    table = run(*BLOCKS["tutorial_finetuning"])["table"]
    assert [cell.state for cell in table.cells] == ["done"] * 6
    best = max([1e-4, 3e-4], key=lambda lr: sum(table.values(lr, "spearman").values()))
    scores, latex = list(table.values(best, "test_spearman").values()), Path("stsb.tex").read_text()
    assert len(set(scores)) == 3 and f"spearman: {best}." in latex
    assert re.search(rf"& {np.mean(scores):.3f} \S+ {np.std(scores, ddof=1):.3f} \\\\", latex), latex


@pytest.mark.slow
def test_the_ablation_tutorial_compares_two_models_that_differ_only_in_the_block(run, monkeypatch, capsys):
    monkeypatch.setattr(gb, "preset", functools.partial(gb.preset, layers=1, width=16, context=16))
    found = run(*BLOCKS["tutorial_ablation"])
    table, printed = found["table"], capsys.readouterr().out
    assert [cell.state for cell in table.cells] == ["done"] * 6
    assert re.search(r"'baseline': (\d+), 'parallel': \1}", printed)
    gaps = [table.values("parallel", "loss")[seed] - table.values("baseline", "loss")[seed] for seed in range(3)]
    assert all(gaps) and len(set(gaps)) == 3 and f"{np.mean(gaps):+.4f} (95% interval" in printed
    assert all("baseline" in Path(f"parallel.{ending}").read_text() for ending in ("tex", "html"))


@pytest.mark.parametrize("name", ["api.md", "tutorial_finetuning.ipynb"])
def test_generated_files_are_up_to_date(name):
    expected = runpy.run_path(str(ROOT / "docs/generate.py"))["GENERATED"][name]()
    assert (ROOT / "docs" / name).read_text().splitlines() == expected.splitlines(), "Run `python docs/generate.py`."


def check_result(command, flags, inputs, found):
    """What the command reports is what Python gives, or what it has left on the disk."""
    model = gb.load(flags["--model"]) if "--model" in flags else None
    if command in ("pretrain", "finetune"):
        assert 0 < found["loss"] == tiny.losses(Path(flags["--out"]))[-1] < 20
        assert (gb.load(flags["--out"]).task is None) == (command == "pretrain")
    elif command == "evaluate":
        assert found["count"] in (8, 32) and all(map(math.isfinite, found["metrics"].values()))
    elif command == "export":
        tiny.assert_trees_equal(gb.load(flags["--out"]).params["backbone"], model.params["backbone"])
    elif command == "embed":
        vectors = np.load(flags["--out"]) if "--out" in flags else found["vectors"][0]
        assert np.shape(vectors) == (8 if "--out" in flags else 3, model.config.width) and np.ptp(vectors) > 0
    else:
        expected = {
            "predict": lambda: found["predictions"] == model.predict(inputs[-1:]),
            "generate": lambda: found["texts"] == model.generate(inputs[-1:], temperature=0),
            "fill-mask": lambda: found["predictions"] == model.fill_mask(inputs[-1:]),
            "score": lambda: found["scores"] == model.score(inputs[-2:], flags["--context"]),
            "inspect": lambda: len(found["rows"]) == 32 and all(row["chosen"] for row in found["rows"]),
            "report": lambda: all(name in Path(found["out"]).read_text() for name in ("masking", "other")),
            "plan": lambda: found["fits"] and found["estimated"] and found["parameters"] == 1_557_611_200,
        }
        assert expected[command]()


@pytest.mark.parametrize("page", COMMANDS)
def test_commands(page, corpus, capsys):
    for line in COMMANDS[page]:
        words = shlex.split(line, comments=True)
        for earlier in re.findall(r"(?<!--out )runs/\w+", line):  # a run that another page makes
            if not Path(earlier).exists():
                gb.pretrain(tiny.settings("bert", corpus, earlier, arch=tiny.arch("bert", context=128)))
        main([*words, "--json", *["--steps", "4" if "--branch-from" in words else "2"] * (words[0] == "pretrain")])
        check_result(words[0], dict(itertools.pairwise(words)), words, json.loads(capsys.readouterr().out))


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                page.name,
                anchor,
            )


def test_the_reference_has_every_public_name_and_command():
    named = set(re.findall(r"`(?:gb\.)?([\w-]+)", PAGES["reference"]))
    assert {*gb.__all__, *gb.nn.__all__, *gb.prompting.__all__, *_COMMANDS} <= named


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md") if page.stem != "api") < 30_000


def test_the_citation_has_the_version():
    assert f"\nversion: {gb.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_the_results_page_shows_the_committed_figures():
    parts = re.split(r"\]\(\.\./(experiments/[\w/]+\.md)\)", PAGES["results"])[1:]
    assert {ROOT / name for name in parts[::2]} == set(ROOT.glob("experiments/**/*.md"))
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        committed = (ROOT / name).read_text()
        assert re.search(r"commit \w+\.\nProcessor: |The commit and the processor were not recorded", committed), name
        assert not [figure for figure in re.findall(r"[\d.]+ ± [\d.]*\d", text) if figure not in committed], name
        signed = r"([+-]\d\.\d+)"
        intervals = np.array(re.findall(rf"{signed} \(95% interval {signed} to {signed}", committed), float)
        for shown in re.findall(rf"{signed} \({signed} to {signed}\)", text):
            assert abs(intervals - np.array(shown, float)).max(axis=1).min() < 0.00051, (name, shown)
