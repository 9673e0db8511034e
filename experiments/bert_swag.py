"""BERT (Devlin et al. 2019), Table 4: SWAG.

    python experiments/bert_swag.py smoke|small|paper|released

After bert_pretrain.py. smoke: seconds. small: two cores, about 2 minutes. paper: a v5e-8, under an hour.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 16, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> gb.Result:
        return gb.finetune(labelled.settings(scale, task, RECIPE, model=model or pretrained(scale).model, **cell))

    tasks = labelled.checked(scale, scale.tasks([scale.pick("PIQA", "PIQA", "SWAG")], ["PIQA"]))
    table = scale.sweep("bert_swag", trial, **scale.models("google-bert/bert-base-uncased"), task=tasks)
    table = table.show(across="task", title="BERT, Table 4")
    small = " PIQA, where chance is 0.5, stands in for SWAG."
    paper = published(["SWAG"], {"BERT-base": [81.6], "BERT-large": [86.6]})
    return table.beside(paper).noting("Accuracy.", labelled.differences(scale) + scale.pick("", small, ""))


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision")
