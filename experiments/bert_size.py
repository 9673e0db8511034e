"""BERT (Devlin et al. 2019), Table 6: model size.

    python experiments/bert_size.py smoke|small|paper

smoke: seconds. small: two cores, about 30 minutes. paper: a v5e-8, about four days with its six pretraining runs.
"""

import math
from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

TASKS = ["MNLI", "MRPC", "SST-2"]
PAPER = {  # layers/width/heads: masked-LM perplexity, then the tasks
    "3/768/12": [5.84, 77.9, 79.8, 88.4],
    "6/768/3": [5.24, 80.6, 82.2, 90.7],
    "6/768/12": [4.68, 81.9, 84.8, 91.3],
    "12/768/12": [3.99, 84.4, 86.7, 92.9],
    "12/1024/16": [3.54, 85.7, 86.9, 93.3],
    "24/1024/16": [3.23, 86.6, 87.8, 93.7],
}


def experiment(scale: Scale) -> gb.Table:
    def trial(size: str, task: str, **cell: Any) -> dict[str, float]:
        arch: dict[str, Any] = dict(zip(("layers", "width", "heads"), map(int, size.split("/")), strict=True))
        usual = size == scale.pick("1/16/2", "2/128/4", "12/768/12")
        base = pretrained(scale) if usual else pretrained(scale, f"bert-{size.replace('/', '-')}", arch)
        if task == "perplexity":
            return {"score": math.exp(base.metrics["token_loss"])}
        return labelled.score(scale, task, "accuracy", model=base.model, **cell)

    sizes = scale.pick(["1/16/2", "1/8/2"], ["1/128/4", "2/128/1", "2/128/4", "4/128/4"], list(PAPER))
    table = scale.sweep("bert_size", trial, size=sizes, task=["perplexity", *scale.pick([], TASKS[1:], TASKS)])
    scores = published(TASKS, {size: row[1:] for size, row in PAPER.items()})
    paper = {
        name: {"perplexity": row[0], **own} for (name, own), row in zip(scores.items(), PAPER.values(), strict=True)
    }
    notes = "Layers/width/heads; accuracy. A row has one pretraining run, so its held-out perplexity has no spread."
    return table.show(across="task", title="BERT, Table 6").beside(paper).noting(notes, labelled.differences(scale))


if __name__ == "__main__":
    tabulate(experiment)
