"""Cross-entropy over a vocabulary, without holding all the logits at once.

Names end in their axes: N pieces, B rows, T positions, D width, V vocabulary.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gptbert.devices.mesh import row_shards
from gptbert.nn.config import Execution

_VOCABULARY_TILE = 128  # matrix units run at full speed only on multiples of this


def token_losses(
    states_BTD: Array, table_VD: Array, bias_V: Array | None, targets_BT: Array, weights_BT: Array, execution: Execution
) -> tuple[Array, Array]:
    """The weighted sum of the losses, and each position's loss. Only the sum has a gradient."""
    spare = -len(table_VD) % _VOCABULARY_TILE
    rows, length = targets_BT.shape
    rows_per_device = -(-rows // row_shards(execution.mesh))
    fitting = max(1, execution.logits_bytes // (4 * rows_per_device * (len(table_VD) + spare)))
    pieces = -(-length // fitting)

    def cut(x: Array) -> Array:  # along positions, which leaves each row on its device
        x = jnp.pad(x, [(0, 0), (0, -length % pieces)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, pieces, -1, *x.shape[2:]).swapaxes(0, 1)

    output = (jnp.pad(table_VD, ((0, spare), (0, 0))), None if bias_V is None else jnp.pad(bias_V, (0, spare)))
    total, losses_NBT = _losses(len(table_VD), cut(states_BTD), output, cut(targets_BT), cut(weights_BT))
    return total, jax.lax.stop_gradient(losses_NBT.swapaxes(0, 1).reshape(rows, -1)[:, :length])


def _piece(vocabulary: int, states_BTD: Array, output: Any, targets_BT: Array, dtype: Any) -> tuple[Array, Array]:
    """Each position's loss, and its gradient with respect to the logits."""
    table_VD, bias_V = output
    logits_BTV = jnp.einsum("btd,vd->btv", states_BTD, table_VD.astype(states_BTD.dtype), preferred_element_type=dtype)
    logits_BTV = logits_BTV.astype(jnp.float32) + (0 if bias_V is None else bias_V)
    ids_V = jnp.arange(len(table_VD))
    target_BT = jnp.take_along_axis(logits_BTV, targets_BT[..., None], axis=-1)[..., 0]
    if vocabulary < len(table_VD):
        logits_BTV = jnp.where(ids_V < vocabulary, logits_BTV, -jnp.inf)
    normaliser_BT = jax.nn.logsumexp(logits_BTV, axis=-1)
    slopes_BTV = jnp.exp(logits_BTV - normaliser_BT[..., None]) - (ids_V == targets_BT[..., None])
    return normaliser_BT - target_BT, slopes_BTV


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(vocabulary: int, states_NBTD: Array, output: Any, targets_NBT: Array, weights_NBT: Array) -> Any:
    losses_NBT = jax.lax.map(
        lambda piece: _piece(vocabulary, piece[0], output, piece[1], jnp.float32)[0], (states_NBTD, targets_NBT)
    )
    return jnp.sum(losses_NBT * weights_NBT), losses_NBT


def _losses_forward(vocabulary: int, states_NBTD: Array, output: Any, targets_NBT: Array, weights_NBT: Array) -> Any:
    """Takes each piece's gradients while its logits are at hand, so that nothing is kept or computed twice."""
    dtype = states_NBTD.dtype

    def add_piece(sums: Any, piece: tuple[Array, Array, Array]) -> Any:
        states_BTD, targets_BT, weights_BT = piece
        losses_BT, slopes_BTV = _piece(vocabulary, states_BTD, output, targets_BT, dtype)
        slopes_BTV = (slopes_BTV * weights_BT[..., None]).astype(dtype)
        # In this order a CPU transposes the states, and not the far larger slopes.
        table_DV = sums[0] + jax.lax.dot(
            states_BTD, slopes_BTV, dimension_numbers=(((0, 1), (0, 1)), ((), ())), preferred_element_type=jnp.float32
        )
        bias_V = None if sums[1] is None else sums[1] + slopes_BTV.sum(axis=(0, 1), dtype=jnp.float32)
        return (table_DV, bias_V), (losses_BT, slopes_BTV @ output[0].astype(dtype))

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x.T), output)
    to_output, (losses_NBT, to_states) = jax.lax.scan(add_piece, zeros, (states_NBTD, targets_NBT, weights_NBT))
    return (jnp.sum(losses_NBT * weights_NBT), losses_NBT), (to_states, (to_output[0].T, to_output[1]), losses_NBT)


def _losses_backward(vocabulary: int, gradients: Any, upstream: tuple[Array, Array]) -> Any:
    to_states, to_output, to_weights = jax.tree.map(lambda x: (x * upstream[0]).astype(x.dtype), gradients)
    return to_states, to_output, None, to_weights


_losses.defvjp(_losses_forward, _losses_backward)
