"""Multi-task fine-tuning (Liu et al. 2019): one backbone, and a head for each of two classification data sets.

    python examples/multitask.py FIRST_FOLDER SECOND_FOLDER runs/multitask [MODEL]

Each folder holds train.tsv and dev.tsv. Every batch has examples of both, and one pass through the backbone.
"""

import dataclasses
import sys
from typing import Any

import flax.linen as nn
import optax

import gptbert as gb

MODEL = "google/bert_uncased_L-2_H-128_A-2"


class Heads(nn.Module):
    classes: tuple[tuple[str, int], ...]

    @nn.compact
    def __call__(self, pooled: Any) -> dict[str, Any]:
        return {name: nn.Dense(count, name=name)(pooled) for name, count in self.classes}


@dataclasses.dataclass(frozen=True)
class MultiTask(gb.Task):
    classes: tuple[tuple[str, int], ...]  # each data set's name, and how many classes it has

    def head(self, config: gb.Config) -> nn.Module:
        return Heads(self.classes, parent=None)

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        pooled = network.pool(network(batch["tokens"], batch["lengths"], batch.get("segments")), batch["lengths"])
        terms = {}
        for name, logits in network.head(network.dropout(pooled, network.config.dropout, "head")).items():  # type: ignore[misc]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[f"{name}/labels"])
            terms[f"{name}_loss"] = gb.Term((losses * batch[name]).sum(), batch[name].sum())  # its own examples only
        return terms


def classifier(model: gb.Model, name: str, data: Any) -> gb.Model:
    """One head on the shared backbone is an ordinary classifier, which predicts, is scored and exports."""
    params = model.params | {"head": {"linear": model.params["head"][name]}}
    return dataclasses.replace(model, task=data.task, params=params, seq_len=data.model.seq_len)


def run(first: str, second: str, out: str, model: str = MODEL, *, steps: int = 500, **changes: Any) -> gb.Result:
    folders, pretrained = {"first": first, "second": second}, gb.load(model)
    sets: dict[str, Any] = {
        name: gb.dataset(gb.Finetune(model=pretrained, train=f"{at}/train.tsv", dev=f"{at}/dev.tsv", batch_size=16))
        for name, at in folders.items()
    }

    def validate(trainer: gb.Trainer) -> dict[str, float]:
        metrics = {}
        for name, at in folders.items():
            scored = gb.evaluate(gb.Evaluate(model=classifier(trainer.model, name, sets[name]), data=f"{at}/dev.tsv"))
            metrics[f"{name}_accuracy"] = scored.metrics["accuracy"]
        return metrics

    task, data = MultiTask(tuple((name, len(each.task.labels)) for name, each in sets.items())), gb.Mixture(sets)
    settings: dict[str, Any] = {"model": data.model, "optimizer": "adamw", "lr": 3e-4} | changes
    return gb.Trainer(gb.Training(out=out, **settings), task, data, steps=steps, validate=validate).run()


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
