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
    "smollm": "Pretraining SmolLM2",
    "stsb": "Fine-tuning BERT-Tiny, whole command",
    "embed-4096": "ModernBERT embeds 4,096 tokens",
    "embed-8192": "ModernBERT embeds 8,192 tokens",
    "embed": "MiniLM embeds short texts",
    "generate-1": "SmolLM2 generates, 1 prompt",
    "generate-16": "SmolLM2 generates, 16 prompts",
}


def main() -> None:
    ratios = dict(re.findall(r"^\| `(\S+)` .* \*\*([\d.]+)\*\* ", (_DOCS / "performance.md").read_text(), re.MULTILINE))
    axes = (figure := Figure(figsize=(7.2, 3.8), layout="constrained")).subplots()
    values = [float(ratios[row]) for row in _ROWS]
    axes.barh(list(_ROWS.values()), values, color=["tab:blue" if value > 1.1 else "tab:gray" for value in values])
    for place, value in enumerate(values):
        axes.text(0.03, place, f"{value:.2f}", color="white", va="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("gptbert's speed ÷ PyTorch's")
    sides = "gptbert: jax.jit, float32. PyTorch: transformers with SDPA, float32, the faster of eager and compiled."
    figure.supxlabel(f"{sides}\nOne run on two AMD EPYC cores. A ratio within 0.1 of 1 is a tie.", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(_DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
