"""BERT (Devlin et al. 2019), Table 7: frozen features under a BiLSTM against fine-tuning, for named entities.

    python experiments/bert_features.py smoke|small|paper

After bert_pretrain.py. smoke: seconds. small: two cores, about 15 minutes. paper: a v5e-8, some hours,
and 80 GB of disk for the features of all twelve layers.
"""

from typing import Any

import labelled
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

PAPER = {
    "fine-tuned": [96.4],
    "embeddings": [91.0],
    "second-to-last": [95.6],
    "last": [94.9],
    "mix of the last four": [95.9],
    "the last four side by side": [96.1],
    "mix of all": [95.5],
}


def entity_f1(scale: Scale, model: gb.Model, features: str, **cell: Any) -> dict[str, float]:
    layers = tuple(range(model.config.layers + 1))
    chosen = {"embeddings": (0,), "second-to-last": (-2,), "last": (-1,), "mix of all": layers[1:]}.get(
        features, layers[-4:]
    )
    task: dict[str, Any] = {"document_context": scale.name == "paper"}
    if features != "fine-tuned":
        task |= {"head_kind": "bilstm", "head_layers": chosen, "combine": "mix" if "mix" in features else "concat"}
        cell |= {"freeze_backbone": True, "optimizer": "adamw", "lr": scale.pick(3e-3, 3e-3, 1e-3)}
    return labelled.score(scale, scale.pick("WNUT-17", "WNUT-17", "CoNLL-2003"), model=model, task=task, **cell)


def experiment(scale: Scale) -> gb.Table:
    def trial(**cell: Any) -> dict[str, float]:
        deep = {"name": "bert-4-128-4", "arch": {"layers": 4}}
        return {"entity F1": entity_f1(scale, pretrained(scale, **scale.pick({}, deep, {})).model, **cell)["score"]}

    table = scale.sweep("bert_features", trial, features=scale.pick(["fine-tuned", "last"], list(PAPER), list(PAPER)))
    small = " WNUT-17 stands in for CoNLL-2003, and the model has four layers, so the two mixes are one."
    return (
        table.show(title="BERT, Table 7")
        .beside(published(["entity F1"], PAPER))
        .noting(
            "The paper's model is cased, and this one is not.",
            labelled.differences(scale, entities=True) + scale.pick("", small, ""),
        )
    )


if __name__ == "__main__":
    tabulate(experiment)
