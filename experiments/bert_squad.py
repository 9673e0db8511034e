"""BERT (Devlin et al. 2019), Tables 2 and 3: SQuAD 1.1 and 2.0.

    python experiments/bert_squad.py paper|released

paper: a v5e-8, about an hour by estimate, after bert_pretrain.py.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from command import Arguments, published, tabulate

import gptbert as gb

RECIPE: Any = {"optimizer": "bert-adam", "lr": 5e-5, "warmup": 0.1, "weight_decay": 0.01, "seq_len": 384}
RECIPES = {"SQuAD 1.1": RECIPE | {"epochs": 3, "batch_size": 32}, "SQuAD 2.0": RECIPE | {"epochs": 2, "batch_size": 48}}
PAPER = published(["SQuAD 1.1 exact_match", "SQuAD 1.1 f1"], {"BERT-base": [80.8, 88.5]}) | published(
    [f"SQuAD {version} {metric}" for version in ("1.1", "2.0") for metric in ("exact_match", "f1")],
    {"BERT-large": [84.1, 90.9, 78.7, 81.9]},
)


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> gb.Result:
        return labelled.finetune(arguments, task, model=model or pretrained(arguments).model, **RECIPES[task], **cell)

    labelled.require(arguments, arguments.tasks)
    table = arguments.sweep("bert_squad", trial, **arguments.models, task=arguments.tasks)
    table = table.show("exact_match", "f1", across="task", title="BERT, Tables 2 and 3").beside(PAPER)
    return table.noting("On dev. The no-answer threshold is 0; the paper tunes it. Never answering scores about 0.5.")


if __name__ == "__main__":
    tabulate(experiment, RECIPES, released=["google-bert/bert-base-uncased"])
