"""Notes and progress bars, all on standard error."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_OF_SILENCE = 8.0

_recording: list[tuple[list[str], Collection[str]]] = []
_activities: list[Callable[[], str | None]] = []  # each gives the line to print; the last is the present one
_last_line = time.monotonic()


def note(message: str) -> None:
    for notes, _ in _recording:
        notes.append(message)
    if not any(message in unprinted for _, unprinted in _recording):
        _print(message)


def _print(message: str) -> None:
    global _last_line
    _last_line = time.monotonic()
    _console.print(message)


@contextmanager
def recorded_notes(unprinted: Collection[str] = ()) -> Iterator[list[str]]:
    _recording.append(([], unprinted))
    try:
        yield _recording[-1][0]
    finally:
        _recording.pop()


@contextmanager
def working(title: str) -> Iterator[None]:
    """Says what is being done whenever nothing else has been printed for some seconds."""
    start = time.monotonic()
    with _announcing(lambda: f"{title} ({time.monotonic() - start:.0f} s so far)"):
        yield


@contextmanager
def _announcing(line: Callable[[], str | None]) -> Iterator[None]:
    """From a thread, since one call, such as compiling, may take minutes."""
    global _last_line
    ended = threading.Event()

    def announce() -> None:
        while not ended.wait(_SECONDS_OF_SILENCE / 16):
            if time.monotonic() - _last_line > _SECONDS_OF_SILENCE and (text := next(reversed(_activities), str)()):
                _print(text)

    thread = None if _activities else threading.Thread(target=announce, daemon=True)
    _activities.append(line)
    if thread:
        _last_line = time.monotonic()
        thread.start()
    try:
        yield
    finally:
        if thread:
            ended.set()
            thread.join()
        _activities.remove(line)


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

    def line() -> str | None:
        status, left = bar.tasks[0].fields["status"] or "starting", bar.tasks[0].time_remaining
        ending = "" if left is None else f", {left // 60:.0f}:{left % 60:02.0f} left"
        return f"{title}: {status}{ending}" if bar.disable and not hidden else None

    with bar, _announcing(line):
        yield lambda done, status: bar.update(task, completed=done, status=status)
