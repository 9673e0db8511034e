"""BERT (Devlin et al. 2019), appendix A.2: pretraining BERT-base, nine tenths of the steps on short sequences.

    python experiments/bert_pretrain.py paper [--plan]

A v5e-8, about 11 hours by estimate, on DATA/books and DATA/wikipedia.
The second phase is a branch of the first: it goes on with the same optimiser state and the same schedule.
"""

from typing import Any

from command import Arguments, pretrain_or_plan

import gptbert as gb


def phases(arguments: Arguments, name: str = "bert", **changes: Any) -> list[gb.Pretrain]:
    """An ablation gives its `changes`, and a `name` of its own."""
    out = f"{arguments.out}/pretrained/{name}"
    recipe: dict[str, Any] = {
        "arch": "bert-base",
        "tokenizer": "google-bert/bert-base-uncased",
        "data": [f"{arguments.data}/books", f"{arguments.data}/wikipedia"],
        "holdout": 0.001,
        "optimizer": "bert-adam",
        "lr": 1e-4,
        "warmup": 10_000,
        "decay_steps": 1_000_000,
    }
    short = gb.Pretrain(**recipe | changes, batch_size=256, seq_len=128, steps=900_000, out=f"{out}-short")
    long = gb.Pretrain(
        branch_from=short.out, objective=short.objective, batch_size=256, seq_len=512, steps=1_000_000, out=out
    )
    return [short, long]


def pretrained(arguments: Arguments, name: str = "bert", **changes: Any) -> gb.Result:
    return [gb.pretrain(phase) for phase in phases(arguments, name, **changes)][-1]


if __name__ == "__main__":
    pretrain_or_plan(phases, "v5e-8")
