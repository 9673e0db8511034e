"""CoVe's decoder: two LSTM layers that attend to the source and are fed their last output (Luong et al. 2015).

Axes: B rows, S source positions, T target positions, D width, E a word's vector, C the target's vocabulary.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.baselines.lstm import Lstm, LstmWeights

_LAYERS = 2
BEGIN_OR_END = 0  # among the decoder's words


class LstmDecoder(NamedTuple):
    """The weights, and one batch's source."""

    words_CE: Array
    layers: list[Lstm]
    merge_2DD: Array
    output_DC: Array
    bias_C: Array
    source_BSD: Array
    keys_BSD: Array
    real_BS: Array

    def start(self) -> Any:
        mean_BD = (self.source_BSD * self.real_BS[..., None]).sum(axis=1) / self.real_BS.sum(1, keepdims=True).clip(1)
        return [layer.at_rest(len(mean_BD)) for layer in self.layers], mean_BD

    def step(self, carried: Any, word_BE: Array, kept_BLD: Array | None = None) -> tuple[Any, Array]:
        """`kept_BLD` is the dropout on each layer's output, and then on the decoder's."""
        states, x = [], jnp.concatenate([word_BE, carried[1]], axis=-1)
        for number, (layer, state) in enumerate(zip(self.layers, carried[0], strict=True)):
            states.append(layer.step(state, x))
            x = states[-1][1] * (1 if kept_BLD is None else kept_BLD[:, number])
        weights_BS = jax.nn.softmax(jnp.where(self.real_BS, (self.keys_BSD * x[:, None]).sum(axis=-1), -1e30))
        read_BD = (self.source_BSD * weights_BS[..., None]).sum(axis=1)
        output_BD = jnp.tanh(jnp.concatenate([read_BD, x], axis=-1) @ self.merge_2DD)
        output_BD *= 1 if kept_BLD is None else kept_BLD[:, -1]
        return (states, output_BD), output_BD

    def logits(self, x_D: Array) -> Array:
        return x_D @ self.output_DC + self.bias_C

    def teacher_forced(self, targets_BT: Array, dropout: Any) -> Array:
        """The logits of each target, given the right words before it."""
        before_BT = jnp.pad(targets_BT[:, :-1], ((0, 0), (1, 0)), constant_values=BEGIN_OR_END)
        kept_BTLD = dropout(jnp.ones((*targets_BT.shape, _LAYERS + 1, len(self.output_DC))), "decoder")
        inputs = (dropout(self.words_CE[before_BT], "decoder words").swapaxes(0, 1), kept_BTLD.swapaxes(0, 1))
        outputs_TBD = jax.lax.scan(lambda carried, x: self.step(carried, *x), self.start(), inputs)[1]
        return self.logits(outputs_TBD.swapaxes(0, 1))

    def greedy(self, length: int) -> Array:
        def write(last: tuple[Any, Array], _: None) -> tuple[tuple[Any, Array], Array]:
            carried, output_BD = self.step(last[0], self.words_CE[last[1]])
            words_B = self.logits(output_BD).argmax(axis=-1)
            return (carried, words_B), words_B

        return jax.lax.scan(write, (self.start(), jnp.full(len(self.real_BS), BEGIN_OR_END)), length=length)[1].T


class Translator(nn.Module):
    words: int

    @nn.compact
    def __call__(self, source_BSD: Array, lengths_B: Array) -> LstmDecoder:
        source_BSD, width, draw = source_BSD.astype(jnp.float32), source_BSD.shape[-1], nn.initializers.glorot_uniform()
        inputs = [width // 2 + width] + [width] * (_LAYERS - 1)
        return LstmDecoder(
            self.param("embedding", nn.initializers.normal(0.3), (self.words, width // 2)),
            [LstmWeights(width, name=f"layer_{number}")(size) for number, size in enumerate(inputs)],
            self.param("merge_kernel", draw, (2 * width, width)),
            self.param("output_kernel", draw, (width, self.words)),
            self.param("bias", nn.initializers.zeros, (self.words,)),
            source_BSD,
            nn.Dense(width, use_bias=False, name="keys")(source_BSD),
            jnp.arange(source_BSD.shape[1]) < lengths_B[:, None],
        )
