"""BERT (Devlin et al. 2019), Table 8: how often a chosen token is masked, kept or replaced.

    python experiments/bert_mask_mix.py paper

A v5e-8, about three days by estimate, with its six pretraining runs.
"""

from typing import Any

import labelled
from bert_features import entity_f1
from bert_pretrain import pretrained
from command import Arguments, published, tabulate

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
TASKS = ["MNLI", "NER, fine-tuned", "NER, features"]
PAPER = {  # masked/kept/random
    "80/10/10": [84.2, 95.4, 94.9],
    "100/0/0": [84.3, 94.9, 94.0],
    "80/0/20": [84.1, 95.2, 94.6],
    "80/20/0": [84.4, 95.2, 94.7],
    "0/20/80": [83.7, 94.8, 94.6],
    "0/0/100": [83.6, 94.9, 94.6],
}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(mix: str, task: str, **cell: Any) -> dict[str, float]:
        masked, kept, random = (int(share) / 100 for share in mix.split("/"))
        name = "bert" if mix == "80/10/10" else f"bert-{mix.replace('/', '-')}"
        model = pretrained(arguments, name, objective=gb.Masked(mix=(masked, random, kept))).model
        if task == "MNLI":
            return labelled.scores(labelled.finetune(arguments, task, model=model, **RECIPE, **cell), task)
        features = "fine-tuned" if "tuned" in task else "the last four side by side"
        return entity_f1(arguments, "CoNLL-2003", model, features, **cell)

    labelled.require(arguments, [task if task == "MNLI" else "CoNLL-2003" for task in arguments.tasks])
    table = arguments.sweep("bert_mask_mix", trial, mix=list(PAPER), task=arguments.tasks)
    table = labelled.beside(table.show(across="task", title="BERT, Table 8"), "dev", published(TASKS, PAPER))
    return table.noting("Masked/kept/random; accuracy and entity F1. One pretraining run for each row.")


if __name__ == "__main__":
    tabulate(experiment, TASKS)
