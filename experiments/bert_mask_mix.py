"""BERT (Devlin et al. 2019), Table 8: how often a chosen token is masked, kept or replaced.

    python experiments/bert_mask_mix.py smoke|small|paper

smoke: seconds. small: the protocol of laptop.py.
paper: a v5e-8, about three days with its six pretraining runs.
"""

from typing import Any

import labelled
import laptop
from bert_features import entity_f1
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
COLUMNS = ["MNLI", "NER, fine-tuned", "NER, features"]
PAPER = {  # masked/kept/random
    "80/10/10": [84.2, 95.4, 94.9],
    "100/0/0": [84.3, 94.9, 94.0],
    "80/0/20": [84.1, 95.2, 94.6],
    "80/20/0": [84.4, 95.2, 94.7],
    "0/20/80": [83.7, 94.8, 94.6],
    "0/0/100": [83.6, 94.9, 94.6],
}


def on_a_laptop(scale: Scale) -> gb.Table:
    arms = {  # gb.Masked's mix is masked, random, kept
        "80/10/10": laptop.Arm(laptop.BERT),
        "100/0/0": laptop.Arm(laptop.Run("bert-100-0-0", "bert", masking={"mix": (1, 0, 0)})),
        "0/0/100": laptop.Arm(laptop.Run("bert-0-0-100", "bert", masking={"mix": (0, 1, 0)})),
    }
    contrasts = [("80/10/10", "100/0/0"), ("80/10/10", "0/0/100")]
    table = laptop.compare(scale, "mix", arms, contrasts, ["tagging", "probe"])
    return table.show(title="BERT, Table 8").noting("A mix is masked/kept/random, in percent.")


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)

    def trial(mix: str, task: str, **cell: Any) -> dict[str, float]:
        masked, kept, random = (int(share) / 100 for share in mix.split("/"))
        name = "bert" if mix == "80/10/10" else f"bert-{mix.replace('/', '-')}"
        model = pretrained(scale, name, objective=gb.Masked(mix=(masked, random, kept))).model
        if task.startswith("NER"):
            features = "fine-tuned" if "tuned" in task else "the last four side by side"
            return entity_f1(scale, entities, model, features, **cell)
        return labelled.scores(gb.finetune(labelled.settings(scale, task, RECIPE, model=model, **cell)), task)

    entities = "CoNLL-2003" if scale.is_full else "WNUT-17"
    tasks = scale.tasks(COLUMNS if scale.is_full else ["SST-2", COLUMNS[1]])
    labelled.checked(scale, [entities if task.startswith("NER") else task for task in tasks])
    table = scale.sweep("bert_mask_mix", trial, mix=list(PAPER)[: scale.pick(2, 6, 6)], task=tasks)
    table = labelled.beside(table.show(across="task", title="BERT, Table 8"), "dev", published(COLUMNS, PAPER))
    return table.noting(
        "Masked/kept/random; accuracy and entity F1. One pretraining run for each row.",
        labelled.differences(scale),
    )


if __name__ == "__main__":
    tabulate(experiment, "tasks", "precision")
