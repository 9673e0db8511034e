"""The key-value (KV) cache: filling it, resizing it, and finding a prefix that many sequences share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.errors import require
from gptbert.nn.attention import Tree
from gptbert.nn.config import Execution
from gptbert.nn.network import Network
from gptbert.store.weights import Params
from gptbert.tasks.batching import padded_length
from gptbert.tasks.parts import ModelParts, require_output_layer

Cache = Any  # arrays of [sequences, heads, cache positions, head size]; empty before the first call
Ids = tuple[int, ...]

_SHORTEST_PREFIX = 32  # below this, a pass of its own costs more than it saves


def require_causal(model: ModelParts, work: str) -> None:
    attention = model.config.attention
    require(attention == "causal", f"{work} needs causal attention, and this model's is {attention}.")
    require_output_layer(model)


def advance(
    network: Network,
    params: Params,
    cache: Cache,
    tokens_BT: Array,
    positions_BT: Array,
    places_BT: Array,
    tree: Tree | None = None,
    before: int | None = None,
) -> tuple[Array, Cache]:
    """The new tokens' states, and the cache with them in it. At most `before` of its places lie before the first."""
    inputs = (tokens_BT, positions_BT, places_BT, tree, places_in(cache) if before is None else before)
    return network._apply(params, Network.continued, inputs, None, "cache", **cache)


def places_in(cache: Cache) -> int:
    return jax.tree.leaves(cache)[0].shape[2] if cache else 0


def fitted(cache: Cache, rows: int, places: int) -> Cache:
    """Resizes a cache of one sequence, or of `rows` sequences, to `rows` sequences of `places` positions."""

    def fit(x: Array) -> Array:
        x = jnp.pad(x[:, :, :places], ((0, 0), (0, 0), (0, max(0, places - x.shape[2])), (0, 0)))
        return jnp.broadcast_to(x, (rows, *x.shape[1:]))

    return jax.tree.map(fit, cache)


@functools.partial(jax.jit, static_argnums=0)
def _fill(network: Network, params: Params, tokens_1T: Array) -> Cache:
    places_1T = jnp.arange(tokens_1T.shape[1])[None]
    return advance(network, params, {}, tokens_1T, places_1T, places_1T)[1]


def cache_of(network: Network, params: Params, prefix: Ids) -> Cache:
    padding = (0,) * (padded_length(len(prefix), network.config.context) - len(prefix))
    return _fill(network, params, np.array([prefix + padding], np.int32)) if prefix else {}


def common_length(one: Ids, other: Ids) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def by_shared_prefix(contexts: Sequence[Ids]) -> list[tuple[Ids, list[int]]]:
    """Returns the indices of the contexts that start with the most common prefix, and those of the rest."""
    ranked, outliers = sorted(contexts), len(contexts) // 10
    low, high = ranked[outliers], ranked[-1 - outliers]
    prefix = low[: min(common_length(low, high), len(low) - 1)]
    if len(contexts) < 2 or len(prefix) < _SHORTEST_PREFIX:
        return [((), list(range(len(contexts))))]
    shares = [len(context) > len(prefix) and context[: len(prefix)] == prefix for context in contexts]
    groups = [(prefix, np.flatnonzero(shares).tolist()), ((), np.flatnonzero(np.logical_not(shares)).tolist())]
    return [(prefix, numbers) for prefix, numbers in groups if numbers]


def can_cache(model: ModelParts) -> bool:
    """The KV cache is valid only if nothing but `Attention` mixes positions. A user's own block is tested."""
    if model.config.backbone or not model.config.block:
        return not model.config.backbone
    return bool(_cache_agrees(model.network(Execution(mesh=model.execution.mesh)), model.params))


@functools.partial(jax.jit, static_argnums=0)
def _cache_agrees(network: Network, params: Params) -> Array:
    length = min(8, network.config.context)
    places_1T = jnp.arange(length)[None]
    tokens_1T = (places_1T * 7 + 3) % network.config.vocab_size
    whole_1TD, cache = advance(network, params, {}, tokens_1T, places_1T, places_1T)
    last_11D, _ = advance(network, params, cache, tokens_1T[:, -1:], places_1T[:, -1:], places_1T[:, -1:])
    return jnp.abs(last_11D[0, 0] - whole_1TD[0, -1]).max() <= 1e-4 * jnp.abs(whole_1TD).max()
