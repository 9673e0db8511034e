"""BERT (Devlin et al. 2019), Table 4: SWAG.

    python experiments/bert_swag.py smoke|small|paper

After bert_pretrain.py. smoke: seconds. small: two cores, about 2 minutes. paper: a v5e-8, under an hour.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, **cell: Any) -> gb.Result:
        return labelled.tune(scale, task, model=pretrained(scale).model, **cell)

    table = scale.sweep("bert_swag", trial, task=[scale.pick("PIQA", "PIQA", "SWAG")])
    table = table.show(across="task", title="BERT, Table 4")
    small = " PIQA, where chance is 0.5, stands in for SWAG."
    paper = published(["SWAG"], {"BERT-base": [81.6], "BERT-large": [86.6]})
    return table.beside(paper).noting("Accuracy.", labelled.differences(scale) + scale.pick("", small, ""))


if __name__ == "__main__":
    tabulate(experiment)
