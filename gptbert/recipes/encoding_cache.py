"""A cache of tokenised labelled files, keyed by a hash of the files and of the settings that affect the result.

Nothing here is needed to open a run: whatever is missing or damaged is computed again.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gptbert.console import note, recorded_notes
from gptbert.data.datasets.choice_sets import labels_beside
from gptbert.data.io.files import find_files, is_tfds, open_stored
from gptbert.data.io.source import Source
from gptbert.data.io.tfds import TfdsSource
from gptbert.errors import UsageError
from gptbert.runs.folder import versions
from gptbert.store.files import read_json, size_and_version, write_whole
from gptbert.store.records import digest
from gptbert.store.weights import read_tensors

_IN_RUN = "encoded.json"
_FEW = 10_000  # examples


class EncodingCache:
    """A run keeps its own copy of the small entries, so it is recognised on a machine whose cache is empty."""

    def __init__(self, root: Path, run: Path | None) -> None:
        self._folder, self._run = root / "examples", run
        self._of_run: dict[str, Any] = (run and _read(run / _IN_RUN)) or {}
        self._used: dict[str, Any] = {}
        self._hashes: dict[Path, tuple[Any, str]] = {}  # each file's version, and the hash that it had then
        self._versions = versions()
        self.repeated: list[str] = []  # notes of the entries that were found

    def key(self, sources: list[Source], *behind: Any) -> str | None:
        """None for examples in memory, and for the first few of a file, which take less time than its hash might."""
        if not all(source.locations and (source.limit or math.inf) > _FEW for source in sources):
            return None
        contents = [[(path, self._hash(path)) for path in _files(source)] for source in sources]
        return digest([contents, list(map(dataclasses.asdict, sources)), self._versions, *behind])

    def entry(self, key: str | None, compute: Callable[[], Any]) -> Any:
        """`compute()` as plain JSON. If it is found, the notes that computing it printed are printed again."""
        if key is None:
            return compute()
        if found := self._of_run.get(key) or _read(self._folder / f"{key}.json"):
            for message in found["notes"]:
                note(message)
            self.repeated += found["notes"]
        else:
            with recorded_notes(unprinted=self.repeated) as notes:
                found = {"value": compute(), "notes": notes}
            if not self._is_unchanged():
                return found["value"]
            self._write(f"{key}.json", json.dumps(found).encode())
        self._used[key] = found
        return found["value"]

    def arrays(self, name: str, checksum: str) -> dict[str, np.ndarray] | None:
        with suppress(UsageError):
            if checksum_of(arrays := read_tensors(self._folder / name)) == checksum:
                return arrays
        return None

    def keep_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> str:
        """Returns their checksum."""
        self._write(name, safetensors.numpy.save(arrays))
        return checksum_of(arrays)

    def copy_to_run(self) -> None:
        if self._run and self._used and self._used != self._of_run:
            write_whole(self._run / _IN_RUN, json.dumps(self._used).encode())

    def _hash(self, path: Path) -> str:
        if path not in self._hashes:
            try:
                with open_stored(path) as file:
                    self._hashes[path] = size_and_version(path), hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise UsageError(f"Cannot read {path} ({error}); check that the file is whole.") from error
        return self._hashes[path][1]

    def _is_unchanged(self) -> bool:
        """Not if a file changed while it was read."""
        return all(size_and_version(path) == version for path, (version, _) in self._hashes.items())

    def _write(self, name: str, content: bytes) -> None:
        with suppress(OSError):  # a full or read-only cache costs only time
            write_whole(self._folder / name, content)


def checksum_of(arrays: dict[str, Any]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(arrays):
        checksum.update(arrays[name].data)
    return checksum.hexdigest()[:16]


def _files(source: Source) -> Iterator[Path]:
    for location in source.locations:
        if is_tfds(location):
            yield from TfdsSource(location).files()
        else:
            yield from (found := find_files(location, any_format=True))
            yield from labels_beside(found)


def _read(path: Path) -> Any:
    with suppress(UsageError):
        return read_json(path)
