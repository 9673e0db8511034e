"""What a sweep's cell reads and trains, so that the sweep can tell later whether its result still holds."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptbert.store.files import size_and_version
from gptbert.store.hub_data import is_on_hub
from gptbert.store.records import digest


@dataclasses.dataclass
class Dependencies:
    files: dict[str, str] = dataclasses.field(default_factory=dict)  # each one's version when it was first read
    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # folders and globs, and what they held
    runs: list[str] = dataclasses.field(default_factory=list)
    collapsed: list[float] = dataclasses.field(default_factory=list)  # scores of models that predict a single class
    defaults_by_name: bool = False  # as the first release chose them, for an arm that it began


_present: list[Dependencies] = []
_watchers: list[set[Path]] = []


@contextmanager
def tracking(defaults_by_name: bool = False) -> Iterator[Dependencies]:
    _present.append(Dependencies(defaults_by_name=defaults_by_name))
    try:
        yield _present[-1]
    finally:
        _present.pop()


@contextmanager
def watching(opened: set[Path]) -> Iterator[None]:
    """Adds the files that are read to `opened`, and not to that of an outer call."""
    _watchers.append(opened)
    try:
        yield
    finally:
        _watchers.pop()


def in_sweep() -> bool:
    return bool(_present)


def cell_chooses_by_name() -> bool:
    return any(each.defaults_by_name for each in _present)


def version_of(file: Path) -> str | None:
    """A file on the Hub needs none, as its path names a commit."""
    return digest(size_and_version(file)) if not is_on_hub(file) and file.is_file() else None


def saw_files(files: Collection[Path]) -> None:
    for opened in _watchers[-1:]:
        opened.update(files)
    for file in files if _present else ():
        if str(file) not in _present[-1].files and (version := version_of(file)):
            _present[-1].files[str(file)] = version


def saw_source(source: Path, files: list[Path]) -> None:
    for dependencies in _present[-1:]:
        dependencies.sources.setdefault(str(source), digest(files))
    saw_files(files)


def saw_result(folder: Path, metrics: Mapping[str, float], details: Mapping[str, Any]) -> None:
    for dependencies in _present[-1:]:
        dependencies.runs += {str(folder)} - set(dependencies.runs)
    saw_files([folder / "result.json"])
    saw_scores(metrics, details)


def saw_scores(metrics: Mapping[str, float], details: Mapping[str, Any]) -> None:
    for dependencies in _present[-1:]:
        dependencies.collapsed += [metrics[name] for name in collapsed_metrics(metrics, details)]


def collapsed_metrics(metrics: Mapping[str, float], details: Mapping[str, Any]) -> list[str]:
    """Those of a set, dev or test, on which the model predicts a single class."""
    of_test = details["test"] if isinstance(details.get("test"), Mapping) else details
    return [name for name in metrics if (of_test if name.startswith("test_") else details).get("collapsed")]
