"""GPT-1 (Radford et al. 2018), Figure 2, left: accuracy against the number of layers transferred.

    python experiments/gpt1_layers.py smoke|small|paper|released

After gpt1_pretrain.py. smoke: seconds. small: two cores, about 12 minutes. paper: a v5e-8, about a day.
"""

from typing import Any

import gpt1_tasks
import labelled
from scales import Scale, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 512, "optimizer": "adamw", "lr": 6.25e-5, "weight_decay": 0.01}
RECIPE |= {"schedule": "gpt1", "warmup": 0.002}  # each task adds half of the language model's loss


def experiment(scale: Scale) -> gb.Table:
    def trial(task: str, layers: int, model: str | None = None, **cell: Any) -> dict[str, float]:
        cell |= {"model": gpt1_tasks.start(scale, model), "transfer_layers": layers}
        return gpt1_tasks.scores(labelled.settings(scale, task, RECIPE, **cell), task)

    tasks = scale.tasks(scale.pick(["SST-2"], ["SST-2", "WNUT-17"], ["MNLI", "RACE"]), labelled.GLUE)
    grid: dict[str, Any] = scale.models(gpt1_tasks.RELEASED) | {"task": labelled.checked(scale, tasks)}
    table = scale.sweep("gpt1_layers", trial, **grid, layers=scale.pick([0, 1], [0, 1, 2], range(0, 13, 2)))
    return table.show(across="task", title="GPT-1, Figure 2: layers transferred").noting(
        "0 is the embeddings alone. The paper gives no figures: each layer helps, up to 9% on MNLI.",
        labelled.differences(scale, entities=True)
        + scale.pick("", " SST-2 and WNUT-17 (entity F1) stand in for MNLI and RACE.", ""),
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision", plot=True)
