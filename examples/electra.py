"""ELECTRA (Clark et al. 2020): a small generator fills masks, and the model tells which tokens were replaced.

    python examples/electra.py TEXT_FOLDER runs/electra

The run's model is the discriminator. Fine-tune it as any other: `gptbert finetune --model runs/electra ...`.
"""

import dataclasses
import sys
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax

import gptbert as gb


@dataclasses.dataclass(frozen=True, kw_only=True)
class Electra(gb.Masked):
    """Takes its batches from masked LM: `chosen` holds the masked positions, and `targets` their tokens."""

    detection_weight: float = 50.0

    def head(self, config: gb.Config) -> nn.Module:
        return nn.Sequential([nn.Dense(config.width, parent=None), nn.gelu, nn.Dense(1, parent=None)], parent=None)

    def auxiliary_models(self, config: gb.Config) -> dict[str, gb.Auxiliary]:
        """The paper's generator is narrower. This one is shallower, so tying the embeddings needs no projection."""
        small = dataclasses.replace(config, layers=max(1, config.layers // 3), mlp_width=config.width)
        return {"generator": gb.Auxiliary(small, tie_embeddings=True)}

    def corrupt(self, generator: gb.nn.Network, batch: dict[str, Any]) -> tuple[Any, Any, gb.Term]:
        """The tokens with the generator's samples in them, where they differ from the text, and its loss."""
        states = generator(batch["tokens"], batch["lengths"], batch.get("segments"))
        logits = generator.logits(jnp.take_along_axis(states, batch["chosen"][..., None], axis=1))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        samples = jnp.argmax(logits - jnp.log(-jnp.log(generator.uniform(logits.shape, "samples"))), axis=-1)
        # An unused slot of `chosen` is sent past the end, where it is dropped.
        slots = jnp.arange(len(samples))[:, None], jnp.where(batch["scored"], batch["chosen"], states.shape[1])
        tokens = jnp.asarray(batch["tokens"]).at[slots].set(samples, mode="drop")
        replaced = jnp.zeros(tokens.shape, bool).at[slots].set(samples != batch["targets"], mode="drop")
        return tokens, replaced, gb.Term((losses * batch["scored"]).sum(), batch["scored"].sum())

    def loss(self, network: gb.nn.Network, batch: dict[str, Any]) -> dict[str, gb.Term]:
        tokens, replaced, generator_loss = self.corrupt(network.model("generator"), batch)
        states = network(tokens, batch["lengths"], batch.get("segments"))
        logits = network.head(states.astype(jnp.float32))[..., 0]  # type: ignore[misc]
        real = jnp.arange(tokens.shape[1]) < batch["lengths"][:, None]
        losses = optax.sigmoid_binary_cross_entropy(logits, replaced)
        return {
            "generator_loss": generator_loss,
            "detection_loss": gb.Term((losses * real).sum(), real.sum(), self.detection_weight),
            "replaced": gb.Term(replaced.sum(), real.sum(), weight=0),  # only logged
        }


def run(data: str, out: str, **changes: Any) -> gb.Result:
    objective = Electra(mix=(0.85, 0, 0.15), sentence_task="none")
    settings: dict[str, Any] = {"arch": "bert-tiny", "steps": 2000, "dropout": 0.1} | changes
    return gb.pretrain(gb.Pretrain(data=data, objective=objective, out=out, **settings))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
