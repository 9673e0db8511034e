"""Log-probabilities of continuations. Whatever several sequences begin with is computed once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.console import progress
from gptbert.data.io.prefetch import one_ahead
from gptbert.devices.mesh import row_shards
from gptbert.inference.caching import (
    Cache,
    Ids,
    advance,
    by_shared_prefix,
    cache_of,
    can_cache,
    common_length,
    fitted,
    places_in,
)
from gptbert.inference.runner import Runner
from gptbert.nn.attention import Tree
from gptbert.nn.network import Network
from gptbert.store.weights import Params, on_host

_MOST_LOGITS = 256  # positions at a time, on each device


class Likelihood(NamedTuple):
    log_probabilities: np.ndarray  # of each token of the continuation, in nats
    likeliest: np.ndarray  # whether each was the model's first choice

    @property
    def total(self) -> float:
        return float(self.log_probabilities.sum(dtype=np.float64))


Fetch = Callable[[], dict[int, Likelihood]]  # waits for a batch that the devices have been given


class _Trie:
    """One row: sorted sequences, each without the beginning that it shares with the one before."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.paths: dict[int, list[int]] = {}  # for each sequence's number, the places of its tokens
        self._path: list[int] = []

    def add(self, number: int, ids: Ids, shared: int) -> None:
        self._path = self._path[:shared] + list(range(len(self.tokens), len(self.tokens) + len(ids) - shared))
        self.paths[number] = self._path
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self.ends += [0] * (len(ids) - shared)
        for place in self._path:
            self.ends[place] = len(self.tokens)


def _tries(inputs: dict[int, Ids], width: int, most: int) -> Iterator[_Trie]:
    trie, before = _Trie(), ()
    for number in sorted(inputs, key=inputs.__getitem__):
        ids = inputs[number]
        shared, size = common_length(before, ids), len(trie.tokens)
        # Joining saves the shared tokens' dense layers, and costs attention over the rest of the row.
        if size and (size + len(ids) - shared > most or (len(ids) - shared) * size >= 3 * width * shared):
            yield trie
            trie, shared = _Trie(), 0
        trie.add(number, ids, shared)
        before = ids  # type: ignore[assignment]
    yield trie


@functools.partial(jax.jit, static_argnums=(0, 1))
def _states(network: Network, start: int, params: Params, cache: Cache, tokens_BT: Array, tree: Tree) -> Array:
    """The cache holds `start` places, of which the tree says how many are real."""
    rows, length = tokens_BT.shape
    places_1T, cache = start + jnp.arange(length)[None], fitted(cache, rows, start + length)
    return advance(network, params, cache, tokens_BT, tree.positions_BK[:, start:], places_1T, tree, start)[0]


@functools.partial(jax.jit, static_argnums=0)
def _plain_states(network: Network, params: Params, tokens_BT: Array) -> Array:
    return network.run(params, Network.__call__, tokens_BT)


def judge(network: Network, states_PD: Array, targets_P: Array, known: int) -> tuple[Array, Array]:
    """Each target's log-probability among the first `known` ids, and whether it is the likeliest."""
    logits_PV = network.logits(states_PD)[:, :known]
    target_P = jnp.take_along_axis(logits_PV, targets_P[:, None], axis=1)[:, 0]
    return target_P - jax.nn.logsumexp(logits_PV, axis=1), logits_PV.argmax(axis=1) == targets_P


@functools.partial(jax.jit, static_argnums=(0, 1))
def _judge_at(network: Network, known: int, params: Params, states_BTD: Array, wanted_3P: Array) -> tuple[Array, Array]:
    return network.run(params, judge, states_BTD[wanted_3P[0], wanted_3P[1]], wanted_3P[2], known)


def score(runner: Runner, requests: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
    """For each context and continuation. Neither is empty, and all but the last token fit the model's context."""
    found: dict[int, Likelihood] = {}
    with progress("Scoring", len(requests), transient=True) as show:
        for fetch in one_ahead(_started_batches(runner, requests)):
            found |= fetch()
            show(len(found), f"{len(found):,} of {len(requests):,}")
    return [found[number] for number in range(len(requests))]


def _started_batches(runner: Runner, requests: Sequence[tuple[Ids, Ids]]) -> Iterator[Fetch]:
    config, params, shares = runner.model.config, runner.model.params, can_cache(runner.model)
    groups = by_shared_prefix([context for context, _ in requests]) if shares else [((), list(range(len(requests))))]
    for prefix, numbers in groups:
        cache, most = cache_of(runner.network, params, prefix), 2 * config.context if shares else config.context
        inputs = {number: (requests[number][0] + requests[number][1])[len(prefix) : -1] for number in numbers}
        tries = list(_tries(inputs, config.width * shares, most))
        start = places_in(cache)
        for indices, rows, length in runner.batches([len(trie.tokens) for trie in tries], most, cached=start):
            batch = [tries[index] for index in indices]
            tokens_BT, tree = _as_arrays(batch, rows, length, len(prefix), start)
            if shares:
                states_BTD = _states(runner.network, start, params, cache, tokens_BT, tree)
            else:
                states_BTD = _plain_states(runner.network, params, tokens_BT)
            yield _likelihoods(runner, states_BTD, batch, requests)


def _as_arrays(tries: list[_Trie], rows: int, length: int, prefix: int, start: int) -> tuple[np.ndarray, Tree]:
    tokens_BT, (positions_BK, ends_BK) = (
        np.zeros((rows, length), np.int32),
        np.zeros((2, rows, start + length), np.int32),
    )
    positions_BK[:, :prefix], ends_BK[:, :prefix] = np.arange(prefix), start + length
    for row, trie in enumerate(tries):
        tokens_BT[row, : len(trie.tokens)] = trie.tokens
        positions_BK[row, start : start + len(trie.tokens)] = np.add(trie.positions, prefix)
        ends_BK[row, start : start + len(trie.tokens)] = np.add(trie.ends, start)
    return tokens_BT, Tree(positions_BK, ends_BK)  # type: ignore[arg-type]


def _likelihoods(runner: Runner, states_BTD: Array, tries: list[_Trie], requests: Sequence[tuple[Ids, Ids]]) -> Fetch:
    """Logits are computed only where a continuation's token is predicted."""
    wanted = {
        number: [(row, *pair) for pair in zip(path[-len(requests[number][1]) :], requests[number][1], strict=True)]
        for row, trie in enumerate(tries)
        for number, path in trie.paths.items()
    }
    distinct_P3, back = np.unique(np.concatenate(list(wanted.values())), axis=0, return_inverse=True)
    model, size = runner.model, _MOST_LOGITS * row_shards(runner.model.execution.mesh)
    if len(distinct_P3) <= size // 2 and not runner.compiles_slowly:
        size //= 8
    pieces_NP3 = np.pad(distinct_P3, ((0, -len(distinct_P3) % size), (0, 0))).reshape(-1, size, 3).astype(np.int32)
    judged = [_judge_at(runner.network, len(model.tokenizer), model.params, states_BTD, each.T) for each in pieces_NP3]
    cuts = np.cumsum([len(each) for each in wanted.values()])[:-1]

    def fetch() -> dict[int, Likelihood]:
        parts = (np.split(np.concatenate(part)[back.ravel()], cuts) for part in zip(*on_host(judged), strict=True))
        return {number: Likelihood(*pair) for number, *pair in zip(wanted, *parts, strict=True)}

    return fetch
