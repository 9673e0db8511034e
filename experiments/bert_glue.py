"""BERT (Devlin et al. 2019), Table 1: GLUE, with the learning rate chosen on each dev set.

    python experiments/bert_glue.py smoke|small|paper

After bert_pretrain.py. smoke: seconds. small: two cores, about 10 minutes. paper: a v5e-8, some hours.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

TASKS = ["MNLI", "QQP", "QNLI", "SST-2", "CoLA", "STS-B", "MRPC", "RTE"]
PAPER = {
    "BERT-base": [84.6, 71.2, 90.5, 93.5, 52.1, 85.8, 88.9, 66.4],
    "BERT-large": [86.7, 72.1, 92.7, 94.9, 60.5, 86.5, 89.3, 70.1],
}


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, **cell: Any) -> dict[str, float]:
        return labelled.score(scale, task, model=pretrained(scale).model, **cell)

    rates = scale.pick([5e-4, 2e-4], [1e-3, 3e-4], [5e-5, 4e-5, 3e-5, 2e-5])
    table = scale.sweep("bert_glue", trial, task=scale.pick(["SST-2"], TASKS[3:], TASKS), lr=rates)
    table = table.best("lr", on="max:score").show(across="task", title="BERT, Table 1").beside(published(TASKS, PAPER))
    metrics = (
        "CoLA: Matthews; MRPC, QQP: F1; STS-B: Spearman; otherwise accuracy. The published scores are on test sets."
    )
    return table.noting(metrics, labelled.differences(scale))


if __name__ == "__main__":
    tabulate(experiment)
