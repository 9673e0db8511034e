"""What a sweep's cell reads and trains, so that the sweep can tell later whether its result still holds."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@dataclasses.dataclass
class Witness:
    files: set[str] = dataclasses.field(default_factory=set)
    sources: set[str] = dataclasses.field(default_factory=set)  # folders and globs, which may gain files
    runs: list[str] = dataclasses.field(default_factory=list)


_present: list[Witness] = []


@contextmanager
def witnessed() -> Iterator[Witness]:
    _present.append(Witness())
    try:
        yield _present[-1]
    finally:
        _present.pop()


def in_sweep() -> bool:
    return bool(_present)


def saw_files(files: Iterable[Path]) -> None:
    if _present:
        names = list(map(str, files))
        for witness in _present:
            witness.files.update(names)


def saw_source(source: Path) -> None:
    for witness in _present:
        witness.sources.add(str(source))


def saw_run(folder: Path) -> None:
    for witness in _present:
        witness.runs += {str(folder)} - set(witness.runs)
