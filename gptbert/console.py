"""Notes and progress bars, all on standard error."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 15


def note(message: str) -> None:
    _console.print(message)


note_once = functools.cache(note)


@contextmanager
def quiet() -> Iterator[None]:
    before, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = before


@contextmanager
def progress(
    title: str, total: float | None, done: int = 0, *, transient: bool = False, hidden: bool = False
) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(done, status)`: a live bar on a terminal, an occasional line in a log file."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=_console,
        disable=hidden or not _console.is_terminal,
        transient=transient,
        redirect_stdout=False,
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    last_line = time.monotonic()

    def update(done: float, status: str) -> None:
        nonlocal last_line
        bar.update(task, completed=done, status=status)
        if bar.disable and not hidden and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line, left = time.monotonic(), bar.tasks[0].time_remaining
            note(f"{title}: {status}" + ("" if left is None else f", {left // 60:.0f}:{left % 60:02.0f} left"))

    with bar:
        yield update
