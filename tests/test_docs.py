"""The manual's examples run as written, but for fewer steps and with tiny models under the released ones' names."""

import dataclasses
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import texts
import tiny

import gptbert as gb
from gptbert.cli.main import _COMMANDS, main

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{page}-{index}": code
    for page, text in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
COMMANDS = {  # those that need a TPU's compiler or a bucket are left to tests/tpu and test_tpu_setup.py
    page: lines
    for page, text in PAGES.items()
    if (lines := re.findall(r"^gptbert (?!plan |check|saves .*[$])(.*)", text, re.M))
}


@pytest.fixture(scope="module")
def files(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(corpus, folder / "novels")
    for split in ("train", "dev", "other"):
        texts.write_labelled(path := folder / f"{split}.tsv", 32)
        path.write_text(path.read_text().replace("\tdog", "\t0").replace("\tfox", "\t1"))
    (folder / "piqa").mkdir()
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
        "bert": ["google-bert/bert-base-chinese", "sentence-transformers/all-MiniLM-L6-v2"],
    }.items():
        for name in names:
            tiny.random_model(family, context=512, layers=1).save(folder / name)
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch, capsys):
    pretrain = gb.pretrain
    monkeypatch.setattr(gb, "pretrain", lambda settings: pretrain(dataclasses.replace(settings, steps=2)))
    Path("example.py").write_text(EXAMPLES[name])
    runpy.run_path("example.py")
    assert capsys.readouterr().out or list(tmp_path.glob("runs/*/result.json"))


@pytest.mark.parametrize("page", COMMANDS)
def test_commands(page, corpus, capsys):
    for line in COMMANDS[page]:
        words = shlex.split(line, comments=True)
        for earlier in re.findall(r"(?<!--out )runs/\w+", line):  # a run that another page makes
            if not Path(earlier).exists():
                gb.pretrain(tiny.settings("bert", corpus, earlier, arch=tiny.arch("bert", context=128)))
        main(words + ["--steps", "2"] * (words[0] == "pretrain"))
        assert capsys.readouterr().out.strip()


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


def test_the_experiments_page_shows_the_committed_figures():
    parts = re.split(r"\]\(\.\./(experiments/results/\w+\.md)\)", PAGES["experiments"])[1:]
    assert {ROOT / name for name in parts[::2]} == set(ROOT.glob("experiments/results/*.md"))
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        committed = (ROOT / name).read_text()
        assert not [figure for figure in re.findall(r"[\d.]+ ± [\d.]+", text) if figure not in committed], name
