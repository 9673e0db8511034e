"""The manual's Python examples run as written, but for fewer steps."""

import dataclasses
import re
import runpy
import shutil
from pathlib import Path

import pytest
import texts

import gptbert as gb

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", [n if "README" in n else pytest.param(n, marks=pytest.mark.slow) for n in EXAMPLES])
def test_example(name, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "novels")
    for split in ("train", "dev"):
        texts.write_labelled(tmp_path / f"{split}.tsv", 32)
    pretrain = gb.pretrain
    monkeypatch.setattr(gb, "pretrain", lambda settings: pretrain(dataclasses.replace(settings, steps=2)))
    Path("example.py").write_text(EXAMPLES[name])
    runpy.run_path("example.py")
    assert capsys.readouterr().out or list(tmp_path.glob("runs/*/result.json"))
