"""The modern tiny presets after 250 steps against the plain ones after 500: held-out token loss on the novels.

    GPTBERT_DATA=... python experiments/modern_recipe.py runs/modern

About 5 minutes on two CPU cores. The results are in docs/performance.md.
"""

import os
import sys
from pathlib import Path
from typing import Any

from laptop import PRESETS, SHAPES

import gptbert as gb


def trial(family: str, recipe: dict[str, Any], **cell: Any) -> float:
    arch = gb.preset(PRESETS[family], **SHAPES[family]) if "lr" in recipe else f"{family}-tiny"
    task: dict[str, Any] = {"objective": gb.Masked() if family == "bert" else gb.Causal(), "validation_tokens": 2**16}
    novels = Path(os.environ["GPTBERT_DATA"], "english_novels")
    settings = gb.Pretrain(arch=arch, data=novels, validate_every=0, **task, **recipe, **cell)
    return gb.pretrain(settings).metrics["token_loss"]


if __name__ == "__main__":
    recipes = {"plain": {"steps": 500}, **{f"modern at {lr}": {"steps": 250, "lr": lr} for lr in (0.007, 0.014)}}
    table = gb.sweep(trial, {"recipe": recipes, "family": ["gpt", "bert"]}, seeds=1, out=sys.argv[1])
    print(table.show(across="family").markdown())
