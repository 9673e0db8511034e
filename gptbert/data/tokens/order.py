"""Order and randomness as pure functions, so that any row of any step can be had without the ones before it."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from gptbert.data.tokens.stream import Stream

_MIXTURE_RESOLUTION = 2**20


def hashed(*parts: int | str | np.ndarray) -> np.ndarray:
    """64 bits from the parts, broadcast together, by SplitMix64's finaliser. Parts are absorbed, never added."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        counter = np.atleast_1d(zlib.crc32(part.encode()) if isinstance(part, str) else part).astype(np.uint64)
        state = state + (counter + 1) * 0x9E3779B97F4A7C15
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state ^= state >> 31
    return state


def shuffled(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each index goes under the permutation of range(size) that its key names. It takes no memory.

    A Feistel network permutes the next power of four; whatever lands outside the range is sent through again.
    """
    half = max(3, ((size - 1).bit_length() + 1) // 2)  # narrower halves mix poorly
    values, keys = indices.astype(np.uint64), np.broadcast_to(keys, indices.shape)
    waiting = np.arange(len(values))
    while len(waiting):
        left, right = np.divmod(values[waiting], np.uint64(2**half))
        for turn in range(4):
            left, right = right, left ^ (hashed(keys[waiting] ^ (right << 2 | turn)) >> (64 - half))
        values[waiting] = left << half | right
        waiting = waiting[values[waiting] >= size]
    return values.astype(np.int64)


def interleave(rows: np.ndarray, weights: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its source and how many rows that source gave before. Every stretch has the weights' shares."""
    sources, counts = np.full(len(rows), len(weights) - 1), rows.copy()
    undecided = np.ones(len(rows), bool)
    for source in range(len(weights) - 1):
        share = round(weights[source] / sum(weights[source:]) * _MIXTURE_RESOLUTION)
        given = counts * share // _MIXTURE_RESOLUTION
        taken = undecided & ((counts + 1) * share // _MIXTURE_RESOLUTION > given)
        counts = np.where(taken, given, counts - given * undecided)
        sources[taken], undecided[taken] = source, False
    return sources, counts


@dataclasses.dataclass(frozen=True)
class Windows:
    """A batch of sequences from one corpus: where each starts, and its own random numbers for this epoch."""

    stream: Stream
    starts_B: np.ndarray
    keys_B: np.ndarray
    step: int | None = None  # how many updates came before their batch; None in validation
    progress: float = 1.0  # the share of the run's steps that came before; 1 in validation

    @classmethod
    def numbered(cls, stream: Stream, stride: int, counts_B: np.ndarray, seed: int, purpose: str) -> "Windows":
        """The `counts_B`-th rows drawn from a stream. Each epoch takes every window once, in an order of its own."""
        size = window_count(stream, stride)
        epochs_B, places_B = np.divmod(counts_B, size)
        indices_B = shuffled(places_B, size, hashed(seed, purpose, "order", epochs_B))
        return cls(stream, indices_B * stride, hashed(seed, purpose, "row", epochs_B, indices_B))

    def read(self, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids and flags, each [B, length], and how many of each row's tokens are real."""
        lengths_B = np.minimum(length, len(self.stream) - self.starts_B).astype(np.int32)
        return *self.stream.read(self.starts_B, length), lengths_B

    def uniform(self, purpose: str, count: int | None = None) -> np.ndarray:
        """Draws from [0, 1), one for each row or `count` for each. A larger count only adds draws."""
        keys_B = hashed(self.keys_B, purpose)
        bits = keys_B if count is None else hashed(keys_B[:, None] + np.arange(count, dtype=np.uint64))
        return (bits >> 11).view(np.int64) * 2.0**-53


def window_count(stream: Stream, stride: int) -> int:
    return -(-(len(stream) - 1) // stride)  # the last token, an end token, begins no window
