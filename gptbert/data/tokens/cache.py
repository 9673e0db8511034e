"""Reading a token cache: its tokens by position, and where its documents begin."""

import bisect
import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.data.tokens.blocks import File, LocalCopy, OnDisk, damaged
from gptbert.data.tokens.layout import END, MANIFEST, crc, file_sizes, shard_name, token_dtype
from gptbert.store.files import as_described, is_remote, read_versioned, sizes_in

LARGE = 2**30  # tokens. A larger cache is shuffled a part at a time, so that no disk has to hold all of it.
_ENDS_KEPT = 1024  # files


class TokenCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with as_described(folder / MANIFEST):
            self._describe(read_versioned(folder / MANIFEST, "token cache"))
        self.is_large = self.tokens > LARGE
        self._file = functools.cache(self._described_file)
        self._blocks: OnDisk | LocalCopy
        if is_remote(folder):  # listing a large cache would take long, so there a file is missed when it is needed
            largest_ends = sorted(8 * shard["documents"] for shard in self._shards)[-_ENDS_KEPT:]
            self._blocks = LocalCopy(self._file, 3 * LARGE * self.dtype.itemsize // 2 + sum(largest_ends))
            return
        self._blocks, found = OnDisk(self._file), sizes_in(folder)
        for name, shard in zip(self._names, self._shards, strict=True):
            for file, size in file_sizes(name, shard, self.dtype).items():
                if found.get(file) != size:
                    raise damaged(folder / file, f"should be {size:,} bytes")

    def _describe(self, manifest: dict[str, Any]) -> None:
        self._shards = shards = manifest["shards"]
        self.fingerprint: str = manifest["fingerprint"]  # of the contents
        self.source: str = manifest["source"]
        self.file_marks: list[str] = manifest["files"]  # of what it was made from
        self.has_boundaries: bool = manifest["boundaries"]  # of words and sentences
        self.reading: dict[str, Any] | None = manifest["reading"]  # of the text; None if it was made from ids
        self.dtype, self._end = token_dtype(manifest["id_bytes"], self.has_boundaries), manifest["end"]
        self._first_tokens = np.cumsum([0] + [shard["tokens"] for shard in shards])
        self._first_documents = np.cumsum([0] + [shard["documents"] for shard in shards])
        self._first_bytes = (self._first_tokens * self.dtype.itemsize).tolist()  # a list is quicker to search once
        self.tokens, self.documents = int(self._first_tokens[-1]), int(self._first_documents[-1])
        counts, self._block_bytes = manifest["groups"], manifest["block_bytes"]
        self._names = manifest.get("names") or [
            shard_name(group, number) for group, count in enumerate(counts) for number in range(count)
        ]
        edges = np.cumsum([0, *counts])
        # Where each group of files begins, and where the last one ends.
        self.group_tokens, self.group_documents = self._first_tokens[edges], self._first_documents[edges]

    def _described_file(self, number: int) -> File:
        """Shard N's tokens are file 2N, and its ends are file 2N + 1."""
        shard = self._shards[number // 2]
        name, size = list(file_sizes(self._names[number // 2], shard, self.dtype).items())[number % 2]
        if number % 2:
            return File(self.folder / name, size, max(1, size), functools.partial(_ends_match, shard))
        return File(self.folder / name, size, self._block_bytes, functools.partial(_tokens_match, shard))

    def read_into(self, wanted: list[tuple[memoryview, int]]) -> None:
        """Fills each buffer with the records from its token on."""
        size, firsts, block_bytes, parts = self.dtype.itemsize, self._first_bytes, self._block_bytes, []
        for out, start in wanted:
            place = start * size
            while out:
                shard = bisect.bisect_right(firsts, place) - 1
                block, offset = divmod(place - firsts[shard], block_bytes)
                length = min(len(out), block_bytes - offset, firsts[shard + 1] - place)
                parts.append((out[:length], (2 * shard, block), offset))
                out, place = out[length:], place + length
        self._fill(parts)

    def _fill(self, parts: list[tuple[memoryview, tuple[int, int], int]]) -> None:
        """Each buffer, from a file's block and an offset in it."""
        blocks = self._blocks.get({key for _, key, _ in parts})
        for out, key, offset in parts:
            out[:] = blocks[key][offset : offset + len(out)]

    def ids_and_flags(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records = raw.view(self.dtype)
        ids = records["id"].astype(np.int32)
        return ids, records["flags"].copy() if self.has_boundaries else (ids == self._end) * np.uint8(END)

    @property
    def prefetches(self) -> bool:
        return isinstance(self._blocks, LocalCopy)

    def prefetch(self, positions: np.ndarray) -> None:
        """Starts to copy what holds these tokens from the bucket."""
        assert isinstance(self._blocks, LocalCopy)
        shards = np.searchsorted(self._first_tokens, positions, "right") - 1
        blocks = (positions - self._first_tokens[shards]) * self.dtype.itemsize // self._block_bytes
        keys = dict.fromkeys(zip((2 * shards).tolist(), blocks.tolist(), strict=True))
        self._blocks.prefetch([*keys, *{(number + 1, 0) for number, _ in keys if self.has_boundaries}])

    def document_starts(self, documents: np.ndarray) -> np.ndarray:
        """The first position of each of these documents. One past the last document gives the end of the cache."""
        starts, before = np.zeros(len(documents), np.int64), documents[documents > 0] - 1
        shards = np.searchsorted(self._first_documents, before, "right") - 1
        places = zip(self._ends_in(shards), (before - self._first_documents[shards]).tolist(), strict=True)
        starts[documents > 0] = self._first_tokens[shards] + [ends[index] for ends, index in places]
        return starts

    def documents_at(self, positions: np.ndarray) -> np.ndarray:
        shards = np.searchsorted(self._first_tokens, positions, "right") - 1
        ended = map(bisect.bisect_right, self._ends_in(shards), (positions - self._first_tokens[shards]).tolist())
        return self._first_documents[shards] + np.fromiter(ended, np.int64, len(positions))

    def _ends_in(self, shards: np.ndarray) -> list[memoryview]:
        keys = [(2 * shard + 1, 0) for shard in shards.tolist()]
        blocks = self._blocks.get(set(keys))
        return [blocks[key].cast("q") for key in keys]


def _tokens_match(shard: dict[str, Any], block: int, content: memoryview) -> bool:
    if "blocks" in shard:
        return crc(content) == shard["blocks"][8 * block : 8 * block + 8]
    return hashlib.sha256(content).hexdigest() == shard["sha256"]


def _ends_match(shard: dict[str, Any], block: int, content: memoryview) -> bool:
    if "ends" in shard:
        return crc(content) == shard["ends"]
    return bool((np.diff(np.frombuffer(content, "<i8"), prepend=0, append=shard["tokens"] + 1) > 0).all())
