"""ModernBERT (Warner et al. 2024), Tables 5 and 6: the base model on CoLA.

    python experiments/modernbert_cola.py released --seeds 1

The learning rate, the epochs, the batch size and the choice of the best epoch are the paper's. The rest is our choice.
Its RTE, MRPC and STS-B start from a model that was fine-tuned on MNLI, so they are left out.
"""

from typing import Any

import labelled
from command import Arguments, published, tabulate

import gptbert as gb

RECIPE: Any = {"lr": 8e-5, "epochs": 5, "batch_size": 64, "keep": "best", "keep_best": "max:validation_matthews"}
RECIPE["validate_every"] = None  # after each epoch
RECIPE |= {"optimizer": "adamw", "betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.01, "warmup": 0.06}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, **cell: Any) -> gb.Result:
        return labelled.finetune(arguments, task, **RECIPE, **cell)

    labelled.require(arguments, ["CoLA"])
    table = arguments.sweep("modernbert_cola", trial, **arguments.models, task=["CoLA"])
    table = table.show("matthews", across="task", title="ModernBERT on CoLA")
    return table.beside(published(["CoLA"], {"ModernBERT-base": [65.1]})).noting(
        "Matthews correlation on dev. That set also chose the epoch, as in the paper, so the scores are optimistic."
    )


if __name__ == "__main__":
    tabulate(experiment, released=["answerdotai/ModernBERT-base"], pretrains=False)
