"""A run's folder: whose it is, whether it may be resumed, and how it ended."""

import dataclasses
import datetime
import importlib.metadata
import json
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
from gptbert.nn.config import Config
from gptbert.store.checkpoints import saved_steps
from gptbert.store.code import as_first_release, library_source
from gptbert.store.files import (
    PathLike,
    as_folder,
    is_remote,
    read_versioned,
    stored_version,
    write_versioned,
    write_whole,
)
from gptbert.store.records import Difference, describe, differences, unreadable_parts
from gptbert.store.dependencies import in_sweep

_PACKAGES = ("gptbert", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "sentencepiece", "numpy")
# What a checkpoint's arrays mean.
_FIXED = {
    "vocabulary", "vocabulary_fingerprint", "initial_weights", "freeze", "freeze_layers", "freeze_backbone",
    "transfer_layers", "keep_head",
}  # fmt: skip
SCORING = {"validation", "validation_tokens", "dev"}
_SOURCE = "gptbert source"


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

    @property
    def is_first_release(self) -> bool:
        return self._record.exists() and stored_version(self._record) == 1

    @property
    def chose_by_name(self) -> bool:
        """The first release chose default hyperparameters by the model's name. A run that it began keeps them."""
        trained = self._result.exists() or any(self.checkpoints.glob("[0-9]*"))
        return trained and (self.is_first_release or self.record().get("defaults_by_name", False))

    def for_defaults(self, config: Config) -> Config:
        return dataclasses.replace(config, origin=config.name) if self.chose_by_name else config

    def batch_history(self, batch_size: int, ramp: list[Any] | None = None) -> list[list[Any]]:
        """Each batch size that the run has had, ending with this one: [its first step, the size, its ramp]."""
        saved = max(saved_steps(self.checkpoints), default=0) or (self.result() or {}).get("step", 0)
        record = self.record()
        if not (saved and record["configuration"]):
            return [[0, batch_size, ramp]]
        first = [[0, record["configuration"]["batch_size"], record["configuration"].get("ramp")]]
        history = [each for each in record.get("batch_history", first) if each[0] < saved]
        return history if history[-1][1:] == [batch_size, ramp] else [*history, [saved, batch_size, ramp]]

    def differences(self, resolved: dict[str, Any]) -> list[Difference]:
        """From the stored configuration. A name is only a label, and what cannot be compared counts as changed."""
        stored = self.record()["configuration"]
        with as_first_release(self.is_first_release):
            configuration = describe(resolved)
        found = [each for each in differences(stored, configuration) if each.path != ("arch", "name")]
        return found + [each for each in unreadable_parts(configuration) if each not in found]

    def remark_on_reuse(self) -> None:
        record = self.record()
        if self.is_first_release and '"source":' in json.dumps(record["configuration"]):
            note(
                f"Warning: {self.path} was stored by gptbert 0.1, so your code is compared as it was then: a change to "
                "an attribute that begins with _ is not noticed. If you made one, use another folder."
            )
        versions = record["attempts"][-1]["versions"] if record["attempts"] else {}
        if versions.get(_SOURCE, library_source()) != library_source():
            note(f"Warning: gptbert's own source has been edited or upgraded since {self.path} was trained.")

    def require_allowed(self, changes: list[Difference], steps: int, saved_step: int, allowed: bool) -> None:
        """Only more steps are accepted without `allow_changes`."""
        require(
            steps >= saved_step,
            f"The run in {self.path} is already at step {saved_step}; ask for more, or use another folder.",
            ChangedRunError,
        )
        longer = steps > self.record()["configuration"]["steps"]
        longer &= allowed or not in_sweep()  # a table must not depend on what was run before
        refused = [each for each in changes if not (longer and each.path[0] in ("steps", "epochs"))]
        fixed = [
            each
            for each in refused
            if each.path[0] in _FIXED
            or each.path[:2] == ("task", "labels")
            or (steps == saved_step and each.path[0] not in SCORING)  # with no step left, no change can act
        ]
        remedy = "." if fixed else ", or pass --allow-changes to go on with these."
        require(
            not refused or (allowed and not fixed),
            f"The run in {self.path} was started with other settings:\n  " + "\n  ".join(map(str, refused)) + "\n"
            f"Use another folder for a new run{remedy}",
            ChangedRunError,
        )

    def begin(self, configuration: dict[str, Any], attempt: dict[str, Any]) -> None:
        kept: dict[str, Any] = {"defaults_by_name": True} if self.chose_by_name else {}
        kept["batch_history"] = self.batch_history(configuration["batch_size"], configuration.get("ramp"))
        self._result.unlink(missing_ok=True)
        versions = {"python": platform.python_version(), _SOURCE: library_source()}
        for package in _PACKAGES:
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        attempts = [*self.record()["attempts"], {"started": started, **attempt, "versions": versions}]
        write_versioned(self._record, "run", {"configuration": configuration, "attempts": attempts, **kept})

    def result(self) -> dict[str, Any] | None:
        if not self._result.exists():
            return None
        result = read_versioned(self._result, "run")
        return result | {
            "metrics": {name: math.nan if value is None else value for name, value in result["metrics"].items()}
        }

    def finish(self, result: dict[str, Any]) -> None:
        write_versioned(self._result, "run", result)
