"""A run's folder: its lock, the checks before resuming, and its result."""

import dataclasses
import datetime
import importlib.metadata
import json
import math
import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from gptbert.console import note, working
from gptbert.devices import hosts, stopping
from gptbert.devices.connecting import all_devices
from gptbert.devices.process import prepare_compiling
from gptbert.errors import ChangedRunError, UsageError, require
from gptbert.nn.config import Config
from gptbert.store.checkpoints import saved_steps
from gptbert.store.code import as_first_release, library_source
from gptbert.store.dependencies import cell_chooses_by_name, in_sweep
from gptbert.store.files import (
    NO_ROOM,
    PathLike,
    as_folder,
    cache_root,
    finite_or_none,
    is_read_only,
    is_remote,
    read_versioned,
    remove_partial_files,
    stored_version,
    write_versioned,
    write_whole,
)
from gptbert.store.hub_data import pinning
from gptbert.store.records import Difference, describe, differences, listed, unreadable_parts

_PACKAGES = (
    "gptbert",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "tokenizers",
    "sentencepiece",
    "numpy",
    "libtpu",
)
# These decide what a checkpoint's arrays mean, so they can never change.
_FIXED = {
    "vocabulary", "vocabulary_fingerprint", "initial_weights", "freeze", "freeze_layers", "freeze_backbone",
    "transfer_layers", "keep_head",
}  # fmt: skip
SCORING = {"validate", "validation", "validation_tokens", "dev"}
_SOURCE = "gptbert source"
_DATA_RULES = 3  # the format of runs that brought today's
_MISREAD = (
    "Its examples differ. If the files have not changed, gptbert 0.1 misread them: it could go wrong on quoted cells, "
    "comment lines, tables with a word in each row, and words with combining marks or invisible characters. "
    "The run's model still opens.\n"
)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), _SOURCE: library_source()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


class ResumeStatus(NamedTuple):
    saved_step: int | None
    result: dict[str, Any] | None  # if this very run has finished
    changes: list[Difference]  # the changed settings that it resumes with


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
        with pinning(folder.commits) as folder.commits:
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
        self.commits: dict[str, str] = self.record().get("commits", {})  # of the data sets on the Hub, by name

    @classmethod
    def stored_at(cls, out: PathLike | None) -> "RunFolder | None":
        return cls(out) if out and (as_folder(out) / "run.json").exists() else None

    @contextmanager
    def resuming(self, configuration: dict[str, Any], layout: dict[str, Any], settings: Any) -> Iterator[ResumeStatus]:
        """Holds the folder for this run, or refuses it.

        A killed run never blocks its restart: a lock on a disk dies with it, and on a bucket the newer run wins.
        """
        late = [step for step in settings.keep_steps if step > configuration["steps"]]
        require(not late, f"keep_steps has {late}, but the run ends at step {configuration['steps']}.")
        descriptions = hosts.exchange(describe(configuration | layout)) if hosts.count() > 1 else []
        unequal = next(filter(None, (differences(descriptions[0], other) for other in descriptions)), [])
        require(not unequal, f"The hosts were given different runs ({listed(unequal)}); start the same command on all.")
        if is_remote(self.path):  # there a claim stops the run before it, so one that would be refused makes none
            self._status(configuration, settings)
            hosts.exchange()
        try:
            with ExitStack() as held:
                obstacle = hosts.by_leader(self._claim, held)
                status = self._status(configuration, settings)
                require(  # a finished run is only read
                    status.result or not obstacle,
                    f"Cannot write to {self.path} ({obstacle}); "
                    + ("choose another folder." if status.saved_step is None else "resume a copy on another disk."),
                )
                if status.result or status.saved_step is not None:
                    self._remark_on_reuse()
                if status.changes:
                    note(
                        f"From step {status.saved_step} on, {listed(status.changes)}. "
                        "A fresh run with these settings would differ."
                    )
                yield status
        except OSError as error:
            if error.errno in NO_ROOM:
                steps = saved_steps(self.checkpoints)
                whole = f"The checkpoint of step {steps[-1]:,} is whole" if steps else "No checkpoint was saved"
                error.strerror = (
                    f"{os.strerror(error.errno)}, so the run in {self.path} has stopped. "
                    f"{whole}; make room and run again."
                )
            raise

    def _status(self, configuration: dict[str, Any], settings: Any) -> ResumeStatus:
        steps, result = saved_steps(self.checkpoints), self.result()
        saved = max(steps, default=None)
        passed = [step for step in settings.keep_steps if saved is not None and step < saved and step not in steps]
        require(
            not passed, f"keep_steps has {passed}, but {self.path} is past them and did not keep them.", ChangedRunError
        )
        changes = self._differences(configuration) if steps or result else []
        if result and not changes:
            return ResumeStatus(saved, result, [])
        require(
            steps or not result,
            f"{self.path} holds a finished run of other settings ({listed(changes)}); use another folder.",
            ChangedRunError,
        )
        if saved is not None:
            self._require_allowed(changes, configuration["steps"], saved, settings.allow_changes)
        return ResumeStatus(saved, None, changes)

    def _claim(self, held: ExitStack) -> str | None:
        """Returns why the folder cannot be written, if it cannot."""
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
                for folder in (self.path, self.model):
                    remove_partial_files(folder)
        except filelock.Timeout as error:
            raise UsageError(f"Another run is using {self.path}; stop it, or choose another folder.") from error
        except OSError as error:
            return str(error.strerror or error)
        return None

    def check_claim(self) -> None:
        require(
            not is_remote(self.path) or (self.path / ".claim").read_bytes() == self._token,
            f"A newer run has taken over {self.path}, so this one has stopped without saving.",
        )

    def record(self) -> dict[str, Any]:
        return read_versioned(self._record, "run") if self._record.exists() else {"configuration": {}, "attempts": []}

    @property
    def has_progress(self) -> bool:
        return self._result.exists() or any(self.checkpoints.glob("[0-9]*"))

    @property
    def has_earlier_data_rules(self) -> bool:
        """Whether it began in format 1 or 2. Those shard and shuffle a corpus whole, with any validation file in it."""
        return self.has_progress and self.record().get("data_rules") != _DATA_RULES

    @property
    def is_first_release(self) -> bool:
        return self._record.exists() and stored_version(self._record) == 1

    @property
    def chose_by_name(self) -> bool:
        """The first release chose default hyperparameters by the model's name. A run that it began keeps them.

        So do the new seeds of an arm that it began, since they are averaged with the old ones.
        """
        if not self.has_progress:
            return cell_chooses_by_name()
        return self.is_first_release or self.record().get("defaults_by_name", False)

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

    def _differences(self, resolved: dict[str, Any]) -> list[Difference]:
        """Compares with the stored configuration, except its name. What cannot be compared counts as changed."""
        stored = self.record()["configuration"]
        with as_first_release(self.is_first_release):
            configuration = describe(resolved)
        found = [each for each in differences(stored, configuration) if each.path != ("arch", "name")]
        return found + [each for each in unreadable_parts(configuration) if each not in found]

    def _remark_on_reuse(self) -> None:
        record = self.record()
        if self.is_first_release and '"source":' in json.dumps(record["configuration"]):
            note(
                f"Warning: {self.path} was stored by gptbert 0.1, so your code is compared as it was then: a change to "
                "an attribute that begins with _ is not noticed. If you made one, use another folder."
            )
        stored = record["attempts"][-1]["versions"] if record["attempts"] else {}
        if stored.get(_SOURCE, library_source()) != library_source():
            note(f"Warning: gptbert's own source has been edited or upgraded since {self.path} was trained.")

    def _require_allowed(self, changes: list[Difference], steps: int, saved_step: int, allowed: bool) -> None:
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
        misread = _MISREAD * (self.is_first_release and any(each.path[0] in ("train", "dev") for each in refused))
        remedy = "." if fixed else ", or pass --allow-changes to resume with these."
        require(
            not refused or (allowed and not fixed),
            f"The run in {self.path} was started with other settings:\n  " + "\n  ".join(map(str, refused)) + "\n"
            f"{misread}Use another folder for a new run{remedy}",
            ChangedRunError,
        )

    def begin(self, configuration: dict[str, Any], changes: list[Difference], attempt: dict[str, Any]) -> None:
        hosts.by_leader(self._begin, describe(configuration), {"changes": list(map(str, changes)), **attempt})

    def _begin(self, configuration: dict[str, Any], attempt: dict[str, Any]) -> None:
        kept: dict[str, Any] = {"defaults_by_name": True} if self.chose_by_name else {}
        kept |= {} if self.has_earlier_data_rules else {"data_rules": _DATA_RULES}
        kept |= {"commits": self.commits} if self.commits else {}
        kept["batch_history"] = self.batch_history(configuration["batch_size"], configuration.get("ramp"))
        self._result.unlink(missing_ok=True)
        self._remove_test_scores()
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        attempts = [*self.record()["attempts"], {"started": started, **attempt, "versions": versions()}]
        write_versioned(self._record, "run", {"configuration": configuration, "attempts": attempts, **kept})

    def result(self) -> dict[str, Any] | None:
        return _read_scores(self._result)

    def finish(self, result: dict[str, Any]) -> None:
        hosts.by_leader(write_versioned, self._result, "run", finite_or_none(result))

    def test_scores(self) -> dict[str, Any] | None:
        return _read_scores(self.path / "test.json")

    def keep_test_scores(self, scores: dict[str, Any]) -> None:
        hosts.by_leader(write_versioned, self.path / "test.json", "run", finite_or_none(scores))

    def forget_test_scores(self) -> None:
        hosts.by_leader(self._remove_test_scores)

    def _remove_test_scores(self) -> None:
        for path in [self.path / "test.json", *self.path.glob("test-predictions*.jsonl")]:
            path.unlink(missing_ok=True)


def _read_scores(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    stored = read_versioned(path, "run")
    return stored | {
        "metrics": {name: math.nan if value is None else value for name, value in stored["metrics"].items()}
    }
