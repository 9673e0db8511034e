"""BERT (Devlin et al. 2019), Tables 2 and 3: SQuAD 1.1 and 2.0.

    python experiments/bert_squad.py smoke|small|paper|released

After bert_pretrain.py. smoke: seconds. small: two cores, about 10 minutes. paper: a v5e-8, about an hour.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

RECIPE = {"optimizer": "bert-adam", "lr": 5e-5, "warmup": 0.1, "weight_decay": 0.01, "seq_len": 384}
RECIPES = {"SQuAD 1.1": RECIPE | {"epochs": 3, "batch_size": 32}, "SQuAD 2.0": RECIPE | {"epochs": 2, "batch_size": 48}}
PAPER = published(["SQuAD 1.1 exact_match", "SQuAD 1.1 f1"], {"BERT-base": [80.8, 88.5]}) | published(
    [f"SQuAD {version} {metric}" for version in ("1.1", "2.0") for metric in ("exact_match", "f1")],
    {"BERT-large": [84.1, 90.9, 78.7, 81.9]},
)


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> gb.Result:
        return gb.finetune(
            labelled.settings(scale, task, RECIPES[task], model=model or pretrained(scale).model, **cell)
        )

    tasks = labelled.checked(scale, scale.tasks(RECIPES))
    table = scale.sweep("bert_squad", trial, **scale.models("google-bert/bert-base-uncased"), task=tasks)
    table = table.show("exact_match", "f1", across="task", title="BERT, Tables 2 and 3").beside(PAPER)
    small = " XQuAD's English part stands in for 1.1's dev set, and half of 2.0's dev set is divided by article."
    return table.noting(
        "The no-answer threshold is 0; the paper tunes it on dev. Never answering scores about 0.5.",
        labelled.differences(scale) + scale.pick("", small, ""),
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision")
