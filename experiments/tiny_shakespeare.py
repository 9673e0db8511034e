"""nanoGPT's CPU recipe for Tiny Shakespeare by characters, where it reaches a held-out loss of 1.92.

    GPTBERT_DATA=... python experiments/tiny_shakespeare.py runs/shakespeare

About 3 minutes for each of three seeds on two CPU cores. The results are in docs/results.md.
"""

import os
import statistics
import sys
from pathlib import Path

import gptbert as gb


def held_out_loss(text: Path, seed: int, out: Path) -> float:
    settings = gb.Pretrain(
        arch=gb.preset(
            "gpt2-small",
            layers=4,
            heads=4,
            width=128,
            context=64,
            bias=False,
            activation="gelu",
            init_positions="normal",
        ),
        tokenizer="bytes",  # the text is ASCII, so bytes are characters
        data=text,
        holdout=0.1,
        steps=2000,
        batch_size=12,
        dropout=0,
        lr=1e-3,
        betas=(0.9, 0.99),
        weight_decay=0.1,
        schedule="cosine",
        warmup=100,
        final_lr_ratio=0.1,
        validate_every=0,
        seed=seed,
        out=out,
    )
    return gb.pretrain(settings).metrics["loss"]


if __name__ == "__main__":
    source = Path(os.environ["GPTBERT_DATA"]) / "tinyshakespeare/input.txt"
    losses = [held_out_loss(source, seed, Path(sys.argv[1]) / f"seed-{seed}") for seed in range(3)]
    print(f"Held-out loss {statistics.mean(losses):.3f}; by seed", *(f"{loss:.3f}" for loss in losses))
