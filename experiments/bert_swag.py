"""BERT (Devlin et al. 2019), Table 4: SWAG.

    python experiments/bert_swag.py paper|released

paper: a v5e-8, under an hour by estimate, after bert_pretrain.py.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from command import Arguments, published, tabulate

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 16, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
PAPER = published(["SWAG"], {"BERT-base": [81.6], "BERT-large": [86.6]})


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> gb.Result:
        return labelled.finetune(arguments, task, model=model or pretrained(arguments).model, **RECIPE, **cell)

    labelled.require(arguments, arguments.tasks)
    table = arguments.sweep("bert_swag", trial, **arguments.models, task=arguments.tasks)
    return table.show(across="task", title="BERT, Table 4").beside(PAPER).noting("Accuracy on dev.")


if __name__ == "__main__":
    tabulate(experiment, ["SWAG"], ["PIQA"], released=["google-bert/bert-base-uncased"])
