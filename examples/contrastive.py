"""A sentence encoder, trained as supervised SimCSE (Gao et al. 2021) is: with the batch's other pairs as negatives.

    python examples/contrastive.py TRAIN.tsv DEV.tsv runs/contrastive [MODEL]

The files hold pairs of texts. The label is 1 where the two mean the same; the other pairs serve only as negatives.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gptbert as gb


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contrastive(gb.Supervised):
    temperature: float = 0.05

    couples_examples = True  # so a batch is never divided for gradient accumulation
    main_metric = "recall_at_1"

    def encode(self, examples: Sequence[gb.Example], layout: gb.Layout, training: bool) -> list[gb.Row]:
        rows = []
        for example in examples:
            sides = [layout.row(text) for text in example.texts]
            lengths = np.array([side.arrays["lengths"] for side in sides])
            tokens = np.stack(
                [np.pad(side.arrays["tokens"], (0, max(lengths) - side.arrays["lengths"])) for side in sides]
            )
            arrays = {"tokens": tokens, "lengths": lengths.sum(), "matching": str(example.label) == "1"}
            rows.append(gb.Row(arrays, truncated=any(side.truncated for side in sides), fixed={"sides": lengths}))
        return rows

    def vectors(self, network: gb.nn.Network, batch: dict[str, Any]) -> Any:
        """[examples, texts, hidden size]: each text's mean state, scaled to length 1."""
        tokens, lengths = batch["tokens"].reshape(-1, batch["tokens"].shape[-1]), batch["sides"].reshape(-1)
        real = jnp.arange(tokens.shape[1]) < lengths[:, None]
        sums = (network(tokens, lengths) * real[..., None]).sum(axis=1, dtype=jnp.float32)
        return (sums * jax.lax.rsqrt(jnp.square(sums).sum(axis=1, keepdims=True) + 1e-9)).reshape(
            *batch["sides"].shape, -1
        )

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        first, second = self.vectors(network, batch).swapaxes(0, 1)
        scores = jnp.where(batch["lengths"] > 0, first @ second.T / self.temperature, -1e9)  # filler is no negative
        losses = -jnp.diag(jax.nn.log_softmax(scores))
        return {"contrastive_loss": gb.Term(jnp.where(batch["matching"], losses, 0).sum(), batch["matching"].sum())}

    def predict(self, model: Any, rows: Sequence[gb.Row], examples: Sequence[gb.Example]) -> list[Any]:
        return [{"vectors": vectors.tolist()} for vectors in model.outputs(self.vectors, rows)]

    def score(self, predictions: Sequence[Any], examples: Sequence[gb.Example]) -> dict[str, float]:
        """How often a first text's own match is the nearest of all the second texts."""
        first, second = np.array([each["vectors"] for each in predictions]).swapaxes(0, 1)
        nearest = zip(examples, (first @ second.T).argmax(axis=1), strict=True)
        hits = [examples[found].texts[1] == each.texts[1] for each, found in nearest if str(each.label) == "1"]
        return {"recall_at_1": float(np.mean(hits))}


def run(train: str, dev: str, out: str, model: str = "google/bert_uncased_L-2_H-128_A-2", **changes: Any) -> gb.Result:
    # Batches are random, since a batch of like lengths would choose the negatives.
    settings: dict[str, Any] = {"model": model, "optimizer": "adamw", "lr": 3e-4, "by_length": False} | changes
    return gb.finetune(gb.Finetune(task=Contrastive(), train=train, dev=dev, out=out, **settings))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
