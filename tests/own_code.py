"""What a user might write in a script of their own, against the public names alone."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

import gptbert as gb


class Sandwich(nn.Module):
    """A norm on both sides of each sublayer."""

    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        config = self.config
        mixed = gb.nn.Attention(config, name="attention")(gb.nn.norm(config, x, "before_attention"), context)
        x += context.dropout(gb.nn.norm(config, mixed, "after_attention"), config.dropout, "attention")
        mixed = gb.nn.MLP(config, name="mlp")(gb.nn.norm(config, x, "before_mlp"))
        return x + context.dropout(gb.nn.norm(config, mixed, "after_mlp"), config.dropout, "mlp")


class RunningMean(nn.Module):
    """A causal backbone with no attention."""

    config: gb.Config

    @nn.compact
    def __call__(self, x, segments, context):
        means = jnp.cumsum(x, axis=1) / (context.positions_BT[..., None] + 1)
        return nn.Dense(self.config.width)(jnp.tanh(nn.Dense(8)(jnp.concatenate([x, means], axis=-1))))


@dataclasses.dataclass(frozen=True)
class TwoViews(gb.Objective):
    """Runs the backbone twice and penalises the difference that dropout makes, through a head of its own."""

    count_filler: bool = False

    def head(self, config):
        return nn.Dense(4, parent=None)

    def batch(self, windows, layout):
        tokens, _, lengths = windows.read(layout.seq_len)
        return {"tokens": tokens, "lengths": lengths}

    def loss(self, network, batch):
        one, other = (network.head(network(batch["tokens"], batch["lengths"])) for _ in range(2))
        real = (batch["lengths"] > 0) | self.count_filler
        return {"gap": gb.Term((jnp.square(one - other).mean(axis=(1, 2)) * real).sum(), real.sum())}


class Shifted(nn.Module):
    """Mixes in the previous position outside attention, which a key-value cache knows nothing of."""

    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        x += jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        return x + gb.nn.Attention(self.config, name="attention")(x, context)
