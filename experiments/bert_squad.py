"""BERT (Devlin et al. 2019), Tables 2 and 3: SQuAD 1.1 and 2.0.

    python experiments/bert_squad.py smoke|small|paper

After bert_pretrain.py. smoke: seconds. small: two cores, about 10 minutes. paper: a v5e-8, about an hour.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

PAPER = published(["SQuAD 1.1 exact_match", "SQuAD 1.1 f1"], {"BERT-base": [80.8, 88.5]}) | published(
    [f"SQuAD {version} {metric}" for version in ("1.1", "2.0") for metric in ("exact_match", "f1")],
    {"BERT-large": [84.1, 90.9, 78.7, 81.9]},
)


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, **cell: Any) -> gb.Result:
        recipe: dict[str, Any] = {"epochs": 2, "batch_size": 48} if (scale.name, task) == ("paper", "SQuAD 2.0") else {}
        return labelled.tune(scale, task, model=pretrained(scale).model, **recipe, **cell)

    table = scale.sweep("bert_squad", trial, task=["SQuAD 1.1", "SQuAD 2.0"])
    table = table.show("exact_match", "f1", across="task", title="BERT, Tables 2 and 3").beside(PAPER)
    small = " XQuAD's English part stands in for 1.1's dev set, and half of 2.0's dev set is divided by article."
    return table.noting(
        "The no-answer threshold is tuned on dev, where never answering scores about 0.5.",
        labelled.differences(scale) + scale.pick("", small, ""),
    )


if __name__ == "__main__":
    tabulate(experiment)
