"""A part of a token cache seen as one run of tokens."""

import bisect

import numpy as np

from gptbert.data.tokens.cache import TokenCache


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
        for out, start in zip((row.data for row in raw), starts_B.tolist(), strict=True):
            while out and start < offsets[-1]:
                index = bisect.bisect_right(offsets, start) - 1
                count = min(len(out) // size, offsets[index + 1] - start)
                wanted.append((out[: count * size], origins[index] + start - offsets[index]))
                out, start = out[count * size :], start + count
        self.cache.read_into(wanted)
        ids, flags = self.cache.ids_and_flags(raw)
        flags[np.arange(length) >= (len(self) - starts_B)[:, None]] = 0  # the end token's id may be 0
        return ids, flags

    def prefetch(self, positions: np.ndarray) -> None:
        self.cache.prefetch(self._in_cache(positions))

    def document_around(self, positions_B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, where its document starts and where that document's end token is."""
        documents = self.cache.documents_at(self._in_cache(positions_B))
        starts, stops = (self._from_cache(self.cache.document_starts(each)) for each in (documents, documents + 1))
        return starts, stops - 1

    def _in_cache(self, positions: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self._offsets, positions, "right") - 1
        return self._starts[index] + positions - self._offsets[index]

    def _from_cache(self, positions: np.ndarray) -> np.ndarray:
        index = np.maximum(np.searchsorted(self._starts, positions, "right") - 1, 0)
        return self._offsets[index] + np.clip(positions, self._starts[index], self._stops[index]) - self._starts[index]
