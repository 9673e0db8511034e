"""BERT (Devlin et al. 2019), Table 7: frozen features under a BiLSTM against fine-tuning, for named entities.

    python experiments/bert_features.py smoke|small|paper|released
    python experiments/bert_features.py released --tasks WNUT-17 --seeds 1

smoke: seconds. small: the protocol of laptop.py. paper: a v5e-8, some hours after bert_pretrain.py,
and 80 GB of disk for the features of all twelve layers.
"""

from typing import Any

import labelled
import laptop
from bert_pretrain import pretrained
from scales import Scale, published, tabulate

import gptbert as gb

FINE_TUNED = {"epochs": 3, "batch_size": 32, "seq_len": 128, "optimizer": "bert-adam", "lr": 5e-5, "warmup": 0.1}
FROZEN = FINE_TUNED | {"optimizer": "adamw", "lr": 1e-3}
PAPER = {
    "fine-tuned": [96.4],
    "embeddings": [91.0],
    "second-to-last": [95.6],
    "last": [94.9],
    "mix of the last four": [95.9],
    "the last four side by side": [96.1],
    "mix of all": [95.5],
}


def entity_f1(scale: Scale, name: str, model: gb.Model, features: str, **cell: Any) -> dict[str, float]:
    layers = tuple(range(model.config.layers + 1))
    chosen = {"embeddings": (0,), "second-to-last": (-2,), "last": (-1,), "mix of all": layers[1:]}.get(
        features, layers[-4:]
    )
    task: dict[str, Any] = {"document_context": name == "CoNLL-2003"}
    recipe = FINE_TUNED
    if features != "fine-tuned":
        task |= {"head_kind": "bilstm", "head_layers": chosen, "combine": "mix" if "mix" in features else "concat"}
        recipe, cell["freeze_backbone"] = FROZEN, True
    return labelled.scores(gb.finetune(labelled.settings(scale, name, recipe, task, model=model, **cell)), name)


def on_a_laptop(scale: Scale) -> gb.Table:
    bert = laptop.Arm(laptop.BERT)
    arms = {
        "fine-tuned": bert,
        "embeddings": bert.frozen(head_layers=(0,)),
        "last": bert.frozen(),
        "all layers side by side": bert.frozen(head_layers=(0, 1, 2)),
    }
    best = "all layers side by side"
    contrasts = [("fine-tuned", best), (best, "last"), ("last", "embeddings")]
    table = laptop.compare(scale, "features", arms, contrasts, ["tagging"]).show(title="BERT, Table 7")
    return table.noting("Frozen features are read by a linear layer, where the paper has a BiLSTM.")


def experiment(scale: Scale) -> gb.Table:
    if scale.name == "small":
        return on_a_laptop(scale)

    def trial(task: str, model: str | None = None, **cell: Any) -> dict[str, float]:
        base = gb.load(model) if model else pretrained(scale).model
        return entity_f1(scale, task, base, **cell)

    tasks = labelled.checked(scale, scale.tasks(["CoNLL-2003" if scale.is_full else "WNUT-17"], ["WNUT-17"]))
    features = list(PAPER) if scale.is_full else ["fine-tuned", "last"]
    models = scale.models("google-bert/bert-base-cased")
    table = scale.sweep("bert_features", trial, **models, features=features, task=tasks)
    table = labelled.beside(table.show(across="task", title="BERT, Table 7"), "dev", published(["CoNLL-2003"], PAPER))
    return table.noting(
        "Entity F1. The paper's model is cased" + ("." if models else ", and this one is not."),
        "WNUT-17 stands in for CoNLL-2003, and is much harder." * ("WNUT-17" in tasks),
        labelled.differences(scale),
    )


if __name__ == "__main__":
    tabulate(experiment, "model", "tasks", "precision")
