"""Forwards to runs/cell.py, and tells the encoding cache which files were read."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_watchers: list[set[Path]] = []
_cell = importlib.import_module("gptbert.runs.cell")
in_sweep = _cell.in_sweep


@contextmanager
def watching(opened: set[Path]) -> Iterator[None]:
    """Adds the files that are read to `opened`, and not to that of an outer call."""
    _watchers.append(opened)
    try:
        yield
    finally:
        _watchers.pop()


def cell_chooses_by_name() -> bool:
    return False


def saw_files(files: Collection[Path]) -> None:
    for opened in _watchers[-1:]:
        opened.update(files)


def saw_result(folder: Path, metrics: Mapping[str, float], details: Mapping[str, Any]) -> None:
    _cell.saw_result(SimpleNamespace(out=folder, metrics=metrics, details=details))


def saw_scores(metrics: Mapping[str, float], details: Mapping[str, Any]) -> None:
    if cell := _cell.running_cell():
        saw_result(cell.seen[-1].run, metrics, details)
