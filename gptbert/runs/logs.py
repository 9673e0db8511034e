"""metrics.jsonl and TensorBoard's files."""

import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gptbert.console import note
from gptbert.data.io.prefetch import map_ahead
from gptbert.devices import hosts
from gptbert.store.files import finite_or_none, is_remote, parse_json, write_whole

Entry = dict[str, Any]

_LOG, _PARTS, _BOARD = "metrics.jsonl", "metrics-parts", "tensorboard"
_SECONDS_IN_A_PART, _THREADS = 300, 16


def read_log(folder: Path) -> list[Entry]:
    """Returns the lines of metrics.jsonl, with each step once."""
    files = [folder / _LOG] * (folder / _LOG).exists() + _parts(folder)
    contents = map_ahead(lambda file: file.read_bytes(), files, _THREADS)
    entries = (entry for file, content in zip(files, contents, strict=True) for entry in _entries(file, content))
    return list({entry["step"]: entry for entry in entries}.values())


def _entries(file: Path, content: bytes) -> Iterator[Entry]:
    """A kill may cut a line short, and a crash of the machine may leave NULs in place of what was last written."""
    lines, damaged = re.split(rb"[\0\n]+", content), 0
    for number, line in enumerate(lines, 1):
        try:
            entry = parse_json(line)
        except ValueError:
            entry = None
        if isinstance(entry, dict) and isinstance(entry.get("step"), int):
            yield entry
        elif line.strip() and number < len(lines):  # the last one may be being written now
            damaged += 1
    if damaged or b"\0" in content:
        note(f"{file} has damaged lines, as after a crash. They are left out; the checkpoints do not depend on them.")


def _parts(folder: Path) -> list[Path]:
    return sorted((folder / _PARTS).glob("*.jsonl"))


def _lines(entries: list[Entry]) -> bytes:
    return "".join(json.dumps(finite_or_none(entry)) + "\n" for entry in entries).encode()


def _join(folder: Path, last_step: float = math.inf) -> None:
    write_whole(folder / _LOG, _lines([entry for entry in read_log(folder) if entry["step"] <= last_step]))
    list(map_ahead(lambda part: part.unlink(), _parts(folder), _THREADS))


def _board(folder: Path | str, first_step: int, suffix: str = "") -> Any:
    torch = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:  # it would spend seconds importing PyTorch, for a type hint
        from tensorboardX import SummaryWriter
    finally:
        if torch is None:
            del sys.modules["torch"]
    return SummaryWriter(str(folder), purge_step=first_step, flush_secs=10, filename_suffix=suffix)


def grouped(entry: Entry) -> Entry:
    """A line's metrics under the names that trackers show: `train/loss`, `validation/loss` and so on."""
    return {
        name.replace("_", "/", 1) if name.startswith("validation_") else f"train/{name}": value
        for name, value in entry.items()
        if name != "step"
    }


def _draw(board: Any, entry: Entry) -> None:
    for name, value in grouped(entry).items():
        if isinstance(value, int | float) and math.isfinite(value):
            board.add_scalar(name, value, entry["step"])


class Log:
    """This base class writes nothing. Every host except the first uses it."""

    def write(self, entry: Entry) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class _DiskLog(Log):
    def __init__(self, folder: Path, first_step: int) -> None:
        self._file, self._board = (folder / _LOG).open("ab", buffering=0), _board(folder / _BOARD, first_step)

    def write(self, entry: Entry) -> None:
        line = _lines([entry])
        while line:  # a full disk takes a part of it before it refuses
            line = line[self._file.write(line) :]
        _draw(self._board, entry)

    def close(self) -> None:
        self._file.close()
        self._board.close()


class _BucketLog(Log):
    """A bucket cannot append, so the lines go to a new object every five minutes, and are joined at the end."""

    def __init__(self, folder: Path, check_claim: Callable[[], None]) -> None:
        self._folder, self._check_claim, self._flushed = folder, check_claim, time.monotonic()
        self._waiting: list[Entry] = []

    def write(self, entry: Entry) -> None:
        self._waiting.append(entry)
        if time.monotonic() - self._flushed > _SECONDS_IN_A_PART:
            self.flush()

    def flush(self) -> None:
        self._check_claim()
        entries, self._waiting, self._flushed = self._waiting, [], time.monotonic()
        if not entries:
            return
        name = f"{entries[0]['step']:010d}"
        write_whole(self._folder / _PARTS / f"{name}.jsonl", _lines(entries))
        with tempfile.TemporaryDirectory() as scratch:
            with _board(scratch, entries[0]["step"], f".{name}") as board:
                for entry in entries:
                    _draw(board, entry)
            for file in Path(scratch).iterdir():
                write_whole(self._folder / _BOARD / file.name, file.read_bytes())

    def close(self) -> None:
        self.flush()
        _join(self._folder)


def open_log(folder: Path, resumed_from: int, check_claim: Callable[[], None]) -> Log:
    """Forgets what was logged after the checkpoint, since those steps are about to be taken again."""
    if not hosts.is_leader():
        return Log()
    _join(folder, resumed_from)
    return _BucketLog(folder, check_claim) if is_remote(folder) else _DiskLog(folder, resumed_from + 1)
