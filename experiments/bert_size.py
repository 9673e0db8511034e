"""BERT (Devlin et al. 2019), Table 6: model size.

    python experiments/bert_size.py smoke|small|paper|released

smoke: seconds. small: the protocol of laptop.py. paper: a v5e-8, about four days with its six pretraining runs.
released: the paper's smaller models were not released, so Turc et al.'s stand in, and there is no perplexity.
"""

import math
from typing import Any

import labelled
import laptop
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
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


def on_a_laptop(scale: Scale) -> gb.Table:
    arms = {
        "1/64/2": laptop.Arm(
            laptop.Run("bert-1-64", "bert", {"layers": 1, "width": 64, "heads": 2, "init_std": 0.112})
        ),
        "2/128/4": laptop.Arm(laptop.BERT),
        "4/128/4": laptop.Arm(laptop.Run("bert-4-128", "bert", {"layers": 4})),
    }
    contrasts = [("2/128/4", "1/64/2"), ("4/128/4", "2/128/4")]
    table = laptop.compare(scale, "size", arms, contrasts, ["tagging", "probe", "loss"])
    return table.show(title="BERT, Table 6").noting("A size is layers/hidden size/heads.")


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)

    def tuned(task: str, **cell: Any) -> dict[str, float]:
        return labelled.scores(gb.finetune(labelled.settings(scale, task, RECIPE, **cell)), task, "accuracy")

    def trial(size: str, task: str, **cell: Any) -> dict[str, float]:
        arch: dict[str, Any] = dict(zip(("layers", "width", "heads"), map(int, size.split("/")), strict=True))
        usual = size == ("12/768/12" if scale.is_full else "1/16/2")
        base = pretrained(scale) if usual else pretrained(scale, f"bert-{size.replace('/', '-')}", arch)
        if task == "perplexity":
            return {"dev": math.exp(base.metrics["token_loss"])}
        return tuned(task, model=base.model, **cell)

    tasks = labelled.checked(scale, scale.tasks(TASKS if scale.is_full else [], TASKS))
    if models := scale.models(*RELEASED):
        table = scale.sweep("bert_size", tuned, **models, task=tasks)
    else:
        sizes = list(PAPER) if scale.is_full else ["1/16/2", "1/8/2"]
        table = scale.sweep("bert_size", trial, size=sizes, task=["perplexity", *tasks])
    scores = published(TASKS, {size: row[1:] for size, row in PAPER.items()})
    paper = {
        name: {"perplexity": row[0], **own} for (name, own), row in zip(scores.items(), PAPER.values(), strict=True)
    }
    notes = "Layers/width/heads; accuracy. A row has one pretraining run, so its held-out perplexity has no spread."
    return labelled.beside(table.show(across="task", title="BERT, Table 6"), "dev", paper).noting(
        notes, labelled.differences(scale)
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision")
