"""Muon (Jordan et al. 2024). Optax's takes one matrix at a time, in float32, on every device.

Names end in their axes: N matrices, S their short side, L their long one.
"""

import collections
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


def muon(lr: Array | float, decay: optax.GradientTransformation, execution: Execution) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless(lambda momenta, params: _orthogonalized(momenta, execution)),
        decay,
        optax.scale_by_learning_rate(lr),
    )


def _orthogonalized(momenta: Any, execution: Execution) -> Any:
    """Matrices of one shape are stacked, which compiles them once and lets the devices share them out."""
    matrices, structure = jax.tree.flatten(momenta)
    alike, shards = collections.defaultdict(list), row_shards(execution.mesh)
    for index, matrix in enumerate(matrices):
        alike[matrix.shape].append(index)
    for (rows, columns), indices in alike.items():
        stack = jnp.stack([matrices[i] / (jnp.linalg.norm(matrices[i]) + 1e-12) for i in indices])
        spare = -len(indices) % shards if len(indices) > shards else 0
        stack = by_rows(jnp.pad(stack.astype(execution.dtype), ((0, spare), (0, 0), (0, 0))), execution.mesh)
        stack = _newton_schulz(stack) if rows <= columns else _newton_schulz(stack.mT).mT
        stack = by_rows(stack, execution.mesh)
        for place, index in enumerate(indices):
            matrices[index] = stack[place].astype(jnp.float32) * (_ADAM_RMS * max(rows, columns) ** 0.5)
    return jax.tree.unflatten(structure, matrices)


def _newton_schulz(x_NSL: Array) -> Array:
    """Moves singular values from (0, 1] to near 1."""
    a, b, c = _QUINTIC

    def iterate(_: Array, x_NSL: Array) -> Array:
        gram_NSS = x_NSL @ x_NSL.mT
        return a * x_NSL + (b * gram_NSS + c * (gram_NSS @ gram_NSS)) @ x_NSL

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x_NSL)
