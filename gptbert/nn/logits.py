"""The product with the vocabulary: all the logits, or their cross-entropy without holding them at once.

Names end in their axes: N pieces, B rows, T positions, D width, V vocabulary.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from gptbert.devices.mesh import ROWS, platform_of, row_shards
from gptbert.devices.sharding import by_rows, by_rows_and_vocabulary
from gptbert.nn.config import Execution
from gptbert.nn.precision import in_both_passes
from gptbert.nn.products import cpu_product, needs_cpu_form

_VOCABULARY_TILE = 128  # matrix units run at full speed only on multiples of this
_FEW_ROWS = 64


def all_logits(states_BTD: Array, table_VD: Array, bias_V: Array | None, execution: Execution) -> Array:
    states_BTD, kept = by_rows(states_BTD, execution.mesh), jax.lax.optimization_barrier
    if states_BTD.ndim == 2 and len(states_BTD) <= _FEW_ROWS and platform_of(execution.mesh) == "cpu":
        # For a few rows, copying the table (as a right operand, or to round it) costs a CPU as much as multiplying.
        states_DB = kept(states_BTD.T.astype(table_VD.dtype))
        logits_BTV = kept(jnp.dot(table_VD, states_DB, preferred_element_type=jnp.float32)).T
    else:
        table_VD = table_VD.astype(states_BTD.dtype)
        logits_BTV = jnp.einsum("...d,vd->...v", states_BTD, table_VD, preferred_element_type=jnp.float32)
    return by_rows_and_vocabulary(logits_BTV if bias_V is None else logits_BTV + bias_V, execution.mesh)


def token_losses(
    states_BTD: Array, table_VD: Array, bias_V: Array | None, targets_BT: Array, weights_BT: Array, execution: Execution
) -> tuple[Array, Array]:
    """The weighted sum of the losses, and each position's loss. Only the sum has a gradient."""
    mesh, (rows, length) = execution.mesh, targets_BT.shape
    if states_BTD.dtype != jnp.float32:
        # GPT-2's logits all lie near -100, where bfloat16 has steps of 0.5. A common shift changes no softmax.
        table_VD -= jax.lax.stop_gradient(table_VD.mean(axis=0))
    output = (table_VD.astype(states_BTD.dtype), bias_V)
    if mesh is None or mesh.size == 1 or rows % row_shards(mesh):
        total_11, losses_BT = _in_chunks(execution, states_BTD, output, targets_BT, weights_BT)
    else:  # left to itself, XLA would gather the table and exchange its gradient for every piece
        own, whole = PartitionSpec(ROWS, "tensor"), PartitionSpec()
        states_BTD, targets_BT, weights_BT = (
            _padded(x, mesh.shape["tensor"]) for x in (states_BTD, targets_BT, weights_BT)
        )
        total_11, losses_BT = jax.shard_map(
            functools.partial(_in_chunks, execution),
            mesh=mesh,
            in_specs=(own, whole, own, own),
            out_specs=own,
            check_vma=False,
        )(states_BTD, output, targets_BT, weights_BT)
    return total_11.sum(), jax.lax.stop_gradient(losses_BT[:, :length])


def _padded(x_BT: Array, multiple: int) -> Array:
    return jnp.pad(x_BT, [(0, 0), (0, -x_BT.shape[1] % multiple)] + [(0, 0)] * (x_BT.ndim - 2))


def _in_chunks(
    execution: Execution, states_BTD: Array, output: Any, targets_BT: Array, weights_BT: Array
) -> tuple[Array, Array]:
    table_VD, bias_V = output
    spare = 0 if platform_of(execution.mesh) == "cpu" else -len(table_VD) % _VOCABULARY_TILE
    rows, length = targets_BT.shape
    fitting = max(1, execution.logits_bytes // (4 * rows * (len(table_VD) + spare)))
    pieces = -(-length // fitting)

    def cut(x_BT: Array) -> Array:
        return _padded(x_BT, pieces).reshape(rows, pieces, -1, *x_BT.shape[2:]).swapaxes(0, 1)

    output = (jnp.pad(table_VD, ((0, spare), (0, 0))), None if bias_V is None else jnp.pad(bias_V, (0, spare)))
    cpu_form = needs_cpu_form(states_BTD.dtype)  # asked here, since gradients may be traced later
    losses = in_both_passes(execution.matmul_precision, functools.partial(_losses, len(table_VD), cpu_form))
    total, losses_NBT = losses(cut(states_BTD), output, cut(targets_BT), cut(weights_BT))
    return total.reshape(1, 1), losses_NBT.swapaxes(0, 1).reshape(rows, -1)[:, :length]


def _piece(vocabulary: int, states_BTD: Array, output: Any, targets_BT: Array, dtype: Any) -> tuple[Array, Array]:
    """Each position's loss, and its gradient with respect to the logits."""
    table_VD, bias_V = output
    logits_BTV = jnp.einsum("btd,vd->btv", states_BTD, table_VD, preferred_element_type=dtype)
    logits_BTV = logits_BTV.astype(jnp.float32) + (0 if bias_V is None else bias_V)
    ids_V = jnp.arange(len(table_VD))
    target_BT = jnp.take_along_axis(logits_BTV, targets_BT[..., None], axis=-1)[..., 0]
    if vocabulary < len(table_VD):
        logits_BTV = jnp.where(ids_V < vocabulary, logits_BTV, -jnp.inf)
    normaliser_BT = jax.nn.logsumexp(logits_BTV, axis=-1)
    gradients_BTV = jnp.exp(logits_BTV - normaliser_BT[..., None]) - (ids_V == targets_BT[..., None])
    return normaliser_BT - target_BT, gradients_BTV


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _losses(
    vocabulary: int, cpu_form: bool, states_NBTD: Array, output: Any, targets_NBT: Array, weights_NBT: Array
) -> Any:
    losses_NBT = jax.lax.map(
        lambda piece: _piece(vocabulary, piece[0], output, piece[1], jnp.float32)[0], (states_NBTD, targets_NBT)
    )
    return jnp.sum(losses_NBT * weights_NBT), losses_NBT


def _losses_forward(
    vocabulary: int, cpu_form: bool, states_NBTD: Array, output: Any, targets_NBT: Array, weights_NBT: Array
) -> Any:
    """Takes each piece's gradients while its logits are at hand, so that nothing is kept or computed twice."""
    dtype = states_NBTD.dtype

    def add_piece(sums: Any, piece: tuple[Array, Array, Array]) -> Any:
        states_BTD, targets_BT, weights_BT = piece
        losses_BT, gradients_BTV = _piece(
            vocabulary, states_BTD, output, targets_BT, jnp.float32 if cpu_form else dtype
        )
        gradients_BTV = (gradients_BTV * weights_BT[..., None]).astype(dtype)
        # In this order a CPU transposes the states, and not the far larger gradients.
        if cpu_form:
            table_DV = cpu_product("btd,btv->dv", states_BTD, gradients_BTV)
            to_states_BTD = cpu_product("btv,vd->btd", gradients_BTV, output[0]).astype(dtype)
        else:
            numbers = (((0, 1), (0, 1)), ((), ()))
            table_DV = jax.lax.dot_general(states_BTD, gradients_BTV, numbers, preferred_element_type=jnp.float32)
            to_states_BTD = gradients_BTV @ output[0]
        bias_V = None if sums[1] is None else sums[1] + gradients_BTV.sum(axis=(0, 1), dtype=jnp.float32)
        return (sums[0] + table_DV, bias_V), (losses_BT, to_states_BTD)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x.T, jnp.float32), output)
    to_output, (losses_NBT, to_states) = jax.lax.scan(add_piece, zeros, (states_NBTD, targets_NBT, weights_NBT))
    to_output = (to_output[0].T.astype(dtype), to_output[1])
    return (jnp.sum(losses_NBT * weights_NBT), losses_NBT), (to_states, to_output, losses_NBT)


def _losses_backward(vocabulary: int, cpu_form: bool, gradients: Any, upstream: tuple[Array, Array]) -> Any:
    to_states, to_output, to_weights = jax.tree.map(lambda x: (x * upstream[0]).astype(x.dtype), gradients)
    return to_states, to_output, None, to_weights


_losses.defvjp(_losses_forward, _losses_backward)
