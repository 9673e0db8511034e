"""Processing any number of inputs one chunk at a time, and writing each chunk's outputs at once."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from gptbert.data.datasets.examples import Example
from gptbert.devices import hosts
from gptbert.store.files import whole_file

CHUNK_EXAMPLES = 8192
_CHUNK_CHARACTERS = 2**21


def chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk: list[Example] = []
    characters = 0
    for example in examples:
        chunk.append(example)
        characters += sum(map(len, example.texts))
        if len(chunk) == CHUNK_EXAMPLES or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def with_neighbours(parts: Iterator[list[Example]], count: int) -> Iterator[tuple[list[Example], slice]]:
    """Each chunk with up to `count` examples before and after it, and the slice that selects the chunk itself."""
    before: list[Example] = []
    waiting: list[list[Example]] = []
    while True:
        while not waiting or sum(map(len, waiting[1:])) < count:
            if (part := next(parts, None)) is None:
                break
            waiting.append(part)
        if not waiting:
            return
        own = waiting.pop(0)
        yield (
            [*before, *own, *itertools.islice(itertools.chain(*waiting), count)],
            slice(len(before), len(before) + len(own)),
        )
        before = [*before, *own][-count:] if count else []


@contextmanager
def _leaders_file(path: Path) -> Iterator[Callable[[Callable[[IO[bytes]], Any]], None]]:
    """Yields a function that lets the leading host write. The file appears only once it is complete."""
    with ExitStack() as stack:
        opened: list[IO[bytes]] = []
        hosts.by_leader(lambda: opened.append(stack.enter_context(whole_file(path))))

        def write(action: Callable[[IO[bytes]], Any]) -> None:
            action(opened[0])

        yield lambda action: hosts.by_leader(write, action)
        hosts.by_leader(stack.close)


def write_records(path: Path, parts: Iterable[list[dict[str, Any]]]) -> int:
    """Writes the records as JSON Lines, and returns their number."""
    count = 0
    with _leaders_file(path) as write:
        for records in parts:
            lines = [(json.dumps(record, ensure_ascii=False, default=str) + "\n").encode() for record in records]
            write(lambda file: file.writelines(lines))  # noqa: B023
            count += len(records)
    return count


def write_vectors(path: Path, parts: Iterable[np.ndarray]) -> tuple[int, int]:
    """Writes one .npy array and returns its shape. NumPy's header has room for the number of rows to grow."""
    rows = width = 0

    def append(file: IO[bytes]) -> None:
        file.seek(0)
        header = {"descr": np.lib.format.dtype_to_descr(vectors.dtype), "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(vectors.tobytes())

    with _leaders_file(path) as write:
        for vectors in parts:
            rows, width = rows + len(vectors), vectors.shape[1]
            write(append)
    return rows, width
