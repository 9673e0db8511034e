"""An LSTM layer, with the projection and the clipping that ELMo needs and Flax's cells lack.

Axes: B rows, T positions, I inputs, C cells, G = 4 x C gates, O outputs.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

State = tuple[Array, Array]  # the cells and the output, in float32


class Lstm(NamedTuple):
    input_IG: Array
    recurrent_OG: Array
    bias_G: Array
    projection_CO: Array | None
    clip: float | None

    def at_rest(self, rows: int) -> State:
        return jnp.zeros((rows, len(self.bias_G) // 4)), jnp.zeros((rows, len(self.recurrent_OG)))

    def step(self, state: State, x_BI: Array) -> State:
        return self._advance(state, self._driven(x_BI))

    def over(self, x_BTI: Array, groups_BT: Array | None, backward: bool, moves_BT: Array | None = None) -> Array:
        """The state starts from zero in each of the groups, and stands still wherever `moves_BT` is false."""
        rows, length, _ = x_BTI.shape
        groups_BT = jnp.zeros((rows, length)) if groups_BT is None else groups_BT
        goes_on_BT = groups_BT == jnp.roll(groups_BT, -1 if backward else 1, axis=1)

        def step(state: State, inputs: tuple[Array, Array, Array | None]) -> tuple[State, Array]:
            driven_BG, goes_on_B, moves_B = inputs
            before = jax.tree.map(lambda x: x * goes_on_B[:, None], state)
            after = self._advance(before, driven_BG)
            if moves_B is not None:
                after = jax.tree.map(lambda new, old: jnp.where(moves_B[:, None], new, old), after, before)
            return after, after[1].astype(x_BTI.dtype)

        inputs = (self._driven(x_BTI.swapaxes(0, 1)), goes_on_BT.T, None if moves_BT is None else moves_BT.T)
        return jax.lax.scan(step, self.at_rest(rows), inputs, reverse=backward)[1].swapaxes(0, 1)

    def _driven(self, x_I: Array) -> Array:
        return x_I @ self.input_IG.astype(x_I.dtype) + self.bias_G.astype(x_I.dtype)

    def _advance(self, state: State, driven_BG: Array) -> State:
        def product(x: Array, weights: Array) -> Array:
            dtype = driven_BG.dtype
            return jnp.dot(x.astype(dtype), weights.astype(dtype), preferred_element_type=jnp.float32)

        def clipped(x: Array) -> Array:
            return x if self.clip is None else jnp.clip(x, -self.clip, self.clip)

        enter, keep, news, show = jnp.split(driven_BG + product(state[1], self.recurrent_OG), 4, axis=-1)
        cells_BC = clipped(jax.nn.sigmoid(keep + 1) * state[0] + jax.nn.sigmoid(enter) * jnp.tanh(news))
        output = jax.nn.sigmoid(show) * jnp.tanh(cells_BC)
        return cells_BC, output if self.projection_CO is None else clipped(product(output, self.projection_CO))


class LstmWeights(nn.Module):
    """With more cells than outputs, the output is projected (Sak et al. 2014)."""

    outputs: int
    cells: int | None = None
    clip: float | None = None

    @nn.compact
    def __call__(self, inputs: int) -> Lstm:
        cells, draw = self.cells or self.outputs, nn.initializers.glorot_uniform()
        return Lstm(
            self.param("input_kernel", draw, (inputs, 4 * cells)),
            self.param("recurrent_kernel", draw, (self.outputs, 4 * cells)),
            self.param("bias", nn.initializers.zeros, (4 * cells,)),
            self.param("projection_kernel", draw, (cells, self.outputs)) if cells != self.outputs else None,
            self.clip,
        )
