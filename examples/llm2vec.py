"""LLM2Vec (BehnamGhader et al. 2024): a decoder becomes a text encoder in three steps, with no labels.

    python examples/llm2vec.py TEXT_FOLDER runs/llm2vec [MODEL]

The steps are bidirectional attention, masked next-token prediction (MNTP) and unsupervised SimCSE. The paper trains
LoRA adapters and masks with an underscore; this trains every weight, and adds a mask token.
Then `gptbert embed --model runs/llm2vec/simcse ...` gives the vectors.
"""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gptbert as gb

MNTP = gb.Masked(rate=0.2, next_token=True, sentence_task="none")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimCSE(gb.Objective):
    """A passage is encoded twice with different dropout, and must find itself among the batch's other passages."""

    temperature: float = 0.05

    couples_examples = True  # so a batch is never divided for gradient accumulation

    def adapt(self, model: Any) -> Any:
        return model.with_config(mean_pooled=True)  # a later fine-tuning then reads the same vector

    def stride(self, seq_len: int) -> int:
        return seq_len - 2

    def batch(self, windows: gb.Windows, layout: gb.Layout) -> dict[str, Any]:
        ids, _, lengths = windows.read(self.stride(layout.seq_len))
        tokens = np.pad(ids, ((0, 0), (1, 1)))
        tokens[:, 0], tokens[np.arange(len(ids)), lengths + 1] = layout.row("").arrays["tokens"]  # the special tokens
        return {"tokens": tokens, "lengths": lengths + 2}

    def vectors(self, network: gb.nn.Network, batch: dict[str, Any]) -> Any:
        """Each call to the network drops other units."""
        means = network.summary(network(batch["tokens"], batch["lengths"]), batch["lengths"])
        return means * jax.lax.rsqrt(jnp.square(means).sum(axis=1, keepdims=True) + 1e-9)

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        first, second, real = self.vectors(network, batch), self.vectors(network, batch), batch["lengths"] > 0
        scores = jnp.where(real, first @ second.T / self.temperature, -1e9)  # filler is no negative
        losses = -jnp.diag(jax.nn.log_softmax(scores))
        return {"contrastive_loss": gb.Term(jnp.where(real, losses, 0).sum(), real.sum())}


def run(data: str, out: str, model: str = "HuggingFaceTB/SmolLM2-135M", **changes: Any) -> gb.Result:
    encoder = gb.load(model).with_config(attention="bidirectional")
    settings: dict[str, Any] = {"data": data, "steps": 1000, "batch_size": 32, "seq_len": 128, "lr": 3e-5} | changes
    encoder = gb.pretrain(gb.Pretrain(model=encoder, objective=MNTP, out=f"{out}/mntp", **settings)).model
    return gb.pretrain(gb.Pretrain(model=encoder, objective=SimCSE(), dropout=0.3, out=f"{out}/simcse", **settings))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
