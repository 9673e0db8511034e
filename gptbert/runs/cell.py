"""The cell of a sweep that is running now, if there is one."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Seen:
    """The scores of a run, with its folder, or of an evaluation, with what it was asked."""

    metrics: dict[str, float]
    details: dict[str, Any]
    run: Path | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # of an evaluation


@dataclasses.dataclass(frozen=True)
class RunningCell:
    folder: Path
    seen: list[Seen] = dataclasses.field(default_factory=list)
    checkpoints_read: list[Path] = dataclasses.field(default_factory=list)  # the folders of their runs


_running: ContextVar[RunningCell | None] = ContextVar("cell", default=None)


@contextmanager
def running(cell: RunningCell) -> Iterator[None]:
    token = _running.set(cell)
    try:
        yield
    finally:
        _running.reset(token)


def running_cell() -> RunningCell | None:
    return _running.get()


def in_sweep() -> bool:
    return running_cell() is not None


def saw_checkpoint(run: Path) -> None:
    """The trial will read it again at its next call, so the sweep must not delete it."""
    if cell := running_cell():
        cell.checkpoints_read.append(run)


def saw_result(result: Any) -> None:
    """Takes a run's final `Result`. The model is not kept, so that its memory is freed."""
    if cell := running_cell():
        cell.seen.append(Seen(result.metrics, result.details, result.out))
