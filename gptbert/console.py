"""Notes and progress bars, all on standard error."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from gptbert.notebook import NotebookBar, in_notebook

# In a notebook Rich would make each line an HTML block, and the kernel's FORCE_COLOR would pass for a terminal.
_console = Console(
    stderr=True,
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    force_jupyter=False,
    force_terminal=False if in_notebook() else None,
)
_SECONDS_OF_SILENCE = 8.0

_recording: list[tuple[list[str], Collection[str]]] = []
_activities: list[Callable[[], str | None]] = []  # each gives the line to print; the last is the present one
_diverted: list[Callable[[str, str], None]] = []
_last_line = time.monotonic()


def note(message: str) -> None:
    for notes, _ in _recording:
        notes.append(message)
    if not any(message in unprinted for _, unprinted in _recording):
        _print(message)


def short_scores(metrics: Mapping[str, float], most: int = 8) -> str:
    """The first few metrics on one line, for a repr."""
    shown = [f"{name}={value:.4g}" for name, value in list(metrics.items())[:most]]
    return ", ".join(shown + [f"and {len(metrics) - most} more"] * (len(metrics) > most))


def _print(message: str, kind: str = "note") -> None:
    global _last_line
    _last_line = time.monotonic()
    if _diverted:
        _diverted[0](kind, message)
    else:
        _console.print(message)


def divert(send: Callable[[str, str], None]) -> None:
    """In a worker: each "note", and now and then a "status", is sent to the process that has the display."""
    _diverted[:], _console.quiet = [send], True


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
                _print(text, "status")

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
    """Yields `update(done, status)`: a live bar on a terminal or in a notebook, an occasional line in a log file."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=_console,
        disable=hidden or bool(_diverted) or not _console.is_terminal,
        transient=transient,
        redirect_stdout=False,
        speed_estimate_period=15 * 60,  # Rich's 30 s are a few steps on a CPU, and their lengths differ widely
    )
    task = bar.add_task(title, total=total, completed=done, status="")

    in_cell = NotebookBar(transient) if in_notebook() and not (hidden or _console.quiet) else None

    def text() -> str:
        status, left = bar.tasks[0].fields["status"] or "starting", bar.tasks[0].time_remaining
        ending = "" if left is None or (in_cell and not left) else f", {left // 60:.0f}:{left % 60:02.0f} left"
        return f"{title}: {status}{ending}"

    def update(done: float, status: str) -> None:
        bar.update(task, completed=done, status=status)
        if in_cell:
            in_cell.show(done, total, text())

    with bar, _announcing(lambda: text() if bar.disable and not (hidden or in_cell) else None):
        try:
            yield update
        finally:
            if in_cell:
                in_cell.close(bar.tasks[0].completed, total, text())
