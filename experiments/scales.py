"""What every experiment shares: its command line, and where its table goes.

    python experiments/NAME.py smoke|small|paper|released [--data DATA] [--out runs/experiments]

`released` follows the paper as `paper` does, but starts from released weights and pretrains nothing.
DATA, by default GPTBERT_DATA, holds the public data sets that docs/experiments.md lists. At `paper`, gs:// will do.
Run a command again and it goes on, cell by cell. Experiments with one --out share their pretraining runs.
"""

import argparse
import dataclasses
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

import gptbert as gb

_RECORD_EVERY = 30.0  # seconds

FLAGS: dict[str, dict[str, Any]] = {
    "model": {"nargs": "+", "help": "At the scale released: hub names or folders, a row for each."},
    "tasks": {"nargs": "+", "help": "Only these of the table's tasks."},
    "lr": {"nargs": "+", "type": float, "help": "The learning rates to choose among."},
    "optimizer": {"nargs": "+", "choices": ["bert-adam", "adamw"], "help": "A row for each."},
    "seeds": {"type": int, "help": "How many seeds."},
    "precision": {"choices": ["float32", "bfloat16"], "help": "Of fine-tuning; bfloat16 is mixed precision."},
}


@dataclasses.dataclass(frozen=True)
class Scale:
    name: str
    data: str
    out: str
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of FLAGS

    @property
    def is_full(self) -> bool:
        """Whether the data and the recipe are the paper's."""
        return self.name in ("paper", "released")

    def pick(self, smoke: Any, small: Any, full: Any) -> Any:
        return {"smoke": smoke, "small": small}.get(self.name, full)

    def models(self, *released: str) -> dict[str, Any]:
        """An axis of the grid at `released`, and none at the other scales."""
        return {"model": self.given.get("model", released)} if self.name == "released" else {}

    def tasks(self, usual: Iterable[str], others: Iterable[str] = ()) -> list[str]:
        """Those of --tasks, in any letter case and with or without hyphens, or else the usual ones."""
        known = {_plain(name): name for name in (*usual, *others)}
        if unknown := [name for name in self.given.get("tasks", ()) if _plain(name) not in known]:
            sys.exit(f"This table has no task {unknown[0]}; choose from {shlex.join(known.values())}.")
        return list(dict.fromkeys(known[_plain(name)] for name in self.given.get("tasks", usual)))

    def has(self, pattern: str) -> bool:
        """A path or a glob within DATA."""
        return any(epath.Path(self.data).glob(pattern))

    def require(self, *patterns: str) -> None:
        """Called before any training, so that a missing file does not show up a day in."""
        if missing := [pattern for pattern in dict.fromkeys(patterns) if not self.has(pattern)]:
            sys.exit(f"{self.data} lacks {', '.join(missing)}. Give another --data, or choose other --tasks.")

    def sweep(self, name: str, trial: Callable[..., Any], seeds: int = 3, **grid: Any) -> gb.Table:
        table = self.cells(name, trial, seeds, **grid)
        return table.noting(self.cost(table.cells))

    def cost(self, cells: Collection[Any]) -> str:
        elapsed, busy = sum((_seconds(cell.folder) for cell in cells), np.zeros(2)) / 60
        # On a CPU that does other work too, only the processor time says what a table costs.
        minutes = f"{busy:.1f} CPU-minutes" if jax.default_backend() == "cpu" else f"{elapsed:.1f} minutes"
        return f"The {len(cells)} cell(s) took {minutes} in all."

    def cells(self, name: str, trial: Callable[..., Any], seeds: int = 3, **grid: Any) -> gb.Table:
        """A sweep that records what each cell costs."""

        def timed(out: Any, **cell: Any) -> Any:
            with _recording_time(out):
                return trial(out=out, **cell)

        count = self.given.get("seeds", self.pick(1, seeds, seeds))
        return gb.sweep(timed, grid, seeds=count, out=f"{self.out}/{name}", keep_checkpoints=False)

    def pretraining(self, family: str, **changes: Any) -> dict[str, Any]:
        """Below the paper's scale: a tiny model with these changes, its text and its steps."""
        if self.name == "smoke":
            own: Any = {"lstm": {"cells": 16}, "elmo": {"cells": 16}, "cove": {"width": 24}}.get(family, {"heads": 2})
            sizes = {"layers": 1, "width": 16, "context": 128} | own | changes
            text = {"data": f"{self.data}/tinyshakespeare", "documents": "paragraph", "limit": 200}
            shape = {"steps": 4, "batch_size": 4, "seq_len": 32, "tokenizer": "bytes"}
            return {"arch": gb.preset(f"{family}-tiny", **sizes), **text, **shape}
        arch = gb.preset(f"{family}-tiny", **changes)
        return {"arch": arch, "data": f"{self.data}/english_novels", "steps": 3000, "validate_every": 500}

    def at_budget(self, family: str, **changes: Any) -> dict[str, Any]:
        """One corpus, one cased vocabulary and one number of tokens, whatever the model."""
        changes["vocab_size"] = self.pick(300, 8192, 30_000)
        if self.name == "paper":
            arch = gb.preset({"gpt": "gpt1", "bert": "bert-base"}.get(family, family), **changes)
            run = {"arch": arch, "data": [f"{self.data}/books", f"{self.data}/wikipedia"], "holdout": 0.001}
        else:
            run = self.pretraining(family, **changes)
        steps, rows, length = self.pick((4, 4, 32), (3000, 32, 64), (100_000, 256, 128))
        shape = {"steps": steps, "batch_size": rows, "seq_len": length, "validate_every": 0}
        return run | shape | {"tokenizer": "wordpiece", "lowercase": False}


def _plain(name: str) -> str:
    return re.sub(r"\W", "", name).lower()


def _clocks() -> np.ndarray:
    return np.array([time.monotonic(), time.process_time()])


def _seconds(cell: Any) -> np.ndarray:
    """The elapsed time and the processor time of a cell, over all its attempts."""
    path = epath.Path(f"{cell}.times")
    return np.array((path.read_text().split() if path.exists() else []) or [0, 0], float)


@contextmanager
def _recording_time(cell: Any) -> Iterator[None]:
    """Also while the cell runs, since a killed process cannot record its time at the end."""
    offset, finished = _seconds(cell) - _clocks(), threading.Event()

    def record() -> None:
        if jax.process_index() == 0:
            epath.Path(f"{cell}.times").write_text(" ".join(map(str, offset + _clocks())))

    def keep_recording() -> None:
        while not finished.wait(_RECORD_EVERY):
            record()

    (recorder := threading.Thread(target=keep_recording, daemon=True)).start()
    try:
        yield
    finally:
        finished.set()
        recorder.join()
        record()


def published(columns: list[str], rows: Mapping[str, list[float]]) -> dict[str, dict[str, float]]:
    """From a paper's percentages to fractions."""
    return {
        f"{name}, published": {column: round(value / 100, 5) for column, value in zip(columns, values, strict=True)}
        for name, values in rows.items()
    }


def _parse(scales: list[str], options: Mapping[str, dict[str, Any]]) -> Scale:
    about = sys.modules["__main__"].__doc__
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scale", choices=scales)
    parser.add_argument("--data", default=os.environ.get("GPTBERT_DATA", "data"))
    parser.add_argument("--out", default="runs/experiments")
    for name, option in options.items():
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, **option)
    given = vars(parser.parse_args())
    name, data, out = given.pop("scale"), given.pop("data").rstrip("/"), given.pop("out").rstrip("/")
    if "model" in given and name != "released":
        parser.error(f"the scale {name} chooses its own models; --model goes with released")
    return Scale(name, data, f"{out}/{name}", given)


def tabulate(
    experiment: Callable[[Scale], gb.Table],
    *flags: str,
    plot: bool | dict[str, Any] = False,
    scales: Iterable[str] = ("smoke", "small", "paper"),
) -> None:
    """`flags` names those of FLAGS that the experiment reads. With "model", it has the scale `released`.

    `plot` is True for a plot against the last axis, or the arguments of `Table.plot`.
    """
    scales = [*scales, *["released"] * ("model" in flags)]
    scale, script = _parse(scales, {name: FLAGS[name] for name in (*flags, "seeds")}), Path(sys.argv[0])
    command = ["python", f"experiments/{script.name}", scale.name]
    for name, value in scale.given.items():
        command += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    try:
        table = experiment(scale).noting(f"Scale: {scale.name}. Command: {shlex.join(command)}")
    except gb.UsageError as error:
        sys.exit(str(error))
    print(table)
    for ending in ["md", "tex", "csv", *["svg"] * (plot is True)]:
        table.save(f"{scale.out}/results/{script.stem}.{ending}")
    if isinstance(plot, dict):
        table.plot(f"{scale.out}/results/{script.stem}.svg", **plot)
    if any(cell.state != "done" for cell in table.cells):
        sys.exit("Some cells have no result.")


def pretrain_or_plan(phases: Callable[[Scale], list[gb.Pretrain]], target: str) -> None:
    scale = _parse(["smoke", "small", "paper"], {"plan": {"action": "store_true", "help": f"For a {target}."}})
    first, *later = phases(scale)
    if "plan" not in scale.given:
        for phase in (first, *later):
            print(gb.pretrain(phase).metrics)
        return
    gb.connect(platform="cpu", hosts=1)
    plans = [gb.plan(first, target)]
    for trunk, branch in zip([first, *later], later, strict=False):  # its trunk is yet to be trained
        shape = {"seq_len": branch.seq_len, "batch_size": branch.batch_size, "steps": branch.steps - trunk.steps}
        plans.append(gb.plan(dataclasses.replace(first, **shape), target))  # type: ignore[arg-type]
    print(*plans, sep="\n")
    sys.exit(not all(plan.fits for plan in plans))
