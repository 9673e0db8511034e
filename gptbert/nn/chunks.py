"""Attention a chunk of queries at a time, each with only the keys that it can reach.

No attention matrix is stored, as with a fused kernel, and the masked part of a causal or local one is never computed.
Nor are the documents that no query of a chunk belongs to.
Axes: B rows, T positions, N chunks, Q queries, K keys, H heads, E head size.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# From queries, keys, values, the queries' numbers and the keys' numbers. Numbers outside the sequence are padding.
Attend = Callable[[Array, Array, Array, Array, Array], Array]
Span = Callable[[Array], tuple[Array, Array]]  # from the queries' numbers: the first key they see, and the stop

_MOST_GROUPS = 8  # each is compiled on its own; with eight, causal attention costs 9/16 of the whole matrix
_WIDEST_BAND = 8  # in chunks; a band copies each key that many times
_SPANS = (1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)  # the shares of the keys that are compiled, for documents to choose from


def in_chunks(
    attend: Attend,
    q_BTHE: Array,
    k: Array,
    v: Array,
    reach: tuple[int | None, int | None],
    chunk: int,
    span: Span | None = None,
    axis: int = 2,
) -> Array:
    """Query i sees no key before i - `reach[0]` or after i + `reach[1]`. The backward pass recomputes each chunk.

    `axis` is that of the positions in `k` and `v`.
    """
    (rows, length, *_), keys = q_BTHE.shape, k.shape[axis]
    if length <= chunk:
        return jax.checkpoint(attend)(q_BTHE, k, v, jnp.arange(length), jnp.arange(keys))
    size = _even(-(-length // -(-length // chunk)))
    left, right = (_even(length + keys if limit is None else limit) for limit in reach)
    q_BTHE = jnp.pad(q_BTHE, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
    q_NBQHE = q_BTHE.reshape(rows, -1, size, *q_BTHE.shape[2:]).swapaxes(0, 1)
    queries_NQ = jnp.arange(q_BTHE.shape[1]).reshape(-1, size)

    def within(width: int, q_BQHE: Array, queries_Q: Array, first: Array | int) -> Array:
        """The keys are cut inside the loop, since a slice that was made outside would be stored."""
        own_k, own_v = (jax.lax.dynamic_slice_in_dim(x, first, width, axis) for x in (k, v))
        return attend(q_BQHE, own_k, own_v, queries_Q, first + jnp.arange(width))

    if left + size + right <= min(keys // 2, _WIDEST_BAND * size):
        mixed_NBQHE = _in_a_band(attend, left, right, axis, q_NBQHE, queries_NQ, k, v)
    elif span:
        mixed_NBQHE = _in_spans(within, span, keys, q_NBQHE, queries_NQ)
    else:
        mixed_NBQHE = _in_groups(within, left, right, keys, q_NBQHE, queries_NQ)
    return mixed_NBQHE.swapaxes(0, 1).reshape(q_BTHE.shape)[:, :length]


def _even(size: int) -> int:
    """cuDNN takes no other lengths."""
    return size + size % 2


def _each_chunk(function: Callable[..., Array], *arrays_N: Array) -> Array:
    return jax.lax.map(jax.checkpoint(lambda own: function(*own), prevent_cse=False), arrays_N)


def _in_groups(within: Callable[..., Array], left: int, right: int, keys: int, *queries_N: Array) -> Array:
    """Neighbouring chunks share one slice of the keys, and so one loop."""
    (chunks, size), mixed = queries_N[1].shape, []
    sees_all = left >= (chunks - 1) * size and size + right >= keys
    for group in np.array_split(np.arange(chunks), 1 if sees_all else min(_MOST_GROUPS, max(2, chunks // 2))):
        first, stop = int(group[0]), int(group[-1]) + 1
        low, high = min(keys - 1, max(0, first * size - left)), min(keys, stop * size + right)
        mixed.append(_each_chunk(functools.partial(within, high - low, first=low), *(x[first:stop] for x in queries_N)))
    return jnp.concatenate(mixed)


def _in_spans(within: Callable[..., Array], span: Span, keys: int, q_NBQHE: Array, queries_NQ: Array) -> Array:
    """Each chunk takes the narrowest of a few slices of the keys that holds all that it sees, in any row."""
    chunks, size = queries_NQ.shape
    widths = sorted({min(keys, max(2, math.ceil(share * chunks)) * size) for share in _SPANS})
    # Without a checkpoint of its own, a branch would also fill the other branches' matrices with zeros.
    branches = [jax.checkpoint(functools.partial(within, width), prevent_cse=False) for width in widths]
    firsts_N, stops_N = jax.lax.map(span, queries_NQ)
    choices_N = (jnp.array(widths) < (stops_N - firsts_N)[:, None]).sum(axis=1)
    each = q_NBQHE, queries_NQ, jnp.minimum(firsts_N, keys - jnp.array(widths)[choices_N])
    return _each_chunk(lambda choice, *own: jax.lax.switch(choice, branches, *own), choices_N, *each)


@functools.partial(jax.checkpoint, static_argnums=(0, 1, 2, 3))  # so that the copies are not stored either
def _in_a_band(
    attend: Attend, left: int, right: int, axis: int, q_NBQHE: Array, queries_NQ: Array, k: Array, v: Array
) -> Array:
    """Each chunk gets a copy of its own keys. They are cut by slices, since a gather's gradient is slow."""
    (chunks, size), width = queries_NQ.shape, left + queries_NQ.shape[1] + right

    def bands(x: Array) -> Array:
        padding, in_pieces = [(0, 0)] * x.ndim, (*x.shape[:axis], chunks, size, *x.shape[axis + 1 :])
        padding[axis] = left, max(0, chunks * size + width - x.shape[axis])
        x = jnp.pad(x, padding)
        shifted = (jax.lax.slice_in_dim(x, at, at + chunks * size, axis=axis) for at in range(0, width, size))
        joined = jnp.concatenate([each.reshape(in_pieces) for each in shifted], axis + 1)
        return jnp.moveaxis(jax.lax.slice_in_dim(joined, 0, width, axis=axis + 1), axis, 0)

    keys_NK = queries_NQ[:, :1] - left + jnp.arange(width)
    return _each_chunk(attend, q_NBQHE, bands(k), bands(v), queries_NQ, keys_NK)
