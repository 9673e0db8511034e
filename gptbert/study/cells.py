"""A sweep's folder: sweep.json names the grid, and each cell has a record beside its own folder."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from gptbert.store.files import as_path, read_versioned
from gptbert.store.records import digest

GRID = "sweep.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    arm: dict[str, str]  # each axis's label
    seed: int
    state: Literal["done", "failed", "not run"] = "not run"
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    collapsed: Sequence[str] = ()  # the metrics of a run that predicts a single class
    protocols: Sequence[str] = ()
    runs: Sequence[str] = ()  # their folders
    error: str | None = None


def cell_name(arm: Mapping[str, str], seed: int) -> str:
    """Safe on any file system, and the same whatever the order of the axes or the rest of the grid."""
    readable = "_".join(re.sub(r"[^0-9A-Za-z.+]+", "-", label).strip("-.") for _, label in sorted(arm.items()))
    return f"{readable[:80]}_{digest(arm)[:6]}/seed-{seed}" if arm else f"seed-{seed}"


def read_cells(
    folder: Path, axes: Mapping[str, Sequence[str]], seeds: Sequence[int], identities: Mapping[Path, str] | None = None
) -> list[Cell]:
    """With `identities`, a record that other code has left counts as not run."""
    cells = []
    for *labels, seed in itertools.product(*axes.values(), seeds):
        arm = dict(zip(axes, map(str, labels), strict=True))
        stem, cell = folder / cell_name(arm, seed), Cell(arm=arm, seed=seed)  # type: ignore[arg-type]
        record = read_versioned(path, "sweep") if (path := as_path(f"{stem}.json")).exists() else {}
        if record and (identities is None or record["identity"] == identities[stem]):
            fields = {name: record[name] for name in vars(cell).keys() - {"arm"} if name in record}
            metrics = {name: math.nan if value is None else value for name, value in fields.pop("metrics", {}).items()}
            cell = dataclasses.replace(cell, **fields, metrics=metrics)
        cells.append(cell)
    return cells
