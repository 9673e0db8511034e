"""A batch of sequences that grow by a token at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.inference.caching import Cache, Ids, advance, fitted, places_in
from gptbert.nn.network import Network
from gptbert.store.weights import Params, flatten, on_host, unflatten
from gptbert.tasks.parts import ModelParts


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _begin(
    network: Network,
    known: int,
    places: int,
    params: Params,
    cache: Cache,
    tokens_BT: Array,
    start: Array,
    last_B: Array,
) -> tuple[Array, Cache]:
    rows, places_1T = len(tokens_BT), start + jnp.arange(tokens_BT.shape[1])[None]
    before, cache = places_in(cache), fitted(cache, rows, places)
    states_BTD, cache = advance(network, params, cache, tokens_BT, places_1T, places_1T, before=before)
    logits_BV = network.run(params, Network.logits, states_BTD[jnp.arange(rows), last_B])
    return logits_BV[:, :known], fitted(cache, rows, places)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _step(
    network: Network, known: int, params: Params, cache: Cache, tokens_B: Array, at_B: Array
) -> tuple[Array, Cache]:
    states_B1D, cache = advance(network, params, cache, tokens_B[:, None], at_B[:, None], at_B[:, None])
    return network.run(params, Network.logits, states_B1D[:, 0])[:, :known], cache


@functools.partial(jax.jit, static_argnums=(0, 1))
def _recompute(network: Network, known: int, params: Params, tokens_BT: Array, last_B: Array) -> Array:
    states_BTD = network.run(params, Network.__call__, tokens_BT)
    return network.run(params, Network.logits, states_BTD[jnp.arange(len(tokens_BT)), last_B])[:, :known]


@jax.jit
def _rows_of(tree: Cache, rows_B: Array) -> Cache:
    return jax.tree.map(lambda x: x[rows_B], tree)


@functools.partial(jax.jit, static_argnums=1)
def _cast(params: Params, dtype: Any) -> Params:
    return jax.tree.map(lambda x: x.astype(dtype), params)


def rounded(model: ModelParts) -> ModelParts:
    """Casts the blocks' matrices to the compute type, because reading them takes most of a decoding step."""
    if model.execution.dtype == jnp.float32 or model.config.block or model.config.backbone:
        return model
    flat = flatten(model.params)
    kernels = {name: leaf for name, leaf in flat.items() if name.startswith("backbone/") and name.endswith("/kernel")}
    return dataclasses.replace(model, params=unflatten(flat | _cast(kernels, model.execution.dtype)))


class Decoder:
    """`logits_BV` are always those of each row's next token, over the tokenizer's ids alone."""

    def __init__(
        self, model: ModelParts, prompts: Sequence[Ids], shared: int, length: int, places: int, cache: Cache | None
    ) -> None:
        """`cache` holds the first `shared` tokens of every prompt, and the rest are padded to `length`.

        If it is None, each step computes all again. A sequence can grow to `places` tokens.
        """
        self._call, self._params = (model.network(), len(model.tokenizer)), model.params
        self._lengths_B = np.array([len(prompt) for prompt in prompts], np.int32)
        self._tokens_BT = np.array([prompt + (0,) * (places - len(prompt)) for prompt in prompts], np.int32)
        self._cache, last_B = cache, self._lengths_B - 1
        if cache is None:
            self.logits_BV = _recompute(*self._call, self._params, self._tokens_BT, last_B)
            return
        rest_BT = np.pad(self._tokens_BT, ((0, 0), (0, shared)))[:, shared : shared + length]
        inputs = (self._params, cache, rest_BT, np.int32(shared), last_B - shared)
        self.logits_BV, self._cache = _begin(*self._call, places, *inputs)

    def append(self, tokens_B: np.ndarray | Array) -> None:
        at_B, self._lengths_B = self._lengths_B, self._lengths_B + 1
        if self._cache is None:
            self._tokens_BT = np.where(
                np.arange(self._tokens_BT.shape[1]) == at_B[:, None], on_host(tokens_B)[:, None], self._tokens_BT
            )
            self.logits_BV = _recompute(*self._call, self._params, self._tokens_BT, at_B)
        else:
            self.logits_BV, self._cache = _step(*self._call, self._params, self._cache, tokens_B, at_B)

    def select(self, rows_B: np.ndarray) -> None:
        """Row i becomes a copy of row `rows_B[i]`."""
        self._lengths_B, self._tokens_BT = self._lengths_B[rows_B], self._tokens_BT[rows_B]
        self.logits_BV, self._cache = _rows_of((self.logits_BV, self._cache), rows_B)
