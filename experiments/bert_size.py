"""BERT (Devlin et al. 2019), Table 6: model size.

    python experiments/bert_size.py paper|released

paper: a v5e-8, about four days by estimate, with its six pretraining runs.
released: the paper's smaller models were not released, so Turc et al.'s stand in, and there is no perplexity.
"""

import math
from typing import Any

import labelled
from bert_pretrain import pretrained
from command import Arguments, published, tabulate

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
RELEASED = [
    "google/bert_uncased_L-4_H-256_A-4",
    "google/bert_uncased_L-8_H-512_A-8",
    "google-bert/bert-base-uncased",
    "google-bert/bert-large-uncased",
]
TASKS = ["MNLI", "MRPC", "SST-2"]
PAPER = {  # layers/width/heads: masked-LM perplexity, then the tasks
    "3/768/12": [5.84, 77.9, 79.8, 88.4],
    "6/768/3": [5.24, 80.6, 82.2, 90.7],
    "6/768/12": [4.68, 81.9, 84.8, 91.3],
    "12/768/12": [3.99, 84.4, 86.7, 92.9],
    "12/1024/16": [3.54, 85.7, 86.9, 93.3],
    "24/1024/16": [3.23, 86.6, 87.8, 93.7],
}


def experiment(arguments: Arguments) -> gb.Table:
    def tuned(task: str, **cell: Any) -> dict[str, float]:
        return labelled.scores(labelled.finetune(arguments, task, **RECIPE, **cell), task, "accuracy")

    def trial(size: str, task: str, **cell: Any) -> dict[str, float]:
        layers, width, heads = map(int, size.split("/"))
        arch = gb.preset("bert-base", layers=layers, width=width, heads=heads)
        base = pretrained(arguments, "bert" if size == "12/768/12" else f"bert-{layers}-{width}-{heads}", arch=arch)
        if task == "perplexity":
            return {"dev": math.exp(base.metrics["token_loss"])}
        return tuned(task, model=base.model, **cell)

    labelled.require(arguments, arguments.tasks)
    if arguments.models:
        table = arguments.sweep("bert_size", tuned, **arguments.models, task=arguments.tasks)
    else:
        table = arguments.sweep("bert_size", trial, size=list(PAPER), task=["perplexity", *arguments.tasks])
    scores = published(TASKS, {size: row[1:] for size, row in PAPER.items()})
    paper = {
        name: {"perplexity": row[0], **own} for (name, own), row in zip(scores.items(), PAPER.values(), strict=True)
    }
    return labelled.beside(table.show(across="task", title="BERT, Table 6"), "dev", paper).noting(
        "Layers/width/heads; accuracy. A row has one pretraining run, so its held-out perplexity has no spread."
    )


if __name__ == "__main__":
    tabulate(experiment, TASKS, released=RELEASED)
