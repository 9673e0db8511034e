"""GPT-1 (Radford et al. 2018), Tables 2 to 4: inference, question answering, similarity and classification.

    python experiments/gpt1_tasks.py paper|released
    python experiments/gpt1_tasks.py released --tasks STS-B --seeds 1

paper: a v5e-8, some hours after gpt1_pretrain.py.
"""

from collections.abc import Collection
from typing import Any

import gpt1_pretrain
import labelled
from command import Arguments, published, tabulate

import gptbert as gb

RELEASED = ["openai-community/openai-gpt"]
RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 512, "optimizer": "adamw", "lr": 6.25e-5, "weight_decay": 0.01}
RECIPE |= {"schedule": "gpt1", "warmup": 0.002}  # each task adds half of the language model's loss

TASKS = ["MNLI", "SciTail", "QNLI", "RTE", "Story Cloze", "RACE", "CoLA", "SST-2", "MRPC", "STS-B", "QQP"]
PAPER = {"GPT-1": [82.1, 88.3, 88.1, 56.0, 86.5, 59.0, 45.4, 91.3, 82.3, 82.0, 70.3, 81.4]}


def start(arguments: Arguments, released: str | None) -> gb.Model:
    return gb.load(released) if released else gb.pretrain(gpt1_pretrain.recipe(arguments)).model


def scores(result: gb.Result, task: str) -> dict[str, float]:
    return labelled.scores(result, task, "pearson" if task == "STS-B" else None)


def notes(tasks: Collection[str]) -> list[str]:
    return [
        "CoLA: Matthews; MRPC, QQP: F1; STS-B: Pearson; otherwise accuracy.",
        "The paper's QNLI is version 1, and today's is version 2." * ("QNLI" in tasks),
        "QQP's F1 is about 0.16 higher on dev than on test." * ("QQP" in tasks),
    ]


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> dict[str, float]:
        return scores(labelled.finetune(arguments, task, model=start(arguments, model), **RECIPE, **cell), task)

    labelled.require(arguments, arguments.tasks)
    table = arguments.sweep("gpt1_tasks", trial, **arguments.models, task=arguments.tasks)
    table = table.show(across="task", title="GPT-1, Tables 2 to 4")
    table = labelled.beside(table, "test", published([*TASKS, "MNLI-mm"], PAPER))
    return table.noting(*notes(arguments.tasks), "Story Cloze has only a test score. No SNLI.")


if __name__ == "__main__":
    tabulate(experiment, TASKS, released=RELEASED)
