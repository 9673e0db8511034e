"""The bytes of a token cache, from a disk or a bucket, in blocks that are checked before they are used."""

import collections
import functools
import hashlib
import json
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow

from gptbert.data.tokens.layout import MANIFEST
from gptbert.errors import UsageError
from gptbert.store import remote
from gptbert.store.files import local_cache_root, size_and_version, write_whole

Key = tuple[int, int]  # a file's number, and that of a block in it

_MOST_MAPPED = 8192  # Linux allows a process 65,530 mappings
_WORTH_REMEMBERING = 2**20  # bytes; a smaller file is checked again sooner than its record is read
_FREE_DISK = 2**33  # bytes that are left for everything else


class File(NamedTuple):
    path: Path
    size: int
    block_bytes: int
    matches: Callable[[int, memoryview], bool]  # whether that block has this content

    def span(self, block: int) -> tuple[int, int]:
        return block * self.block_bytes, min(self.size, (block + 1) * self.block_bytes)

    def checked(self, block: int, content: memoryview) -> memoryview:
        start, stop = self.span(block)
        if len(content) != stop - start or not self.matches(block, content):
            raise damaged(self.path, "does not match its checksum")
        return content


def damaged(path: Path, fault: str) -> UsageError:
    return UsageError(
        f"The token cache is damaged: {path} {fault}. Restore it from a copy. Or delete it and the {MANIFEST} beside "
        "it, and a run on the original data makes it again."
    )


def _mapped(path: Path | str) -> memoryview:
    """Python's own mmap would keep a file open for each mapping, and a process may have only about 1,000."""
    with pyarrow.memory_map(str(path)) as file:
        return memoryview(file.read_buffer()).cast("B")


class OnDisk:
    """Maps the files. One that was found whole is not checked again until it changes."""

    def __init__(self, file_of: Callable[[int], File]) -> None:
        self._file_of = file_of
        self._unchecked: dict[int, tuple[set[int], bytes]] = {}  # a file's blocks, and its version when they began
        self._whole = functools.lru_cache(_MOST_MAPPED)(self._map)
        self._block = functools.lru_cache(_MOST_MAPPED)(self._slice)

    def get(self, keys: Collection[Key]) -> dict[Key, memoryview]:
        return {key: self._block(key) for key in keys}

    def _map(self, number: int) -> memoryview:
        file = self._file_of(number)
        try:
            if number not in self._unchecked:
                version = json.dumps(size_and_version(file.path)).encode()
                blocks = range(0 if _was_whole(file, version) else -(-file.size // file.block_bytes))
                self._unchecked[number] = set(blocks), version
            return _mapped(file.path) if file.size else memoryview(b"")
        except FileNotFoundError as error:
            raise UsageError(
                f"{file.path} of the token cache was deleted while it was in use; run the same command again."
            ) from error

    def _slice(self, key: Key) -> memoryview:
        number, block = key
        file, whole = self._file_of(number), self._whole(number)
        content, (unchecked, version) = whole[slice(*file.span(block))], self._unchecked[number]
        if block in unchecked:
            file.checked(block, content)
            unchecked.discard(block)
            if not unchecked and file.size >= _WORTH_REMEMBERING:
                with suppress(OSError):  # a full or read-only cache costs only time
                    write_whole(_record_of_check(file), version, tidy=False)
        return content


def _record_of_check(file: File) -> Path:
    return local_cache_root() / "checked" / hashlib.sha256(bytes(file.path.absolute())).hexdigest()[:16]


def _was_whole(file: File, version: bytes) -> bool:
    with suppress(OSError):
        return file.size >= _WORTH_REMEMBERING and _record_of_check(file).read_bytes() == version
    return False


class LocalCopy:
    """Keeps the blocks of a bucket that were used last, up to `capacity` bytes."""

    def __init__(self, file_of: Callable[[int], File], capacity: int) -> None:
        self._file_of, self.capacity, self._held_bytes = file_of, capacity, 0
        self._held: collections.OrderedDict[Key, tuple[Future[memoryview], int]] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._now, self._later = ThreadPoolExecutor(16), ThreadPoolExecutor(4)  # a batch never queues behind a guess

    def get(self, keys: Collection[Key]) -> dict[Key, memoryview]:
        return {key: future.result() for key, future in self._started(keys, self._now).items()}

    def prefetch(self, keys: Iterable[Key]) -> None:
        self._started(keys, self._later)

    def _started(self, keys: Iterable[Key], pool: ThreadPoolExecutor) -> dict[Key, Future[memoryview]]:
        started = {}
        with self._lock:
            for key in keys:
                if key not in self._held:
                    start, stop = self._file_of(key[0]).span(key[1])
                    self._held[key] = pool.submit(self._fetch, key), stop - start
                    self._held_bytes += stop - start
                elif pool is self._now and _must_ask_again(self._held[key][0]):
                    self._held[key] = pool.submit(self._fetch, key), self._held[key][1]
                self._held.move_to_end(key)
                started[key] = self._held[key][0]
            while self._held_bytes > self.capacity:
                self._held_bytes -= self._held.popitem(last=False)[1][1]
        return started

    def _fetch(self, key: Key) -> memoryview:
        file = self._file_of(key[0])
        try:
            content = remote.read_range(file.path, *file.span(key[1]))
        except FileNotFoundError as error:
            raise damaged(file.path, "is missing") from error
        return _on_disk_if_room(file.checked(key[1], memoryview(content)))


def _must_ask_again(future: Future[memoryview]) -> bool:
    return future.done() and future.exception() is not None


def _on_disk_if_room(content: memoryview) -> memoryview:
    """The file has no name once it is mapped, so its space is freed with the last view of it, and after a kill."""
    with suppress(OSError):
        (folder := local_cache_root()).mkdir(parents=True, exist_ok=True)
        if content and shutil.disk_usage(folder).free > _FREE_DISK:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".block-") as file:
                file.write(content)
                file.flush()
                return _mapped(file.name)
    return content
