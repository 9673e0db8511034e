"""BERT (Devlin et al. 2019), Table 7: frozen features under a BiLSTM against fine-tuning, for named entities.

    python experiments/bert_features.py paper|released
    python experiments/bert_features.py released --tasks WNUT-17 --seeds 1

paper: a v5e-8, some hours after bert_pretrain.py, and 80 GB of disk for the features of all twelve layers.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from command import Arguments, published, tabulate

import gptbert as gb

FINE_TUNED = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 5e-5, "warmup": 0.1}
FROZEN = FINE_TUNED | {"freeze_backbone": True, "optimizer": "adamw", "lr": 1e-3}
PAPER = {
    "fine-tuned": [96.4],
    "embeddings": [91.0],
    "second-to-last": [95.6],
    "last": [94.9],
    "mix of the last four": [95.9],
    "the last four side by side": [96.1],
    "mix of all": [95.5],
}


def entity_f1(arguments: Arguments, task: str, model: gb.Model, features: str, **cell: Any) -> dict[str, float]:
    layers = tuple(range(model.config.layers + 1))
    single = {"embeddings": (0,), "second-to-last": (-2,), "last": (-1,), "mix of all": layers[1:]}
    head: dict[str, Any] = {"document_context": task == "CoNLL-2003"}
    if features != "fine-tuned":
        head |= {"head_kind": "bilstm", "head_layers": single.get(features, layers[-4:])}
        head["combine"] = "mix" if "mix" in features else "concat"
    recipe: Any = FINE_TUNED if features == "fine-tuned" else FROZEN
    return labelled.scores(labelled.finetune(arguments, task, head, model=model, **recipe, **cell), task)


def experiment(arguments: Arguments) -> gb.Table:
    def trial(task: str, model: str | None = None, **cell: Any) -> dict[str, float]:
        return entity_f1(arguments, task, gb.load(model) if model else pretrained(arguments).model, **cell)

    labelled.require(arguments, arguments.tasks)
    table = arguments.sweep("bert_features", trial, **arguments.models, features=list(PAPER), task=arguments.tasks)
    table = labelled.beside(table.show(across="task", title="BERT, Table 7"), "dev", published(["CoNLL-2003"], PAPER))
    return table.noting(
        "Entity F1. The paper's model is cased" + ("." if arguments.models else ", and this one is not."),
        "WNUT-17 stands in for CoNLL-2003, and is much harder." * ("WNUT-17" in arguments.tasks),
    )


if __name__ == "__main__":
    tabulate(experiment, ["CoNLL-2003"], ["WNUT-17"], released=["google-bert/bert-base-cased"])
