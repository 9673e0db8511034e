"""GPT-1 (Radford et al. 2018), Tables 2 to 4: inference, question answering, similarity and classification.

    python experiments/gpt1_tasks.py smoke|small|paper

After gpt1_pretrain.py. smoke: seconds. small: two cores, about 10 minutes. paper: a v5e-8, some hours.
"""

from typing import Any

import gpt1_pretrain
import labelled
from scales import Scale, published, tabulate

import gptbert as gb

TASKS = ["MNLI", "SciTail", "QNLI", "RTE", "Story Cloze", "RACE", "CoLA", "SST-2", "MRPC", "STS-B", "QQP"]
PAPER = published(TASKS, {"GPT-1": [82.1, 88.3, 88.1, 56.0, 86.5, 59.0, 45.4, 91.3, 82.3, 82.0, 70.3]})
METRICS = "CoLA: Matthews; MRPC, QQP: F1; STS-B: Pearson; otherwise accuracy. The published scores are on test sets."


def score(scale: Scale, name: str, **settings: Any) -> dict[str, float]:
    return labelled.score(scale, name, "pearson" if name == "STS-B" else None, **settings)


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, **cell: Any) -> dict[str, float]:
        return score(scale, task, model=gb.pretrain(gpt1_pretrain.recipe(scale)).model, **cell)

    tasks = scale.pick(["SST-2", "STS-B", "PIQA"], ["RTE", "PIQA", "CoLA", "SST-2", "MRPC", "STS-B"], TASKS)
    table = scale.sweep("gpt1_tasks", trial, task=tasks).show(across="task", title="GPT-1, Tables 2 to 4")
    other = scale.pick(
        "", "PIQA stands in for Story Cloze and RACE.", "Story Cloze is scored on its test set. No SNLI."
    )
    return table.beside(PAPER).noting(METRICS, f"{labelled.differences(scale)} {other}")


if __name__ == "__main__":
    tabulate(experiment)
