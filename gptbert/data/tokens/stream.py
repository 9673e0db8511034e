"""A part of a token cache seen as one run of tokens, and the split into a training and a held-out part."""

import bisect

import numpy as np

from gptbert.data.tokens.cache import TokenCache
from gptbert.errors import require

_MANY_DOCUMENTS = 100
_MOST_RANGES = 1024
_MOST_TAILS = 100_000


class Stream:
    def __init__(self, cache: TokenCache, ranges: np.ndarray | None = None, documents: int | None = None) -> None:
        """`ranges` is [N, 2]: ascending starts and stops in the cache. Left out, the stream is all of it."""
        ranges = np.array([[0, cache.tokens]]) if ranges is None else ranges
        self.cache, self.documents = cache, cache.documents if documents is None else documents
        self._starts, self._stops = ranges[ranges[:, 1] > ranges[:, 0]].T
        self._offsets = np.cumsum([0, *(self._stops - self._starts)])
        self._as_lists = self._offsets.tolist(), self._starts.tolist()  # quicker to index one at a time

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def read(self, starts_B: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and flags, each [B, length]; zeros past the end of the stream."""
        size, (offsets, origins) = self.cache.dtype.itemsize, self._as_lists
        raw = np.zeros((len(starts_B), length * size), np.uint8)
        wanted = []
        for out, start in zip(raw, starts_B.tolist(), strict=True):
            while len(out) and start < offsets[-1]:
                index = bisect.bisect_right(offsets, start) - 1
                count = min(len(out) // size, offsets[index + 1] - start)
                wanted.append((out[: count * size], origins[index] + start - offsets[index]))
                out, start = out[count * size :], start + count
        self.cache.read_into(wanted)
        records = raw.view(self.cache.dtype)
        return records["id"].astype(np.int32), records["flags"].copy()

    def document_around(self, positions_B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, where its document starts and where that document's end token is."""
        index = np.searchsorted(self._offsets, positions_B, "right") - 1
        documents = self.cache.documents_at(self._starts[index] + positions_B - self._offsets[index])
        starts, stops = (self._from_cache(self.cache.document_starts(each)) for each in (documents, documents + 1))
        return starts, stops - 1

    def _from_cache(self, positions: np.ndarray) -> np.ndarray:
        index = np.maximum(np.searchsorted(self._starts, positions, "right") - 1, 0)
        return self._offsets[index] + np.clip(positions, self._starts[index], self._stops[index]) - self._starts[index]


def hold_out(cache: TokenCache, share: float, name: str = "The corpus") -> tuple[Stream, Stream]:
    """Whole documents, evenly spaced; or the tail of each, if they are few or very unequal. No seed is involved."""
    train, held = (_by_document if cache.documents >= _MANY_DOCUMENTS else _by_tail)(cache, share)
    if len(held) > 2 * share * cache.tokens and cache.documents <= _MOST_TAILS:
        tails = _by_tail(cache, share)
        train, held = tails if len(tails[1]) else (train, held)
    require(len(held), f"{name} is too small to hold out {share} of it; give more text, or set holdout to 0.")
    require(
        len(held) / cache.tokens < 3 * share + 0.05,
        f"{name} has documents so unequal that holding out {share} of them takes {len(held) / cache.tokens:.0%} of the "
        "text. Give --weights, so that each source is split on its own; or --documents paragraph; or --validation.",
    )
    return train, held


def _by_document(cache: TokenCache, share: float) -> tuple[Stream, Stream]:
    held = max(2, round(share * cache.documents))
    steps = np.arange(min(held, _MOST_RANGES) + 1)
    edges, counts = steps * cache.documents // steps[-1], np.diff(steps * held // steps[-1])
    starts, stops = cache.document_starts(edges[:-1]), cache.document_starts(edges[1:])
    cuts = cache.document_starts(np.maximum(edges[1:] - counts, edges[:-1]))
    train = Stream(cache, np.stack([starts, cuts], 1), cache.documents - held)
    return train, Stream(cache, np.stack([cuts, stops], 1), held)


def _by_tail(cache: TokenCache, share: float) -> tuple[Stream, Stream]:
    edges = cache.document_starts(np.arange(cache.documents + 1))
    starts, stops = edges[:-1], edges[1:]
    tails = (share * (stops - 1 - starts)).astype(np.int64)
    cuts = stops - 1 - tails
    heads_and_ends = np.stack([starts, cuts, stops - 1, stops], 1).reshape(-1, 2)  # both parts keep the end token
    return Stream(cache, heads_and_ends), Stream(cache, np.stack([cuts, stops], 1)[tails > 0], int((tails > 0).sum()))
