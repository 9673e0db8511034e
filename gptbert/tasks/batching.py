"""Rows of unequal length as batches, with little padding and few shapes to compile."""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from gptbert.data.tokens.order import hashed, shuffled
from gptbert.tasks.base import Batch, Row
from gptbert.tasks.packed import PackedRows

_MOST_BUCKETS = 6
_MANY_ROWS = 256
_SHORTEST_FIXED = 32


def power_of_two(size: int) -> int:
    """The least that is no smaller."""
    return 1 << (size - 1).bit_length()


def padded_length(length: int, limit: int) -> int:
    """32, 48, 64, 96, 128 and so on, so that calls with inputs of similar length share a compilation."""
    power = max(32, power_of_two(length))
    return min(limit, power * 3 // 4 if 32 < length <= power * 3 // 4 else power)


def bucket_lengths(lengths: Sequence[int], limit: int) -> np.ndarray:
    """The length to pad each row to. Many rows are worth buckets that are fitted to them."""
    if len(lengths) < _MANY_ROWS:
        return np.array([padded_length(length, limit) for length in lengths])
    return _merged(np.minimum(limit, -(-np.array(lengths) // 8) * 8), _MOST_BUCKETS)


def fixed_lengths(lengths: Sequence[int], limit: int, most: int = 1) -> np.ndarray:
    """The length to pad each row to where compiling is slow: one of at most `most` powers of two, or the limit."""
    powers = np.minimum(limit, [max(_SHORTEST_FIXED, power_of_two(length)) for length in lengths])
    return _merged(powers, most)


def worth_compiling(padded: np.ndarray, tokens_per_compile: float) -> np.ndarray:
    """Pads further where that adds fewer tokens than a compilation is worth. It finds the cheapest choice."""
    edges, counts = np.unique(padded, return_counts=True)
    best: list[tuple[float, list[int]]] = [(0, [])]  # for the rows below each edge: the cost, and the lengths kept
    for end, edge in enumerate(edges.tolist(), 1):
        options = enumerate(best)
        best.append(
            min((cost + tokens_per_compile + edge * counts[i:end].sum(), [*kept, edge]) for i, (cost, kept) in options)
        )
    return np.array(kept := best[-1][1])[np.searchsorted(kept, padded)]


def _merged(padded: np.ndarray, most: int) -> np.ndarray:
    edges, counts = np.unique(padded, return_counts=True)
    while len(edges) > most:
        cheapest = np.argmin(counts[:-1] * np.diff(edges))  # the merge that adds the least padding
        counts[cheapest + 1] += counts[cheapest]
        edges, counts = np.delete(edges, cheapest), np.delete(counts, cheapest)
    return edges[np.searchsorted(edges, padded)]


def padded_rows(rows: int, most: int, shards: int) -> int:
    """The size of the batches for that many rows: one of a few, and a multiple of the devices that divide it."""
    return -(-min(most, power_of_two(rows)) // shards) * shards


def row_lengths(rows: Sequence[Row]) -> list[int]:
    return rows.lengths if isinstance(rows, PackedRows) else [row.arrays["tokens"].shape[-1] for row in rows]


def collate(rows: Sequence[Row], length: int) -> Batch:
    batch = {name: np.stack([row.fixed[name] for row in rows]) for name in rows[0].fixed}
    for name, first in rows[0].arrays.items():
        if np.ndim(first) == 0:
            batch[name] = np.array([row.arrays[name] for row in rows])
            continue
        batch[name] = np.zeros((len(rows), *first.shape[:-1], length), first.dtype)
        for padded, row in zip(batch[name], rows, strict=True):
            padded[..., : row.arrays[name].shape[-1]] = row.arrays[name]
    return batch


def fill_rows(batch: Batch, rows: int) -> Batch:
    """Adds rows of zeros, which count for nothing."""
    return {
        name: np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)) if len(array) < rows else array
        for name, array in batch.items()
    }


class Epochs:
    """Batches by step number. Each epoch takes every row once; with `by_length`, a batch's rows share a bucket.

    With `shapes`, batches are padded to at most that many fixed lengths. Otherwise a length is compiled only if it
    saves `tokens_per_compile` of padding in an epoch. Batches hold the same rows either way.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        limit: int,
        batch_size: int,
        seed: int,
        by_length: bool,
        shapes: int | None = None,
        tokens_per_compile: float = 0,
    ) -> None:
        self._rows, self._size, self._seed, self._by_length = rows, batch_size, seed, by_length
        self._lengths = bucket_lengths(row_lengths(rows), limit)
        self._begin(0, 0, [], None)
        if shapes:
            self._padded = fixed_lengths(row_lengths(rows), limit, shapes)
        else:
            longest = np.array([self._lengths[indices].max() for indices in self._plan(0)])
            kept = np.unique(worth_compiling(longest, tokens_per_compile / batch_size))
            self._padded = kept[np.searchsorted(kept, self._lengths)]

    def _begin(self, step: int, epoch: int, leftover: list[np.ndarray], before: "Epochs | None") -> None:
        """From `step` on come the `leftover` batches of an epoch that was under way, and then `epoch`."""
        self._first_step, self._epoch, self._leftover, self._before = step, epoch, leftover, before
        self._plan = functools.lru_cache(maxsize=2)(self._batches)
        self.steps = -(-len(self._rows) // self._size)  # in one epoch

    def resized(self, step: int, batch_size: int) -> "Epochs":
        """With another batch size from `step` on. The epoch under way goes on with the rows that it has not had."""
        epoch, batches = self._remaining(step)
        unseen, later = np.concatenate(batches), copy.copy(self)
        later._size = batch_size
        later._begin(step, epoch + 1, np.split(unseen, range(batch_size, len(unseen), batch_size)), self)
        return later

    def total_steps(self, epochs: float) -> int:
        if epochs >= self._epoch:
            return self._first_step + len(self._leftover) + round((epochs - self._epoch) * self.steps)
        return self._first_step + len(self._leftover) - round((self._epoch - epochs) * self.steps)

    def _remaining(self, step: int) -> tuple[int, list[np.ndarray]]:
        """The epoch that `step` is in, and its batches from there on."""
        if self._before and step < self._first_step:
            return self._before._remaining(step)
        if (turn := step - self._first_step) < len(self._leftover):
            return self._epoch - 1, self._leftover[turn:]
        epoch, turn = divmod(turn - len(self._leftover), self.steps)
        return self._epoch + epoch, self._plan(self._epoch + epoch)[turn:]

    def indices(self, done: int) -> np.ndarray:
        """The rows of the batch that follows `done` others."""
        return self._remaining(done)[1][0]

    def batch(self, done: int, rows: np.ndarray | None = None) -> Batch:
        """An epoch's last batch may be short: `rows` past its end are left out."""
        indices = self.indices(done)
        own = indices if rows is None else indices[rows[rows < len(indices)]]
        batch = collate([self._rows[index] for index in (*own, indices[0])], int(self._padded[indices].max()))
        return {name: array[:-1] for name, array in batch.items()}  # the extra row gives an empty batch its shapes

    def _batches(self, epoch: int) -> list[np.ndarray]:
        order = shuffled(np.arange(len(self._rows)), len(self._rows), hashed(self._seed, "examples", epoch))
        turns = np.arange(self.steps)
        if self._by_length:
            order = order[np.argsort(-self._lengths[order], kind="stable")]
            turns = shuffled(turns, self.steps, hashed(self._seed, "batches", epoch))
        return [order[turn * self._size : (turn + 1) * self._size] for turn in turns]
