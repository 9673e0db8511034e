"""The modern tiny presets against the plain ones: held-out loss on the novels after 400 steps, and the time they take.

    GPTBERT_DATA=... python experiments/modern_recipe.py runs/modern

About 6 minutes on two CPU cores, which must be otherwise idle. The results are in docs/performance.md.
"""

import json
import os
import statistics
import sys
from pathlib import Path

import gptbert as gb

STEPS = 400


def trial(family: str, recipe: tuple[str, float | None], seed: int, out: Path) -> dict[str, float]:
    (kind, lr), novels = recipe, Path(os.environ["GPTBERT_DATA"], "english_novels")
    arch = f"{family}-{kind}"
    run = gb.pretrain(
        gb.Pretrain(
            arch=arch, data=novels, steps=STEPS, lr=lr, validate_every=0, validation_tokens=2**16, seed=seed, out=out
        )
    )
    seconds = statistics.median(json.loads(line)["seconds"] for line in (out / "metrics.jsonl").open())
    return {"loss": run.metrics["token_loss"], "seconds": STEPS * seconds}


if __name__ == "__main__":
    recipes = {"plain": ("tiny", None), **{f"modern at {lr}": ("modern-tiny", lr) for lr in (0.007, 0.014)}}
    print(gb.sweep(trial, {"family": ["gpt", "bert"], "recipe": recipes}, seeds=1, out=sys.argv[1]).markdown())
