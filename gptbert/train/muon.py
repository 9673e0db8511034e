"""Muon (Jordan et al. 2024). Optax's takes one matrix at a time, in float32, on every device.

Names end in their axes: N matrices, S their short side, L their long one.
"""

import collections
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gptbert.devices.mesh import row_shards
from gptbert.devices.sharding import by_rows
from gptbert.nn.config import Execution

_MOMENTUM = 0.95
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAM_RMS = 0.2  # updates are scaled to the size of AdamW's (Liu et al. 2025), so that one learning rate serves both


def is_matrix(path: str, shape: tuple[int, ...]) -> bool:
    """Whether a parameter is a hidden layer's matrix, or a stack of them.

    Lookup tables, stacked biases and scales, and depthwise filters [taps, 1, channels] are not linear maps.
    """
    is_hidden = re.match(r"(auxiliary_[^/]+/)?backbone/", path)
    is_table = re.search(r"(emb|embed|embedding|table|bias|scale)(s|es)?$", path)
    return bool(is_hidden) and not is_table and len(shape) >= 2 and min(shape[-2:]) > 1


def muon(lr: Array | float, decay: optax.GradientTransformation, execution: Execution) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless(lambda momenta, params: _orthogonalized(momenta, execution)),
        decay,
        optax.scale_by_learning_rate(lr),
    )


def _as_stack(x: Array) -> Array:
    """Leading axes count matrices, such as experts or a convolution's taps.

    But a first axis that is longer than such a matrix's sides is the input of one matrix, as in [width, heads, size].
    """
    is_one = len(x) ** 2 > math.prod(x.shape[1:])
    return x.reshape(1, len(x), -1) if is_one else x.reshape(-1, *x.shape[-2:])


def _orthogonalized(momenta: Any, execution: Execution) -> Any:
    """Matrices of one shape are stacked, which compiles them once and lets the devices share them out."""
    leaves, structure = jax.tree.flatten(momenta)
    alike, shards = collections.defaultdict[Any, dict[int, Array]](dict), row_shards(execution.mesh)
    for index, own in enumerate(map(_as_stack, leaves)):
        alike[own.shape[1:]][index] = own / (jnp.linalg.norm(own, axis=(1, 2), keepdims=True) + 1e-12)
    for (rows, columns), members in alike.items():
        stack, first = jnp.concatenate(list(members.values())), 0
        spare = -len(stack) % shards if len(stack) > shards else 0
        stack = by_rows(jnp.pad(stack.astype(execution.dtype), ((0, spare), (0, 0), (0, 0))), execution.mesh)
        stack = _newton_schulz(stack) if rows <= columns else _newton_schulz(stack.mT).mT
        stack = by_rows(stack, execution.mesh)
        for index, own in members.items():
            update = stack[first : (first := first + len(own))].reshape(leaves[index].shape)
            leaves[index] = update.astype(jnp.float32) * (_ADAM_RMS * max(rows, columns) ** 0.5)
    return jax.tree.unflatten(structure, leaves)


def _newton_schulz(x_NSL: Array) -> Array:
    """Moves singular values from (0, 1] to near 1."""
    a, b, c = _QUINTIC

    def iterate(_: Array, x_NSL: Array) -> Array:
        gram_NSS = x_NSL @ x_NSL.mT
        return a * x_NSL + (b * gram_NSS + c * (gram_NSS @ gram_NSS)) @ x_NSL

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x_NSL)
