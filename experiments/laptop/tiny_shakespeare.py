"""nanoGPT's CPU recipe for Tiny Shakespeare by characters.

    python experiments/laptop/tiny_shakespeare.py

About 3 minutes for each of three seeds on two CPU cores.
"""

import functools
from typing import Any

from papers import Arguments, tabulate

import gptbert as gb


def held_out_loss(text: str, seed: int, out: Any) -> float:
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


def experiment(arguments: Arguments) -> gb.Table:
    arguments.require(text := "tinyshakespeare/input.txt")
    table = arguments.sweep("tiny_shakespeare", functools.partial(held_out_loss, f"{arguments.data}/{text}"))
    return table.show(title="Tiny Shakespeare: loss on the whole last tenth").noting(
        "nanoGPT publishes 1.88, which it estimates from a few random batches."
    )


if __name__ == "__main__":
    tabulate(experiment)
