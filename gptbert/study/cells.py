"""A sweep's folder. sweep.json lists the cells, and each cell has a record of its result beside its own folder."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from gptbert.evaluation.keeping import hashed
from gptbert.metrics.overlap import Overlap
from gptbert.store.files import is_remote, read_versioned, write_versioned
from gptbert.study.comparing import Exclusion, exclusions

GRID = "sweep.json"
LATEST = "latest"  # the key of the result that a sweep writes

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    arm: dict[str, str]  # each axis's label
    seed: int
    state: Literal["done", "failed", "outdated", "different", "not run"] = "not run"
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
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # the settings that its runs were not given
    excluded: dict[str, float] = dataclasses.field(default_factory=dict)  # metrics that must not be averaged
    reason: str = ""  # why they must not
    checked: bool = dataclasses.field(default=True, compare=False)  # whether the last call of the sweep confirmed it


@dataclasses.dataclass(frozen=True)
class Slot:
    """A cell's place in the sweep's folder."""

    sweep: Path
    arm: dict[str, str]
    seed: int
    key: str = ""  # of the result that counts while the record has no latest one

    @property
    def name(self) -> str:
        """Safe on any file system, and the same whatever the order of the axes or the rest of the grid."""
        labels = (re.sub(r"[^0-9A-Za-z.+]+", "-", label).strip("-.") for _, label in sorted(self.arm.items()))
        return f"{'_'.join(labels)[:80]}_{hashed(self.arm)[:6]}/" * bool(self.arm) + f"seed-{self.seed}"

    def folder(self, start: int) -> Path:
        return self.sweep / (f"{self.name}.{start}" if start > 1 else self.name)

    def record(self) -> Record:
        """`start` counts its folders, and `failure` is the last call's. `outdated` says that a run has changed."""
        if (path := self.sweep / f"{self.name}.json").exists():
            return read_versioned(path, "sweep")
        return {"start": 1, "results": {}, "failure": None, "outdated": False}

    def write(self, record: Record) -> None:
        write_versioned(self.sweep / f"{self.name}.json", "sweep", record)

    def result(self, record: Record) -> Record | None:
        return record["results"].get(LATEST) or record["results"].get(self.key)

    def finished(self, record: Record) -> Record | None:
        """The result, unless the last call showed that it no longer holds."""
        return None if record["failure"] or record["outdated"] else self.result(record)

    def stored(self, run: Path) -> str:
        """Relative, so that the sweep can be moved or copied along with its shared runs."""
        if is_remote(run) or is_remote(self.sweep):
            return str(run).removeprefix(f"{self.sweep}/")
        return os.path.relpath(run, self.sweep)

    def found(self, run: str) -> str:
        if is_remote(run) or os.path.isabs(run):
            return run
        return str(self.sweep / run) if is_remote(self.sweep) else os.path.normpath(self.sweep / run)


def cells_of(slots: Sequence[Slot], records: Mapping[str, Record], call: str = "") -> tuple[Cell, ...]:
    """`records` has each slot's, by name. `call` is the sweep's last call, if it is known."""
    results = {slot.name: result for slot in slots if (result := slot.finished(records[slot.name]))}
    call = call or max((max(each["calls"]) for each in results.values() if each["settings"] is not None), default="")
    arms: dict[str, dict[str, Record]] = {}
    for name, result in results.items():
        arms.setdefault(name.rpartition("/")[0], {})[name] = result
    excluded = {name: each for arm in arms.values() for name, each in exclusions(arm).items()}
    return tuple(_cell(slot, records[slot.name], excluded.get(slot.name), call) for slot in slots)


def _cell(slot: Slot, record: Record, exclusion: Exclusion | None, call: str) -> Cell:
    result = slot.finished(record)
    cell = Cell(arm=slot.arm, seed=slot.seed, folder=str(slot.folder((result or record)["start"])))
    if not result:
        state: Any = "failed" if record["failure"] else "outdated" if record["results"] else "not run"
        return dataclasses.replace(cell, state=state, error=record["failure"])
    metrics = {name: math.nan if value is None else value for name, value in result["metrics"].items()}
    cell = dataclasses.replace(cell, runs=list(map(slot.found, result["runs"])))
    if exclusion:
        return dataclasses.replace(cell, state=exclusion.state, reason=exclusion.reason, excluded=metrics)
    fields = ("collapsed", "protocols", "standard_errors", "baselines", "costs", "overlaps", "defaults")
    checked = not call or call in result["calls"]
    return dataclasses.replace(
        cell, state="done", metrics=metrics, checked=checked, **{name: result[name] for name in fields}
    )


def write_grid(folder: Path, slots: Sequence[Slot]) -> None:
    write_versioned(folder / GRID, "sweep", {"cells": [[slot.arm, slot.seed, slot.key] for slot in slots]})


def read_grid(folder: Path) -> list[Slot]:
    cells = read_versioned(folder / GRID, "sweep")["cells"] if (folder / GRID).exists() else []
    return [Slot(folder, *each) for each in cells]


def read_cells(folder: Path) -> tuple[Cell, ...]:
    """Of every grid that the folder has had. An arm gets every axis and every seed, so that they make one table."""
    slots = read_grid(folder)
    axes = dict.fromkeys(name for slot in slots for name in slot.arm)
    arms: dict[tuple[str, ...], dict[int, Cell]] = {}
    for cell in cells_of(slots, {slot.name: slot.record() for slot in slots}):
        arms.setdefault(tuple(cell.arm.get(name, "(none)") for name in axes), {})[cell.seed] = cell
    return tuple(
        dataclasses.replace(own.get(seed, Cell(arm={}, seed=seed)), arm=dict(zip(axes, labels, strict=True)))
        for labels, own in arms.items()
        for seed in dict.fromkeys(slot.seed for slot in slots)
    )
