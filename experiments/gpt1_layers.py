"""GPT-1 (Radford et al. 2018), Figure 2, left: accuracy against the number of layers transferred.

    python experiments/gpt1_layers.py smoke|small|paper|released

smoke: seconds. small: the protocol of laptop.py. paper: a v5e-8, about a day, after gpt1_pretrain.py.
"""

from typing import Any

import gpt1_tasks
import labelled
import laptop
from scales import Scale, tabulate

import gptbert as gb

TITLE = "GPT-1, Figure 2: layers transferred"
RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 512, "optimizer": "adamw", "lr": 6.25e-5, "weight_decay": 0.01}
RECIPE |= {"schedule": "gpt1", "warmup": 0.002}  # each task adds half of the language model's loss


def on_a_laptop(scale: Scale) -> gb.Table:
    arms = {str(count): laptop.Arm(laptop.GPT, fine_tuning={"transfer_layers": count}) for count in (0, 1)}
    arms["2"] = laptop.Arm(laptop.GPT)
    table = laptop.compare(scale, "layers", arms, [("1", "0"), ("2", "1"), ("2", "0")], ["tagging"])
    return table.show(title=TITLE).noting("0 is the embeddings alone.")


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)

    def trial(task: str, layers: int, model: str | None = None, **cell: Any) -> dict[str, float]:
        cell |= {"model": gpt1_tasks.start(scale, model), "transfer_layers": layers}
        return gpt1_tasks.scores(labelled.settings(scale, task, RECIPE, **cell), task)

    tasks = scale.tasks(["MNLI", "RACE"] if scale.is_full else ["SST-2"], labelled.GLUE)
    grid: dict[str, Any] = scale.models(gpt1_tasks.RELEASED) | {"task": labelled.checked(scale, tasks)}
    table = scale.sweep("gpt1_layers", trial, **grid, layers=range(0, 13, 2) if scale.is_full else [0, 1])
    return table.show(across="task", title=TITLE).noting(
        "0 is the embeddings alone. The paper gives no figures: each layer helps, up to 9% on MNLI.",
        labelled.differences(scale),
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision", plot=True)
