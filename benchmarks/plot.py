"""Draws the ratios of docs/performance.md for the README: python -m benchmarks.plot"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_ROWS = {
    "gpt2": "Pretraining GPT-2",
    "bert": "Pretraining BERT",
    "modernbert": "Pretraining ModernBERT",
    "stsb": "Fine-tuning BERT-Tiny, whole command",
    "embed-4096": "ModernBERT embeds 4,096 tokens",
    "generate-1": "SmolLM2 generates, 1 prompt",
    "generate-16": "SmolLM2 generates, 16 prompts",
}


def main() -> None:
    ratios = dict(re.findall(r"^\| `(\S+)` .* \*\*([\d.]+)\*\* ", (_DOCS / "performance.md").read_text(), re.MULTILINE))
    axes = (figure := Figure(figsize=(6.8, 3.0), layout="constrained")).subplots()
    bars = axes.barh(list(_ROWS.values()), [float(ratios[row]) for row in _ROWS])
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the faster of eager and compiled PyTorch\n(both in float32, on two Zen 3 cores)")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(_DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
