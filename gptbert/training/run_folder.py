"""A run's folder: whose it is, whether it may be resumed, and how it ended."""

import datetime
import importlib.metadata
import math
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from gptbert.console import note
from gptbert.devices import hosts
from gptbert.errors import ChangedRunError, UsageError, require
from gptbert.store.files import PathLike, as_folder, is_remote, read_versioned, write_versioned, write_whole
from gptbert.store.records import differences
from gptbert.store.witness import in_sweep

_PACKAGES = ("gptbert", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "sentencepiece", "numpy")
_FIXED = ("vocabulary", "task.labels", "initial_weights", "freeze", "transfer_layers", "keep_head")
_SCORING = ("validation", "dev")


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

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """A killed run never blocks its restart: a lock on a disk dies with it, and on a bucket the newer one wins."""
        with ExitStack() as held:
            hosts.by_leader(self._claim, held)
            yield

    def _claim(self, held: ExitStack) -> None:
        try:
            if is_remote(self.path):
                write_whole(self.path / ".claim", self._token)
            else:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self.path / ".lock")
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    if not in_sweep():
                        raise
                    note(f"Waiting for another machine to finish {self.path}.")
                    held.enter_context(lock.acquire())
        except filelock.Timeout as error:
            raise UsageError(f"Another run is using {self.path}; stop it, or choose another folder.") from error
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path} ({error.strerror or error}); choose another folder."
            ) from error

    def check_claim(self) -> None:
        require(
            not is_remote(self.path) or (self.path / ".claim").read_bytes() == self._token,
            f"A newer run has taken over {self.path}, so this one has stopped without saving.",
        )

    def record(self) -> dict[str, Any]:
        return read_versioned(self._record, "run") if self._record.exists() else {"configuration": {}, "attempts": []}

    def changes(self, configuration: dict[str, Any], saved_step: int | None, allowed: bool) -> list[str]:
        """How `configuration` differs from the stored one. Only more steps are accepted without leave."""
        if saved_step is None:
            return []
        stored = self.record()["configuration"]
        changes = differences(stored, configuration)
        require(
            configuration["steps"] >= saved_step,
            f"The run in {self.path} is already at step {saved_step}; ask for more, or use another folder.",
            ChangedRunError,
        )
        longer, finished = configuration["steps"] > stored["steps"], configuration["steps"] == saved_step
        longer &= allowed or not in_sweep()  # a table must not depend on what was run before
        refused = [line for line in changes if not (longer and line.startswith(("steps:", "epochs:")))]
        # A checkpoint's rows mean what its vocabulary and labels meant; and with no step left, no change can act.
        fixed = [line for line in refused if line.startswith(_FIXED) or (finished and not line.startswith(_SCORING))]
        remedy = "." if fixed else ", or pass --allow-changes to go on with these."
        require(
            not refused or (allowed and not fixed),
            f"The run in {self.path} was started with other settings:\n  " + "\n  ".join(refused) + "\n"
            f"Use another folder for a new run{remedy}",
            ChangedRunError,
        )
        return changes

    def begin(self, configuration: dict[str, Any], attempt: dict[str, Any]) -> None:
        self._result.unlink(missing_ok=True)
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        attempts = [*self.record()["attempts"], {"started": started, **attempt, "versions": versions}]
        write_versioned(self._record, "run", {"configuration": configuration, "attempts": attempts})

    def result(self) -> dict[str, Any] | None:
        if not self._result.exists():
            return None
        result = read_versioned(self._result, "run")
        return result | {
            "metrics": {name: math.nan if value is None else value for name, value in result["metrics"].items()}
        }

    def finish(self, result: dict[str, Any]) -> None:
        write_versioned(self._result, "run", result)
