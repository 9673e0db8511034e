"""Running a function over a grid and seeds, each cell once."""

import dataclasses
import inspect
import itertools
import numbers
import re
import shutil
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from gptbert.console import note
from gptbert.devices import hosts
from gptbert.devices.connecting import connect
from gptbert.errors import ChangedRunError, require
from gptbert.evaluation.settings import Evaluation
from gptbert.store.files import PathLike, as_folder, as_path, is_remote, read_started, write_started
from gptbert.store.records import digest
from gptbert.store.witness import Witness, witnessed
from gptbert.study.cells import GRID, cell_name, read_cells
from gptbert.study.fingerprints import changed_files, code_fingerprint, file_fingerprints
from gptbert.study.table import Table
from gptbert.training.job import Result

Outcome = Result | Evaluation | float
Trial = Callable[..., Outcome | Mapping[str, Outcome]]


def sweep(
    trial: Trial,
    grid: Mapping[str, Iterable[Any] | Mapping[str, Any]] | None = None,
    *,
    seeds: int | Sequence[int] = 3,
    out: PathLike,
    keep_checkpoints: bool = True,
    part: tuple[int, int] | None = None,
) -> Table:
    """Calls `trial(**arm, seed=seed, out=folder)` for each arm of the grid and each seed that has no result yet.

    An axis lists plain values, or maps names to any values. `trial` returns a `Result`, an `Evaluation`, or a
    dictionary of those or of numbers. `part=(i, n)` takes every n-th cell from the i-th, counting from 0.
    """
    axes = {name: _labelled(name, values) for name, values in (grid or {}).items()}
    seeds = list(range(seeds) if isinstance(seeds, int) else map(int, seeds))
    require(seeds and len(set(seeds)) == len(seeds), f"seeds gives {seeds}; give a count, or different numbers.")
    require(part is None or 0 <= part[0] < part[1], f"part is {part}; give (i, n), with i from 0 to n - 1.")
    try:
        inspect.signature(trial).bind(**axes, seed=0, out=None)
    except TypeError as error:
        require(False, f"The trial must take {', '.join([*axes, 'seed', 'out'])} by name, each once ({error}).")
    connect()
    folder, labels = as_folder(out), {name: list(values) for name, values in axes.items()}
    require(hosts.share(folder), f"The hosts do not share {folder}; give a folder on gs:// or on a common disk.")
    hosts.by_leader(_begin, folder, labels, seeds)
    arms = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    code, cells = code_fingerprint(trial), []
    for seed, arm in itertools.product(seeds, arms):  # every arm has a result before any has two
        values = {name: axes[name][label] for name, label in arm.items()}
        identity = digest([code, code_fingerprint(values)])
        cells.append(_Cell(folder / cell_name(arm, seed), arm, seed, values, identity))
    own = cells[part[0] :: part[1]] if part else cells
    for cell in [cell for cell in own if not cell.attempt(trial, keep_checkpoints, wait=False)]:
        note(f"{cell.title}: waiting for another machine.")
        cell.attempt(trial, keep_checkpoints, wait=True)
    found = read_cells(folder, labels, seeds, {cell.stem: cell.identity for cell in cells})
    if failed := [cell for cell in found if cell.state == "failed"]:
        note(f"{len(failed)} of {len(found)} cells failed; the same sweep tries them again.")
    return Table(cells=tuple(found))


def _labelled(name: str, values: Any) -> dict[str, Any]:
    require(isinstance(values, Iterable) and not isinstance(values, str), f"The axis {name} must list its values.")
    if isinstance(values, Mapping):
        pairs = [(str(label), value) for label, value in values.items()]
    else:
        pairs = [(str(value), value) for value in (sorted(values) if isinstance(values, set) else values)]
        require(
            all(_is_plain(value) for _, value in pairs),
            f"The axis {name} holds objects; give them names, as in {{'name': value}}.",
        )
    require(pairs and len(dict(pairs)) == len(pairs), f"The axis {name} must have one or more values, each once.")
    return dict(pairs)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, str | numbers.Real | None)
    )


def _begin(folder: Path, labels: dict[str, list[str]], seeds: list[int]) -> None:
    require(
        not (folder / "run.json").exists() and not (folder / "model.json").exists(),
        f"{folder} holds a run or a model; give the sweep a folder of its own.",
    )
    write_started(folder / GRID, "sweep", {"axes": labels, "seeds": seeds})


@dataclasses.dataclass(frozen=True)
class _Cell:
    stem: Path  # its record is STEM.json, and the trial's folder STEM, or STEM.N from its N-th start
    arm: dict[str, str]
    seed: int
    values: dict[str, Any]
    identity: str

    @property
    def title(self) -> str:
        return ", ".join(f"{name} {label}" for name, label in (self.arm | {"seed": self.seed}).items())

    def attempt(self, trial: Trial, keep_checkpoints: bool, wait: bool) -> bool:
        """Returns False if another machine is at it."""
        with ExitStack() as held:
            if not hosts.by_leader(self._claim, held, wait):
                return False
            record = hosts.by_leader(self._standing_record)
            if record["state"] != "done":
                note(f"Cell: {self.title}")
                record = self._run(trial, record["start"])
            if record["state"] == "done" and not keep_checkpoints:
                hosts.by_leader(self._drop_checkpoints, record["runs"])
        return True

    def _claim(self, held: ExitStack, wait: bool) -> bool:
        if not is_remote(self.stem):
            self.stem.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(self.stem.with_name(f".{self.stem.name}")).acquire(blocking=wait))
            except filelock.Timeout:
                return False
        return True

    def _standing_record(self) -> dict[str, Any]:
        path = as_path(f"{self.stem}.json")
        record = read_started(path, "sweep") if path.exists() else {"state": "not run", "start": 1}
        if record["state"] != "done":
            return record
        changed = ["The trial or what it refers to"] * (record["identity"] != self.identity)
        if changed := changed or changed_files(record["read"]):
            note(f"{self.title}: {changed[0]} has changed, so it is called again. Runs that are the same are reused.")
            return record | {"state": "not run"}
        return record

    def _folder(self, start: int) -> Path:
        return as_path(f"{self.stem}.{start}") if start > 1 else self.stem

    def _run(self, trial: Trial, start: int) -> dict[str, Any]:
        record: dict[str, Any] = {"state": "not run", "start": start, "identity": self.identity}
        hosts.by_leader(self._write, record)  # whatever happens next, an outdated result is not shown
        folder = self._folder(start)
        used = hosts.by_leader(folder.exists)
        with witnessed() as witness:
            try:
                with hosts.together():
                    record |= _scores(trial(**self.values, seed=self.seed, out=folder)) | {"state": "done"}
            except Exception as error:
                if hosts.is_stranded(error):
                    raise
                record |= {"state": "failed", "error": f"{type(error).__name__}: {error}"}
                record["traceback"], outdated = traceback.format_exc(), isinstance(error, ChangedRunError)
        if record["state"] == "failed":
            if outdated and used and _within(witness.runs[-1], folder):
                note(f"{self.title}: its runs had other settings. They stay in {folder}, and the cell starts afresh.")
                return self._run(trial, start + 1)
            note(f"{self.title} failed, and the sweep goes on. {record['error']}")
        return hosts.by_leader(self._conclude, record, witness)

    def _conclude(self, record: dict[str, Any], witness: Witness) -> dict[str, Any]:
        if record["state"] == "done" and not record["protocols"]:  # bare numbers do not say which run they are from
            results = [as_path(run) / "result.json" for run in witness.runs]
            if any(read_started(each, "run")["details"].get("collapsed") for each in results if each.exists()):
                record["collapsed"] = list(record["metrics"])
        return self._write(record | {"runs": witness.runs, "read": file_fingerprints(witness)})

    def _write(self, record: dict[str, Any]) -> dict[str, Any]:
        write_started(as_path(f"{self.stem}.json"), "sweep", {"arm": self.arm, "seed": self.seed, **record})
        return record

    def _drop_checkpoints(self, runs: list[str]) -> None:
        """Of the cell's own runs. Shared ones, elsewhere, stay whole."""
        for run in runs:
            own = re.match(rf"{re.escape(str(self.stem))}(\.\d+)?(/|$)", run)
            if own and (folder := as_path(run) / "checkpoints").exists():
                folder.rmtree() if is_remote(folder) else shutil.rmtree(folder)  # type: ignore[attr-defined]


def _within(run: str, folder: Path) -> bool:
    return f"{run}/".startswith(f"{folder}/")


def _scores(returned: Any) -> dict[str, Any]:
    """A result inside a dictionary gives its metrics under its key: `sst2 accuracy`."""
    found: dict[str, Any] = {"metrics": {}, "collapsed": [], "protocols": []}
    for key, each in (returned if isinstance(returned, Mapping) else {"": returned}).items():
        if isinstance(each, Result | Evaluation):
            metrics = {f"{key} {name}".strip(): value for name, value in each.metrics.items()}
            found["collapsed"] += list(metrics) if each.details.get("collapsed") else []
            found["protocols"].append(each.protocol)
        else:
            require(
                np.ndim(each) == 0 and np.asarray(each).dtype.kind in "biufV",
                f"The trial returned {each!r:.60}; return a result, a number or a dictionary of those.",
            )
            metrics = {str(key) or "value": each}
        found["metrics"] |= {name: float(value) if np.isfinite(value) else None for name, value in metrics.items()}
    require(found["metrics"], "The trial returned no metric; give its run validation data.")
    return found
