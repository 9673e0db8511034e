"""The recurrent backbones that GPT and BERT were compared with. Each is a `Config.backbone`, as a user's own would be.

Axes: B rows, T positions, E token width, D width.
"""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gptbert.baselines.characters import Characters
from gptbert.baselines.lstm import LstmWeights
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.nn.transformer import Context

_ELMO_CLIP = 3.0


class Recurrent(nn.Module):
    config: Config

    attends: ClassVar[bool] = False
    parts: ClassVar[int] = 1  # a state is this many times as wide as a token's vector
    fields: ClassVar[tuple[str, ...]] = ()  # of the configuration, that it reads beside its size

    @nn.nowrap
    def begin(self, x_BTE: Array, context: Context) -> tuple[Array, Array | None]:
        """The input in the type of the computation, and the documents and padding at which a state starts afresh."""
        visible = context.visible
        require(
            visible.direction == self.config.attention and visible.causal_B is None,
            f"{type(self).__name__} reads in a fixed direction; only a Transformer's can be chosen in a call.",
        )
        return x_BTE.astype(context.execution.dtype), visible.groups(x_BTE.shape[1])


class LSTM(Recurrent):
    """A language model in one direction."""

    fields = ("cells", "attention", "tied_output", "output_bias")

    @nn.compact
    def __call__(self, x_BTD: Array, segments_BT: Array | None, context: Context) -> Array:
        config, (x_BTD, groups_BT) = self.config, self.begin(x_BTD, context)
        require(config.attention != "bidirectional", "An LSTM reads one way; for both, use elmo or cove.")
        for layer in range(config.layers):
            context.keep(x_BTD)
            lstm = LstmWeights(config.width, config.cells, name=f"layer_{layer}")(config.width)
            dropped_BTD = context.dropout(x_BTD, config.dropout, f"layer_{layer}")
            x_BTD = lstm.over(dropped_BTD, groups_BT, backward=config.attention != "causal")
        return x_BTD


class ELMo(Recurrent):
    """Two language models over words that never meet (Peters et al. 2018). A state is the forward, then the backward.

    The pieces of a word all hold that word's states: each direction moves at the first piece that it meets.
    """

    parts = 2
    fields = ("cells", "filters", "word_bytes")
    reader: ClassVar[type] = Characters  # in place of a table of token embeddings

    @nn.compact
    def __call__(self, x_BTE: Array, segments_BT: Array | None, context: Context) -> Array:
        config, (x_BTE, groups_BT) = self.config, self.begin(x_BTE, context)
        starts_BT = context.word_starts_BT
        assert starts_BT is not None
        moves = {"forward": starts_BT, "backward": jnp.roll(starts_BT, -1, axis=1)}
        halves = dict.fromkeys(moves, x_BTE)
        for layer in range(config.layers):
            context.keep(jnp.concatenate(list(halves.values()), axis=-1))
            for way, below_BTE in halves.items():
                name = f"{way}_{layer}"
                lstm = LstmWeights(config.token_width, config.cells, _ELMO_CLIP, name=name)(config.token_width)
                dropped_BTE = context.dropout(below_BTE, config.dropout, name)
                above_BTE = lstm.over(dropped_BTE, groups_BT, way == "backward", moves[way])
                halves[way] = above_BTE + below_BTE if layer else above_BTE
        return jnp.concatenate(list(halves.values()), axis=-1)


class CoVe(Recurrent):
    """A BiLSTM (McCann et al. 2017). A state is the token's vector, then a layer's two directions: zeros in layer 0."""

    parts = 3

    @nn.compact
    def __call__(self, x_BTE: Array, segments_BT: Array | None, context: Context) -> Array:
        config, (x_BTE, groups_BT) = self.config, self.begin(x_BTE, context)
        below, state_BTD = x_BTE, jnp.pad(x_BTE, ((0, 0), (0, 0), (0, 2 * config.token_width)))
        for layer in range(config.layers):
            context.keep(state_BTD)
            below = context.dropout(below, config.dropout, f"layer_{layer}")
            ways = [LstmWeights(config.token_width, name=f"{way}_{layer}") for way in ("forward", "backward")]
            below = jnp.concatenate(
                [way(below.shape[-1]).over(below, groups_BT, bool(back)) for back, way in enumerate(ways)], axis=-1
            )
            state_BTD = jnp.concatenate([x_BTE, below], axis=-1)
        return state_BTD


BACKBONES = (LSTM, ELMo, CoVe)
