"""Draws the ratios of docs/performance.md for the README: python -m benchmarks.plot"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_ROWS = {
    "gpt2": "Pretraining GPT-2",
    "bert": "Pretraining BERT",
    "stsb": "Fine-tuning BERT-Tiny, whole command",
    "stsb-seeds": "The same, a later seed",
    "mrpc": "Fine-tuning MiniLM, whole command",
    "embed": "Embedding with MiniLM",
    "generate-1": "Generating, 1 prompt",
    "generate-16": "Generating, 16 prompts",
    "shakespeare": "Tiny Shakespeare (another recipe)",
    "piqa": "Five-shot PIQA (prompt caching)",
}


def main() -> None:
    ratios = dict(re.findall(r"^\| `(\S+)` .* \*\*([\d.]+)\*\* ", (_DOCS / "performance.md").read_text(), re.MULTILINE))
    axes = (figure := Figure(figsize=(6.8, 3.0), layout="constrained")).subplots()
    axes.bar_label(axes.barh(list(_ROWS.values()), [float(ratios[row]) for row in _ROWS]), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over PyTorch's fastest variant, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(_DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
