"""A task's own layers.

Axes: N sequences, T positions, L chosen layers, D width, F features.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.nn.config import Config
from gptbert.nn.layers import initializer

_LSTM_LAYERS = 2  # as in BERT's feature-based experiments


class Head(nn.Module):
    """The head of a `TaskWithHead`: a linear layer, after a mix of layers or a BiLSTM if the task asks for them."""

    config: Config
    outputs: int
    mixed_layers: int = 0  # 0 to concatenate them
    lstm_width: int = 0  # of each direction

    def setup(self) -> None:
        self.linear = nn.Dense(self.outputs, self.config.head_bias, kernel_init=initializer(self.config))
        if self.mixed_layers:  # the scalar mix of Peters et al. (2018)
            self.mix = self.param("mix", nn.initializers.zeros, (self.mixed_layers,))
            self.scale = self.param("scale", nn.initializers.ones, ())
        self.lstm = [_BiLSTM(self.lstm_width) for _ in range(_LSTM_LAYERS * bool(self.lstm_width))]

    def combine(self, states_LD: Array) -> Array:
        """The last two axes become one."""
        if self.mixed_layers:
            return self.scale * (states_LD * jax.nn.softmax(self.mix)[:, None]).sum(axis=-2)
        return states_LD.reshape(*states_LD.shape[:-2], -1)

    def recur(self, x_NTF: Array, lengths_N: Array) -> Array:
        for layer in self.lstm:
            x_NTF = layer(x_NTF, lengths_N)
        return x_NTF

    def ends(self, x_NTF: Array, lengths_N: Array) -> Array:
        """Each direction's state once it has read the whole sequence."""
        last_NF = jnp.take_along_axis(x_NTF, jnp.maximum(lengths_N - 1, 0)[:, None, None], axis=1)[:, 0]
        return jnp.concatenate([last_NF[:, : self.lstm_width], x_NTF[:, 0, self.lstm_width :]], axis=-1)

    def __call__(self, x_F: Array) -> Array:
        return self.linear(x_F)


class _BiLSTM(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x_NTF: Array, lengths_N: Array) -> Array:
        forward, backward = (nn.RNN(nn.OptimizedLSTMCell(self.width, name=name)) for name in ("forward", "backward"))
        return nn.Bidirectional(forward, backward)(x_NTF, seq_lengths=lengths_N)  # type: ignore[return-value]
