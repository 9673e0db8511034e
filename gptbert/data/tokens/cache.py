"""Reading the token cache: immutable shards, and a manifest that is written last.

`N.tokens` is an array of (id, flags) records and `N.ends` holds, as little-endian int64, the position in the shard
after each document's end token. Neither has a header, so any part can be read by byte range.
"""

import bisect
import functools
import shutil
from pathlib import Path

import numpy as np

from gptbert.console import note, progress
from gptbert.data.io.prefetch import map_ahead
from gptbert.errors import require
from gptbert.store import buckets
from gptbert.store.files import is_remote, local_cache_root, locked, read_versioned, write_whole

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
        sizes = {
            shard_file(folder, index, ending).name: size
            for index, shard in enumerate(shards)
            for ending, size in (("tokens", shard["tokens"] * self.dtype.itemsize), ("ends", shard["documents"] * 8))
        }
        found = _sizes_in(folder)
        for name, size in sizes.items():
            require(
                found.get(name) == size,
                f"The token cache is damaged: {folder / name} should be {size:,} bytes. "
                f"Delete {folder} to have it rebuilt.",
            )
        self._local, self._by_range = folder, False
        if is_remote(folder):
            self._local = local_cache_root() / "copies" / self.fingerprint
            self._by_range = not _copy_what_fits(folder, self._local, sizes)
        self._bytes = functools.lru_cache(maxsize=128)(self._map)  # each mapping holds a file open

    def _map(self, shard: int, ending: str) -> np.ndarray:
        path = shard_file(self._local, shard, ending)
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.zeros(0, np.uint8)

    def read_into(self, wanted: list[tuple[np.ndarray, int]]) -> None:
        """Fills each array of bytes with the records from its token on."""
        size, firsts, parts = self.dtype.itemsize, self._first_tokens, []
        for out, start in wanted:
            while len(out):
                shard = bisect.bisect_right(firsts, start) - 1
                length = min(len(out), (firsts[shard + 1] - start) * size)
                parts.append((out[:length], shard, (start - firsts[shard]) * size))
                out, start = out[length:], start + length // size
        if not (self._by_range and parts):
            for out, shard, offset in parts:
                out[:] = self._bytes(shard, "tokens")[offset : offset + len(out)]
            return
        ranges = [(shard_file(self.folder, shard, "tokens"), at, at + len(out)) for out, shard, at in parts]
        for (out, _, _), content in zip(parts, buckets.read_ranges(ranges), strict=True):
            out[:] = np.frombuffer(content, np.uint8)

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


def _sizes_in(folder: Path) -> dict[str, int]:
    if is_remote(folder):
        return buckets.sizes_in(folder)
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.suffix in (".tokens", ".ends")}


def _copy_what_fits(bucket: Path, local: Path, sizes: dict[str, int]) -> bool:
    """The documents' ends, and the tokens too if they take at most half of the free disk. Returns whether they do."""
    with locked(local):
        present = _sizes_in(local)
        missing = {name: size for name, size in sizes.items() if present.get(name) != size}
        fits = sum(missing.values()) <= shutil.disk_usage(local).free / 2
        if not fits:
            note(f"The token cache is too large for this disk, so each batch is read from {bucket}.")
        names = [name for name in missing if fits or name.endswith(".ends")]
        with progress("Fetching tokens", len(names), transient=True) as show:
            copies = map_ahead(lambda name: write_whole(local / name, (bucket / name).read_bytes()), names, 8)
            for done, _ in enumerate(copies, 1):
                show(done, f"{done:,} of {len(names):,} files")
    return fits
