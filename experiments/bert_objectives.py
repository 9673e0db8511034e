"""BERT (Devlin et al. 2019), Table 5: without next-sentence prediction, and left to right.

    python experiments/bert_objectives.py smoke|small|paper

smoke: seconds. small: the protocol of laptop.py.
paper: a v5e-8, about two days with its three pretraining runs.
"""

from typing import Any

import labelled
import laptop
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

RECIPE = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 2e-5, "warmup": 0.1}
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
    "left to right": {"name": "bert-left-to-right", "arch": {"attention": "causal"}},
}


def on_a_laptop(scale: Scale) -> gb.Table:
    arms = {
        "BERT": laptop.Arm(laptop.BERT),
        "no NSP": laptop.Arm(laptop.Run("bert-no-nsp", "bert", masking={"sentence_task": "none"})),
        "left to right": laptop.Arm(laptop.GPT),
        "left to right + BiLSTM": laptop.Arm(laptop.GPT, task={"head_kind": "bilstm"}),
    }
    contrasts = [("BERT", "no NSP"), ("no NSP", "left to right"), ("left to right + BiLSTM", "left to right")]
    table = laptop.compare(scale, "method", arms, contrasts).show(title="BERT, Table 5")
    return table.noting("Left to right is the GPT of the other tables, with its auxiliary LM loss in fine-tuning.")


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)

    def trial(method: str, task: str, **cell: Any) -> dict[str, float]:
        run, lstm, _ = method.partition(" + BiLSTM")
        head, metric = {"head_kind": "bilstm" if lstm else "linear"}, "accuracy" if task == "MRPC" else None
        recipe, model = SQUAD_RECIPE if "SQuAD" in task else RECIPE, pretrained(scale, **RUNS[run]).model
        model = model.with_config(family="bert")  # the paper fine-tunes every row in BERT's input format
        result = gb.finetune(labelled.settings(scale, task, recipe, head, model=model, **cell))
        return labelled.scores(result, task, metric)

    tasks = labelled.checked(scale, scale.tasks(TASKS if scale.is_full else ["SST-2"]))
    table = scale.sweep("bert_objectives", trial, method=list(PAPER), task=tasks)
    table = labelled.beside(table.show(across="task", title="BERT, Table 5"), "dev", published(TASKS, PAPER))
    return table.noting("SQuAD: F1; otherwise accuracy. One pretraining run for each row.", labelled.differences(scale))


if __name__ == "__main__":
    tabulate(experiment, "tasks", "precision")
