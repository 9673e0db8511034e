"""BERT (Devlin et al. 2019), Table 5: without next-sentence prediction, and left to right.

    python experiments/bert_objectives.py paper

A v5e-8, about two days by estimate, with its three pretraining runs.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from command import Arguments, published, tabulate

import gptbert as gb

RECIPE: Any = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
SQUAD_RECIPE = RECIPE | {"seq_len": 384, "lr": 5e-5}
TASKS = ["MNLI", "QNLI", "MRPC", "SST-2", "SQuAD 1.1"]
PAPER = {
    "BERT": [84.4, 88.4, 86.7, 92.7, 88.5],
    "no NSP": [83.9, 84.9, 86.5, 92.6, 87.9],
    "left to right": [82.1, 84.3, 77.5, 92.1, 77.8],
    "left to right + BiLSTM": [82.1, 84.1, 75.7, 91.6, 84.9],
}
RUNS: dict[str, dict[str, Any]] = {
    "BERT": {},
    "no NSP": {"name": "bert-no-nsp", "objective": gb.Masked(sentence_task="none")},
    "left to right": {"name": "bert-left-to-right", "arch": gb.preset("bert-base", attention="causal")},
}


def experiment(arguments: Arguments) -> gb.Table:
    def trial(method: str, task: str, **cell: Any) -> dict[str, float]:
        run, lstm, _ = method.partition(" + BiLSTM")
        # The paper fine-tunes every row in BERT's input format.
        model = pretrained(arguments, **RUNS[run]).model.with_config(family="bert")
        head, recipe = {"head_kind": "bilstm" if lstm else "linear"}, SQUAD_RECIPE if "SQuAD" in task else RECIPE
        result = labelled.finetune(arguments, task, head, model=model, **recipe, **cell)
        return labelled.scores(result, task, "accuracy" if task == "MRPC" else None)

    labelled.require(arguments, arguments.tasks)
    table = arguments.sweep("bert_objectives", trial, method=list(PAPER), task=arguments.tasks)
    table = labelled.beside(table.show(across="task", title="BERT, Table 5"), "dev", published(TASKS, PAPER))
    return table.noting("SQuAD: F1; otherwise accuracy. One pretraining run for each row.")


if __name__ == "__main__":
    tabulate(experiment, TASKS)
