"""A sweep's folder. sweep.json lists the cells, and each cell has a record of its results beside its own folder."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from gptbert.data.io.files import find_files
from gptbert.errors import UsageError
from gptbert.evaluation.settings import Evaluation
from gptbert.metrics.overlap import Overlap, overlaps_by_metric
from gptbert.runs.folder import RunFolder
from gptbert.store.dependencies import version_of
from gptbert.store.files import as_path, is_remote, read_versioned, stored_version, write_versioned
from gptbert.store.records import digest
from gptbert.train.result import Result

GRID = "sweep.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    arm: dict[str, str]  # each axis's label
    seed: int
    state: Literal["done", "failed", "outdated", "not run"] = "not run"
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    collapsed: Sequence[str] = ()  # the metrics of a model that predicts a single class
    protocols: Sequence[str] = ()
    folder: str = ""  # the trial's `out`
    runs: Sequence[str] = ()  # the folders of the runs that it trained or found finished
    error: str | None = None
    standard_errors: dict[str, float] = dataclasses.field(default_factory=dict)  # over the examples that were scored
    baselines: dict[str, float] = dataclasses.field(default_factory=dict)  # what a trivial prediction scores
    costs: dict[str, float] = dataclasses.field(default_factory=dict)  # the training's tokens and FLOPs
    overlaps: dict[str, Overlap] = dataclasses.field(default_factory=dict)  # of each metric's set, if it has any
    library: str | None = None  # a hash of the source of the gptbert that computed it


@dataclasses.dataclass(frozen=True)
class Slot:
    """A cell's place in the sweep's folder."""

    sweep: Path
    arm: dict[str, str]
    seed: int
    identity: str  # of the trial's code and the arm's values

    @property
    def name(self) -> str:
        """Safe on any file system, and the same whatever the order of the axes or the rest of the grid."""
        labels = (re.sub(r"[^0-9A-Za-z.+]+", "-", label).strip("-.") for _, label in sorted(self.arm.items()))
        return f"{'_'.join(labels)[:80]}_{digest(self.arm)[:6]}/" * bool(self.arm) + f"seed-{self.seed}"

    def folder(self, start: int) -> Path:
        return self.sweep / (f"{self.name}.{start}" if start > 1 else self.name)

    def record(self) -> dict[str, Any]:
        """`results` has one for each identity that has finished; `failure` is the last call's, if it failed."""
        path = self.sweep / f"{self.name}.json"
        return read_versioned(path, "sweep") if path.exists() else {"start": 1, "results": {}, "failure": None}

    def write(self, record: dict[str, Any]) -> None:
        write_versioned(self.sweep / f"{self.name}.json", "sweep", record)

    def stored(self, run: str) -> str:
        """Relative, so that the sweep can be moved or copied along with its shared runs."""
        return (
            run.removeprefix(f"{self.sweep}/")
            if is_remote(run) or is_remote(self.sweep)
            else os.path.relpath(run, self.sweep)
        )

    def cell(self) -> Cell:
        record = self.record()
        cell = Cell(arm=self.arm, seed=self.seed, folder=str(self.folder(record["start"])))
        result, failure = record["results"].get(self.identity), record["failure"]
        if result and not changed_files(result):
            return dataclasses.replace(
                cell,
                state="done",
                metrics={name: math.nan if value is None else value for name, value in result["metrics"].items()},
                collapsed=result["collapsed"],
                protocols=result["protocols"],
                standard_errors=result.get("standard_errors", {}),
                baselines=result.get("baselines", {}),
                costs=result.get("costs", {}),
                overlaps=result.get("overlaps", {}),
                library=result.get("library"),
                folder=str(self.folder(result["start"])),
                runs=list(map(self._found, result["runs"])),
            )
        if failure and failure["identity"] == self.identity:
            return dataclasses.replace(cell, state="failed", error=failure["error"])
        return dataclasses.replace(cell, state="outdated" if record["results"] else "not run")

    def chooses_defaults_by_name(self) -> bool:
        path = self.sweep / f"{self.name}.json"
        return path.exists() and (stored_version(path) == 1 or self.record().get("defaults_by_name", False))

    def _found(self, run: str) -> str:
        if is_remote(run) or os.path.isabs(run):
            return run
        return str(self.sweep / run) if is_remote(self.sweep) else os.path.normpath(self.sweep / run)


def beside_metrics(result: Result | Evaluation) -> dict[str, dict[str, Any]]:
    """A cell's standard errors, baselines, costs and overlaps."""
    baselines: dict[str, float] = {}
    for prefix, details in (("", result.details), ("test_", result.details.get("test"))):
        for key, own in details.items() if isinstance(details, Mapping) else ():
            if key.partition("/")[0] == "baseline" and isinstance(own, Mapping):  # or baseline/NAME, of a second set
                baselines |= {f"{prefix}{name}{key.removeprefix('baseline')}": value for name, value in own.items()}
    costs = {name: getattr(result, name, None) for name in ("tokens", "flops")}
    fields: dict[str, Mapping[str, float | None]]
    fields = {"standard_errors": result.standard_errors, "baselines": baselines, "costs": costs}
    return {"overlaps": overlaps_by_metric(result.metrics, result.details)} | {
        field: {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
        for field, values in fields.items()
    }


def overlaps_by_score(runs: Sequence[str]) -> dict[float, Overlap]:
    """A bare number does not say which set it is from, but a run that has the same score does."""
    stored = [each for folder in map(RunFolder, runs) for each in (folder.result(), folder.test_scores()) if each]
    return {
        scores["metrics"][name]: overlap
        for scores in stored
        for name, overlap in overlaps_by_metric(scores["metrics"], scores["details"]).items()
    }


def changed_files(result: Mapping[str, Any]) -> list[str]:
    """What is gone does not count: a result outlives the data and the models behind it."""
    files = [name for name, version in result["files"].items() if version_of(as_path(name)) not in (None, version)]
    return files + [name for name, listing in result["sources"].items() if _listing(name) not in (None, listing)]


def _listing(source: str) -> str | None:
    try:
        return digest(find_files(source, any_format=True))
    except UsageError:
        return None


def write_grid(folder: Path, slots: Sequence[Slot]) -> None:
    write_versioned(folder / GRID, "sweep", {"cells": [[slot.arm, slot.seed, slot.identity] for slot in slots]})


def read_grid(folder: Path) -> list[Slot]:
    return [Slot(folder, *each) for each in read_versioned(folder / GRID, "sweep")["cells"]]
