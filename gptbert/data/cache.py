"""Reading the token cache: immutable shards, and a manifest that is written last.

`N.tokens` is an array of (id, flags) records and `N.ends` holds, as little-endian int64, the position in the shard
after each document's end token. Neither has a header, so any part can be read by byte range.
"""

import bisect
import functools
from pathlib import Path

import numpy as np

from gptbert.errors import require
from gptbert.store.files import read_versioned

MANIFEST = "manifest.json"

# Flags: the token begins a word; it begins a sentence; it is the end token that follows every document.
WORD, SENTENCE, END = 1, 2, 4


def token_dtype(id_bytes: int) -> np.dtype:
    return np.dtype([("id", f"<u{id_bytes}"), ("flags", "u1")])


def shard_file(folder: Path, shard: int, ending: str) -> Path:
    return folder / f"{shard:06d}.{ending}"


class TokenCache:
    def __init__(self, folder: Path) -> None:
        manifest = read_versioned(folder / MANIFEST, "token cache")
        shards = manifest["shards"]
        self.folder, self.dtype = folder, token_dtype(manifest["id_bytes"])
        self.fingerprint: str = manifest["fingerprint"]  # of the contents
        self._first_tokens = np.cumsum([0] + [shard["tokens"] for shard in shards]).tolist()
        self._first_documents = np.cumsum([0] + [shard["documents"] for shard in shards])
        self.tokens, self.documents = int(self._first_tokens[-1]), int(self._first_documents[-1])
        for index, shard in enumerate(shards):
            for ending, size in (("tokens", shard["tokens"] * self.dtype.itemsize), ("ends", shard["documents"] * 8)):
                path = shard_file(folder, index, ending)
                require(
                    path.exists() and path.stat().st_size == size,
                    f"The token cache is damaged: {path} should be {size:,} bytes. Delete {folder} to have it rebuilt.",
                )
        self._bytes = functools.lru_cache(maxsize=128)(self._map)  # each mapping holds a file open

    def _map(self, shard: int, ending: str) -> np.ndarray:
        path = shard_file(self.folder, shard, ending)
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.zeros(0, np.uint8)

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fills `out`, an array of bytes, with the records from token `start` on."""
        size = self.dtype.itemsize
        while len(out):
            shard = bisect.bisect_right(self._first_tokens, start) - 1
            offset = (start - self._first_tokens[shard]) * size
            part = self._bytes(shard, "tokens")[offset : offset + len(out)]
            out[: len(part)] = part
            out, start = out[len(part) :], start + len(part) // size

    def document_starts(self, documents: np.ndarray) -> np.ndarray:
        """The first position of each of these documents. One past the last document gives the end of the cache."""
        starts = np.zeros(len(documents), np.int64)
        shards = np.searchsorted(self._first_documents, documents - 1, "right") - 1  # where the one before ends
        for shard in np.unique(shards[documents > 0]).tolist():
            ends = self._bytes(shard, "ends").view("<i8")[documents[shards == shard] - 1 - self._first_documents[shard]]
            starts[shards == shard] = self._first_tokens[shard] + ends
        return starts

    def documents_at(self, positions: np.ndarray) -> np.ndarray:
        documents = np.zeros(len(positions), np.int64)
        shards = np.searchsorted(self._first_tokens, positions, "right") - 1
        for shard in np.unique(shards).tolist():
            within = positions[shards == shard] - self._first_tokens[shard]
            ended = np.searchsorted(self._bytes(shard, "ends").view("<i8"), within, "right")
            documents[shards == shard] = self._first_documents[shard] + ended
        return documents
