"""GPT-1 (Radford et al. 2018), Table 5: without pretraining, without the auxiliary LM loss, and as an LSTM.

    python experiments/gpt1_ablations.py paper|released
    python experiments/gpt1_ablations.py released --tasks CoLA --seeds 1

paper: a v5e-8, some hours of fine-tuning, after gpt1_pretrain.py and a second pretraining, of the LSTM.
released: no LSTM, since none was released.
"""

from typing import Any

import gpt1_pretrain
import labelled
from command import Arguments, published, tabulate
from gpt1_tasks import RELEASED, notes, scores, start

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 512, "optimizer": "adamw", "lr": 6.25e-5, "weight_decay": 0.01}
RECIPE |= {"schedule": "gpt1", "warmup": 0.002}  # each task adds half of the language model's loss
LSTM_RECIPE: Any = {"epochs": 3, "batch_size": 32, "lr": 5e-4}  # the paper gives none

TASKS = ["CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI", "QNLI", "RTE"]
PAPER = {
    "full": [45.4, 91.3, 82.3, 82.0, 70.3, 81.8, 88.1, 56.0],
    "no pretraining": [18.9, 84.0, 79.4, 30.9, 65.5, 75.7, 71.2, 53.8],
    "no auxiliary LM": [47.9, 92.0, 84.9, 83.2, 69.8, 81.1, 86.9, 54.4],
    "LSTM": [30.3, 90.5, 83.2, 71.8, 68.1, 73.7, 81.1, 54.6],
}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(method: str, task: str, model: str | None = None, **cell: Any) -> dict[str, float]:
        is_lstm = method == "LSTM"
        base = gb.pretrain(gpt1_pretrain.recipe(arguments, "lstm")).model if is_lstm else start(arguments, model)
        cell |= {"arch": base.config, "tokenizer": base.tokenizer} if method == "no pretraining" else {"model": base}
        loss = {"lm_weight": 0} if method == "no auxiliary LM" else {}
        return scores(labelled.finetune(arguments, task, loss, **LSTM_RECIPE if is_lstm else RECIPE, **cell), task)

    labelled.require(arguments, arguments.tasks)
    methods = [method for method in PAPER if not (arguments.models and method == "LSTM")]
    table = arguments.sweep("gpt1_ablations", trial, **arguments.models, method=methods, task=arguments.tasks)
    table = labelled.beside(table.show(across="task", title="GPT-1, Table 5"), "test", published(TASKS, PAPER))
    averages = f"{labelled.averages(table, 'gpt1')} The paper's, on test: 0.747, 0.599, 0.750 and 0.691."
    return table.noting(*notes(arguments.tasks), averages)


if __name__ == "__main__":
    tabulate(experiment, TASKS, released=RELEASED)
