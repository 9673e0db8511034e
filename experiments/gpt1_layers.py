"""GPT-1 (Radford et al. 2018), Figure 2, left: accuracy against the number of layers transferred.

    python experiments/gpt1_layers.py paper|released

paper: a v5e-8, about a day by estimate, after gpt1_pretrain.py.
"""

from typing import Any

import labelled
from command import Arguments, tabulate
from gpt1_tasks import RELEASED, scores, start

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 512, "optimizer": "adamw", "lr": 6.25e-5, "weight_decay": 0.01}
RECIPE |= {"schedule": "gpt1", "warmup": 0.002}  # each task adds half of the language model's loss


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, layers: int, model: str | None = None, **cell: Any) -> dict[str, float]:
        cell |= {"model": start(arguments, model), "transfer_layers": layers}
        return scores(labelled.finetune(arguments, task, **RECIPE, **cell), task)

    labelled.require(arguments, arguments.tasks)
    table = arguments.sweep("gpt1_layers", trial, **arguments.models, task=arguments.tasks, layers=range(0, 13, 2))
    return table.show(across="task", title="GPT-1, Figure 2: layers transferred").noting(
        "0 is the embeddings alone. The paper gives no figures: each layer helps, up to 9% on MNLI.",
        "Our scores are on dev sets, unless the column says test.",
    )


if __name__ == "__main__":
    tabulate(experiment, ["MNLI", "RACE"], labelled.GLUE, released=RELEASED, plot=True)
