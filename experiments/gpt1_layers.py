"""GPT-1 (Radford et al. 2018), Figure 2, left: accuracy against the number of layers transferred.

    python experiments/gpt1_layers.py smoke|small|paper

After gpt1_pretrain.py. smoke: seconds. small: two cores, about 12 minutes. paper: a v5e-8, about a day.
"""

from typing import Any

import gpt1_pretrain
import gpt1_tasks
import labelled
from scales import Scale, tabulate

import gptbert as gb


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, layers: int, **cell: Any) -> dict[str, float]:
        model = gb.pretrain(gpt1_pretrain.recipe(scale)).model
        return gpt1_tasks.score(scale, task, model=model, transfer_layers=layers, **cell)

    tasks = scale.pick(["SST-2"], ["SST-2", "WNUT-17"], ["MNLI", "RACE"])
    table = scale.sweep("gpt1_layers", trial, task=tasks, layers=scale.pick([0, 1], [0, 1, 2], range(0, 13, 2)))
    return table.show(across="task", title="GPT-1, Figure 2: layers transferred").noting(
        "0 is the embeddings alone. The paper gives no figures: each layer helps, up to 9% on MNLI.",
        labelled.differences(scale, entities=True)
        + scale.pick("", " SST-2 and WNUT-17 (entity F1) stand in for MNLI and RACE.", ""),
    )


if __name__ == "__main__":
    tabulate(experiment, plot=True)
