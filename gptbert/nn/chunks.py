"""Attention a chunk of queries at a time, each with only the keys that it can reach.

No attention matrix is stored, as with a fused kernel, and the masked part of a causal or local one is never computed.
Axes: B rows, T positions, N chunks, Q queries, K keys, H heads, E head size.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# From queries, keys, values, the queries' numbers and the keys' numbers. Numbers outside the sequence are padding.
Attend = Callable[[Array, Array, Array, Array, Array], Array]

_MOST_GROUPS = 8  # each is compiled on its own; with eight, causal attention costs 9/16 of the whole matrix
_WIDEST_BAND = 8  # in chunks; a band copies each key that many times


def in_chunks(
    attend: Attend, q_BTHE: Array, k_BKHE: Array, v_BKHE: Array, reach: tuple[int | None, int | None], chunk: int
) -> Array:
    """Query i sees no key before i - `reach[0]` or after i + `reach[1]`. The backward pass recomputes each chunk."""
    (rows, length, *_), keys = q_BTHE.shape, k_BKHE.shape[1]
    if length <= chunk:
        return jax.checkpoint(attend)(q_BTHE, k_BKHE, v_BKHE, jnp.arange(length), jnp.arange(keys))
    size = _even(-(-length // -(-length // chunk)))
    left, right = (_even(length + keys if limit is None else limit) for limit in reach)
    q_BTHE = jnp.pad(q_BTHE, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
    q_NBQHE = q_BTHE.reshape(rows, -1, size, *q_BTHE.shape[2:]).swapaxes(0, 1)
    is_narrow = left + size + right <= min(keys // 2, _WIDEST_BAND * size)
    mixed_NBQHE = (_in_a_band if is_narrow else _in_groups)(attend, left, right, q_NBQHE, k_BKHE, v_BKHE)
    return mixed_NBQHE.swapaxes(0, 1).reshape(q_BTHE.shape)[:, :length]


def _even(size: int) -> int:
    """cuDNN takes no other lengths."""
    return size + size % 2


def _in_groups(attend: Attend, left: int, right: int, q_NBQHE: Array, k_BKHE: Array, v_BKHE: Array) -> Array:
    """Neighbouring chunks share one slice of the keys, and so one loop."""
    (chunks, _, size, *_), keys, mixed = q_NBQHE.shape, k_BKHE.shape[1], []
    sees_all = left >= (chunks - 1) * size and size + right >= keys
    for group in np.array_split(np.arange(chunks), 1 if sees_all else min(_MOST_GROUPS, max(2, chunks // 2))):
        first, stop = int(group[0]), int(group[-1]) + 1
        low, high = min(keys - 1, max(0, first * size - left)), min(keys, stop * size + right)

        def one_chunk(own: tuple[Array, Array], low: int = low, high: int = high) -> Array:
            """The keys are cut inside the loop, since a slice that was made outside would be stored."""
            return attend(own[0], k_BKHE[:, low:high], v_BKHE[:, low:high], own[1], jnp.arange(low, high))

        queries_NQ = jnp.arange(first * size, stop * size).reshape(-1, size)
        mixed.append(jax.lax.map(jax.checkpoint(one_chunk, prevent_cse=False), (q_NBQHE[first:stop], queries_NQ)))
    return jnp.concatenate(mixed)


@functools.partial(jax.checkpoint, static_argnums=(0, 1, 2))  # so that the copies are not stored either
def _in_a_band(attend: Attend, left: int, right: int, q_NBQHE: Array, k_BKHE: Array, v_BKHE: Array) -> Array:
    """Each chunk gets a copy of its own keys. They are cut by slices, since a gather's gradient is slow."""
    (chunks, rows, size, *_), width = q_NBQHE.shape, left + q_NBQHE.shape[2] + right

    def bands(x_BKHE: Array) -> Array:
        x_BKHE = jnp.pad(x_BKHE, ((0, 0), (left, max(0, chunks * size + width - x_BKHE.shape[1])), (0, 0), (0, 0)))
        shifted = (x_BKHE[:, at : at + chunks * size] for at in range(0, width, size))
        bands_BNKHE = jnp.concatenate([x.reshape(rows, chunks, size, *x.shape[2:]) for x in shifted], axis=2)
        return bands_BNKHE[:, :, :width].swapaxes(0, 1)

    starts_N1 = size * jnp.arange(chunks)[:, None]
    each = q_NBQHE, bands(k_BKHE), bands(v_BKHE), starts_N1 + jnp.arange(size), starts_N1 - left + jnp.arange(width)
    return jax.lax.map(jax.checkpoint(lambda own: attend(*own), prevent_cse=False), each)
