"""GPT-1 (Radford et al. 2018), Table 5: without pretraining, without the auxiliary LM loss, and as an LSTM.

    python experiments/gpt1_ablations.py smoke|small|paper

After gpt1_pretrain.py. smoke: seconds. small: two cores, about 35 minutes. paper: a v5e-8, some hours.
"""

from typing import Any

import gpt1_pretrain
import gpt1_tasks
import labelled
from scales import Scale, published, tabulate

import gptbert as gb

TASKS = ["CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI", "QNLI", "RTE"]
PAPER = {
    "full": [45.4, 91.3, 82.3, 82.0, 70.3, 81.8, 88.1, 56.0],
    "no pretraining": [18.9, 84.0, 79.4, 30.9, 65.5, 75.7, 71.2, 53.8],
    "no auxiliary LM": [47.9, 92.0, 84.9, 83.2, 69.8, 81.1, 86.9, 54.4],
    "LSTM": [30.3, 90.5, 83.2, 71.8, 68.1, 73.7, 81.1, 54.6],
}


def experiment(scale: Scale) -> gb.Table:
    def trial(method: str, task: str, **cell: Any) -> dict[str, float]:
        model = gb.pretrain(gpt1_pretrain.recipe(scale, lstm=method == "LSTM")).model
        arms: dict[str, dict[str, Any]] = {
            "full": {"model": model},
            "no pretraining": {"arch": model.config, "tokenizer": model.tokenizer},
            "no auxiliary LM": {"model": model, "task": {"lm_weight": 0}},
            "LSTM": {"model": model},
        }
        return gpt1_tasks.score(scale, task, **arms[method], **cell)

    tasks = scale.pick(["SST-2"], ["CoLA", "SST-2", "STS-B"], TASKS)
    table = scale.sweep("gpt1_ablations", trial, method=list(PAPER), task=tasks)
    table = table.show(across="task", title="GPT-1, Table 5").beside(published(TASKS, PAPER))
    return table.noting(gpt1_tasks.METRICS, labelled.differences(scale))


if __name__ == "__main__":
    tabulate(experiment)
