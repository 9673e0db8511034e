"""Order and randomness as pure functions, so that any row of any step can be had without the ones before it."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from gptbert.data.tokens.stream import Stream

_MIXTURE_RESOLUTION = 2**20
_LANES = 256
_PIECE_TOKENS = 2**20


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
    for source, share in enumerate(_shares(weights)[:-1]):
        given = counts * share // _MIXTURE_RESOLUTION
        taken = undecided & ((counts + 1) * share // _MIXTURE_RESOLUTION > given)
        counts = np.where(taken, given, counts - given * undecided)
        sources[taken], undecided[taken] = source, False
    return sources, counts


def rows_given(rows: int, weights: Sequence[float]) -> np.ndarray:
    """How many of the first `rows` each source gives in `interleave`."""
    given: list[int] = []
    for share in _shares(weights):
        given.append((rows - sum(given)) * share // _MIXTURE_RESOLUTION)
    return np.array(given)


def _shares(weights: Sequence[float]) -> list[int]:
    """Each source's share of the rows that the sources before it leave."""
    return [round(weight / sum(weights[source:]) * _MIXTURE_RESOLUTION) for source, weight in enumerate(weights)]


@dataclasses.dataclass(frozen=True)
class _Lanes:
    """The order of a large corpus, which needs only a small part of it at a time.

    The windows are divided into lanes of equal length, and each lane into pieces. An epoch goes through rounds. A round
    takes one piece of every lane, drawn at random, and shuffles all their windows together. So each part of the corpus
    has its share of every round, however the corpus is sorted. The last round also takes what is left of each lane.
    """

    size: int  # in windows, as is `piece`
    piece: int
    keys: Callable[..., np.ndarray]

    @property
    def _rounds(self) -> int:
        return max(1, self.size // (_LANES * self.piece))

    def _round_of(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The round, the place within it, and its number of windows."""
        full = _LANES * self.piece
        rounds = np.minimum(places // full, self._rounds - 1)
        return rounds, places - rounds * full, np.where(rounds < self._rounds - 1, full, self.size - rounds * full)

    def _window(self, epochs: np.ndarray, rounds: np.ndarray, lanes: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """The window that is `depths` into the piece that this round takes from this lane."""
        shortest, longer = divmod(self.size, _LANES)
        lengths, pieces, early = shortest + (lanes < longer), rounds.copy(), rounds < self._rounds - 1
        pieces[early] = shuffled(rounds[early], self._rounds - 1, self.keys("pieces", epochs, lanes)[early])
        turned = (self.keys("turn", epochs, lanes) >> 1).astype(np.int64) % lengths  # each epoch cuts other pieces
        return lanes * shortest + np.minimum(lanes, longer) + (turned + pieces * self.piece + depths) % lengths

    def at(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        rounds, within, sizes = self._round_of(places)
        for size in np.unique(sizes).tolist():
            same = sizes == size
            within[same] = shuffled(within[same], size, self.keys("round", epochs, rounds)[same])
        return self._window(epochs, rounds, within % _LANES, within // _LANES)

    def beside(self, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """For each place, a random window of its round."""
        rounds, _, sizes = self._round_of(places)
        within = (self.keys("beside", epochs, places) >> 1).astype(np.int64) % sizes
        return self._window(epochs, rounds, within % _LANES, within // _LANES)

    def coming(self, count: int) -> np.ndarray:
        """Windows spread over the next round's pieces: none until this round is half over, and then lane by lane."""
        _, (within,), (size,) = self._round_of(np.array([count % self.size]))
        epoch, place = divmod(count - within + size, self.size)
        (following,), _, (size_of_next,) = self._round_of(np.array([place]))
        ready = np.clip(int(_LANES * 3 * (within / size - 0.5)), 0, min(_LANES, self.size))
        depths = np.linspace(-1, size_of_next // _LANES + 3, 17).astype(np.int64)  # a pair reads past its window
        lanes = np.repeat(np.arange(ready), len(depths))
        return self._window(np.full_like(lanes, epoch), np.full_like(lanes, following), lanes, np.tile(depths, ready))


@dataclasses.dataclass(frozen=True)
class Windows:
    """A batch of sequences from one corpus: where each starts, and its own random numbers for this epoch."""

    stream: Stream
    starts_B: np.ndarray
    keys_B: np.ndarray
    step: int | None = None  # how many updates came before their batch; None in validation
    progress: float = 1.0  # the share of the run's steps that came before; 1 in validation
    _nearby_B: np.ndarray | None = None  # in a large corpus, a random position for each row that is cheap to read

    @classmethod
    def numbered(
        cls, stream: Stream, stride: int, counts_B: np.ndarray, seed: int, purpose: str, *, few: bool = False
    ) -> "Windows":
        """The `counts_B`-th rows drawn from a stream. Each epoch takes every window once, in an order of its own."""
        size = window_count(stream, stride)
        epochs_B, places_B = np.divmod(counts_B, size)
        keys, nearby_B = functools.partial(hashed, seed, purpose), None
        if stream.cache.is_large:
            # If only the first few rows will be read, short pieces put them in fewer blocks of the cache.
            lanes = _Lanes(size, max(1, _PIECE_TOKENS // (16 if few else 1) // stride), keys)
            indices_B, nearby_B = lanes.at(epochs_B, places_B), lanes.beside(epochs_B, places_B) * stride
            if stream.cache.prefetches and not few:
                stream.prefetch(lanes.coming(int(counts_B.max())) * stride)
        else:
            indices_B = shuffled(places_B, size, keys("order", epochs_B))
        return cls(stream, indices_B * stride, keys("row", epochs_B, indices_B), _nearby_B=nearby_B)

    def outside(self, starts_B: np.ndarray, stops_B: np.ndarray, draws_B: np.ndarray) -> np.ndarray:
        """For each row, a random position of the stream that is not from its start up to its stop."""
        sizes_B = stops_B - starts_B
        anywhere_B = (draws_B * (len(self.stream) - sizes_B)).astype(int)
        anywhere_B += sizes_B * (anywhere_B >= starts_B)
        if self._nearby_B is None:
            return anywhere_B
        return np.where((self._nearby_B < starts_B) | (self._nearby_B >= stops_B), self._nearby_B, anywhere_B)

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
