"""A run's folder: its lock, its record and its result."""

import datetime
import functools
import importlib.metadata
import math
import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from gptbert import __version__
from gptbert.console import note, working
from gptbert.devices import hosts, stopping
from gptbert.devices.connecting import all_devices
from gptbert.devices.process import prepare_compiling
from gptbert.errors import ChangedRunError, UsageError, require
from gptbert.runs.cell import in_sweep
from gptbert.runs.spec import Spec
from gptbert.store.checkpoints import saved_steps
from gptbert.store.code import library_source
from gptbert.store.files import (
    NO_ROOM,
    PathLike,
    as_described,
    as_folder,
    cache_root,
    finite_or_none,
    is_read_only,
    is_remote,
    lock_of,
    read_versioned,
    remove_partial_files,
    write_versioned,
    write_whole,
)
from gptbert.store.records import Json

_PACKAGES = "jax jaxlib flax optax orbax-checkpoint tokenizers sentencepiece numpy libtpu"
SOURCE = "gptbert source"


@functools.cache
def _installed() -> dict[str, str]:
    found = {}
    for package in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), SOURCE: library_source(), **_installed(), "gptbert": __version__}


@contextmanager
def run_context(out: PathLike | None, cache: PathLike | None) -> Iterator[tuple["RunFolder", PathLike | None]]:
    """Wraps a whole run, so that hosts fail together and signals are handled. Yields the folder and the cache."""
    all_devices()  # joins the other hosts, and finds a missing accelerator, before any long work
    with hosts.together(), stopping.listening(), working(f"Working on {out}"):
        folder = RunFolder(out)
        require(
            all(hosts.exchange(is_read_only(folder.path))) or hosts.share(folder.path),
            f"The hosts do not share {folder.path}; give a folder on gs:// or on a disk that all of them mount.",
        )
        if cache is None and not hosts.share(cache_root()):
            cache = lasting_cache(folder.path)
            note(f"The hosts do not share a cache, so they keep one in {cache}; --cache names another.")
        prepare_compiling(cache, on_all_hosts=True)
        yield folder, cache


def lasting_cache(run: Path) -> Path:
    """A cache that every host of this run finds, even a new one. The runs on a bucket share theirs."""
    own = run / ".cache"
    return own if not is_remote(run) or own.exists() else as_folder(f"gs://{run.parts[2]}/.gptbert-cache")


class RunFolder:
    def __init__(self, out: PathLike | None) -> None:
        require(out, "Give out, a folder for the run.")
        self.path: Path = as_folder(out)  # type: ignore[arg-type]
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self._record, self._result = self.path / "run.json", self.path / "result.json"
        self._token = uuid.uuid4().hex.encode()
        # A start that died before its record was whole leaves at most a partial record and an empty folder.
        content = (path for path in self.path.glob("[!.]*") if path != self.checkpoints or any(path.iterdir()))
        require(
            self._record.exists() or all(path.match("run.json.*.partial") for path in content),
            f"{out} holds other files and is not a run; give an empty or a new folder.",
            ChangedRunError,
        )

    def record(self) -> Json:
        """The spec as `configuration`, and one of the `attempts` for each time that training was started."""
        return read_versioned(self._record, "run") if self._record.exists() else {"configuration": {}, "attempts": []}

    def spec(self) -> Spec:
        with as_described(self._record):
            return Spec.read(self.record()["configuration"])

    def saved_steps(self) -> list[int]:
        return saved_steps(self.checkpoints)

    def step_reached(self) -> int | None:
        """None for a run that has nothing to go on from, and so starts afresh."""
        return max(self.saved_steps(), default=(self.result() or {}).get("step"))

    @contextmanager
    def held(self) -> Iterator[str | None]:
        """Keeps other runs out, and yields why the folder cannot be written, if it cannot.

        A killed run never blocks its restart: a lock on a disk dies with it, and on a bucket the newer run wins.
        """
        try:
            with ExitStack() as locks:
                yield hosts.by_leader(self._claim, locks)
        except OSError as error:
            if error.errno in NO_ROOM:
                steps = self.saved_steps()
                whole = f"The checkpoint of step {steps[-1]:,} is whole" if steps else "No checkpoint was saved"
                error.strerror = (
                    f"{os.strerror(error.errno)}, so the run in {self.path} has stopped. "
                    f"{whole}; make room and run again."
                )
            raise

    def _claim(self, locks: ExitStack) -> str | None:
        try:
            if not is_remote(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            if in_sweep() or not is_remote(self.path):
                self._lock(locks)
            if is_remote(self.path):
                write_whole(self.path / ".claim", self._token)
            else:
                for folder in (self.path, self.model):
                    remove_partial_files(folder)
        except filelock.Timeout as error:
            raise UsageError(f"Another run is using {self.path}; stop it, or choose another folder.") from error
        except OSError as error:
            return str(error.strerror or error)
        return None

    def _lock(self, locks: ExitStack) -> None:
        lock = lock_of(self.path / ".lock")
        try:
            locks.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            if not in_sweep():
                raise
            note(f"Waiting for another worker or machine to finish {self.path}.")
            locks.enter_context(lock.acquire())

    def check_claim(self) -> None:
        require(
            not is_remote(self.path) or (self.path / ".claim").read_bytes() == self._token,
            f"A newer run has taken over {self.path}, so this one has stopped without saving.",
        )

    def begin(self, spec: Spec, attempt: Json) -> None:
        hosts.by_leader(self._begin, spec.to_json(), attempt)

    def _begin(self, configuration: Json, attempt: Json) -> None:
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        attempts = [*self.record()["attempts"], {"started": started, **attempt, "versions": versions()}]
        for file in (self._result, self.path / "checked.json"):  # only now that the record has shown it to be a run
            file.unlink(missing_ok=True)
        self.forget_test_scores()
        write_versioned(self._record, "run", {"configuration": configuration, "attempts": attempts})

    def result(self) -> Json | None:
        return _read_scores(self._result)

    def finish(self, result: Json) -> None:
        hosts.by_leader(write_versioned, self._result, "run", finite_or_none(result))

    def test_scores(self) -> Json | None:
        return _read_scores(self.path / "test.json", "run the same fine-tuning again, which only scores its test sets")

    def keep_test_scores(self, scores: Json) -> None:
        write_versioned(self.path / "test.json", "run", finite_or_none(scores))

    def forget_test_scores(self) -> None:
        others = self.path.glob("test-predictions-[0-9]*-*.jsonl")
        for path in [self.path / "test.json", self.path / "test-predictions.jsonl", *others]:
            path.unlink(missing_ok=True)


def _read_scores(path: Path, *remedy: str) -> Json | None:
    if not path.exists():
        return None
    stored: dict[str, Any] = read_versioned(path, "run", *remedy)
    return stored | {
        "metrics": {name: math.nan if value is None else value for name, value in stored["metrics"].items()}
    }
