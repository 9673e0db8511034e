"""BERT (Devlin et al. 2019), Table 1: GLUE, with the learning rate chosen on each dev set.

    python experiments/bert_glue.py paper|released
    python experiments/bert_glue.py released --model google/bert_uncased_L-2_H-128_A-2 --tasks STS-B --seeds 1

paper: a v5e-8, some hours after bert_pretrain.py.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from command import PRECISION, Arguments, published, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 128, "warmup": 0.1, "weight_decay": 0.01, "eps": 1e-6}
LEARNING_RATES = [5e-5, 4e-5, 3e-5, 2e-5]
# Turc et al. 2019, for their small BERTs. They also chose the batch size, from 8 to 128.
MINIATURE_RECIPE = RECIPE | {"epochs": 4}
MINIATURE_LEARNING_RATES = [3e-4, 1e-4, 5e-5, 3e-5]

COLUMNS = ["MNLI", "MNLI-mm", "QQP", "QNLI", "SST-2", "CoLA", "STS-B", "MRPC", "RTE"]
ON_TEST = {
    "BERT-base": [84.6, 83.4, 71.2, 90.5, 93.5, 52.1, 85.8, 88.9, 66.4],
    "BERT-large": [86.7, 85.9, 72.1, 92.7, 94.9, 60.5, 86.5, 89.3, 70.1],
}
ON_DEV = {"transformers' cased BERT-base": [83.91, 84.10, 87.49, 90.66, 92.32, 56.53, 88.48, 88.85, 65.70]}
TINY_ON_TEST = {"BERT-Tiny": [83.2, 0.0, 73.6, 81.1, 57.2]}
FLAGS: dict[str, Any] = PRECISION | {
    "lr": {"nargs": "+", "type": float, "help": "The learning rates to choose among."},
    "optimizer": {"nargs": "+", "choices": ["bert-adam", "adamw"], "help": "A row for each."},
}


def is_miniature(model: str | None) -> bool:
    return "bert_uncased_L-" in (model or "")


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> dict[str, float]:
        recipe: Any = MINIATURE_RECIPE if is_miniature(model) else RECIPE
        start = model or pretrained(arguments).model
        return labelled.scores(labelled.finetune(arguments, task, model=start, **recipe, **cell), task)

    labelled.require(arguments, arguments.tasks)
    miniature = any(map(is_miniature, arguments.models.get("model", ())))
    rates = arguments.flags.get("lr", MINIATURE_LEARNING_RATES if miniature else LEARNING_RATES)
    optimizers = arguments.flags.get("optimizer", ["bert-adam"])
    table = arguments.sweep(
        "bert_glue", trial, **arguments.models, optimizer=optimizers, task=arguments.tasks, lr=rates
    )
    table = (table.best("lr", on="max:dev") if len(rates) > 1 else table).show(across="task", title="BERT, Table 1")
    if miniature:
        table = labelled.beside(table, "test", published(COLUMNS[4:], TINY_ON_TEST))
    else:
        table = labelled.beside(table, "test", published(COLUMNS, ON_TEST))
        table = labelled.beside(table, "dev", published(COLUMNS, ON_DEV))
        table = table.noting(labelled.averages(table, "bert"), "The paper's averages on test: 0.796 and 0.821.")
    return table.noting(
        "CoLA: Matthews; MRPC, QQP: F1; STS-B: Spearman; otherwise accuracy.",
        "QQP's F1 is about 0.16 higher on dev than on test." * ("QQP" in arguments.tasks),
    )


if __name__ == "__main__":
    tabulate(experiment, labelled.GLUE, released=["google-bert/bert-base-uncased"], flags=FLAGS)
