"""What every experiment shares: its command line, and where its table goes.

    python experiments/NAME.py smoke|small|paper [--data DATA] [--out runs/experiments]

DATA, by default GPTBERT_DATA, holds the public data sets that docs/experiments.md lists. At `paper`, gs:// will do.
Run a command again and it goes on, cell by cell. Experiments with one --out share their pretraining runs.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gptbert as gb


@dataclasses.dataclass(frozen=True)
class Scale:
    name: str
    data: str
    out: str

    def pick(self, smoke: Any, small: Any, paper: Any) -> Any:
        return {"smoke": smoke, "small": small, "paper": paper}[self.name]

    def sweep(self, name: str, trial: Callable[..., Any], seeds: int = 3, **grid: Any) -> gb.Table:
        count = self.pick(1, seeds, seeds)
        return gb.sweep(trial, grid, seeds=count, out=f"{self.out}/{name}", keep_checkpoints=False)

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


def published(columns: list[str], rows: Mapping[str, list[float]]) -> dict[str, dict[str, float]]:
    """From a paper's percentages to fractions."""
    return {
        f"{name}, published": {column: round(value / 100, 5) for column, value in zip(columns, values, strict=True)}
        for name, values in rows.items()
    }


def _parse(more: Callable[[argparse.ArgumentParser], Any] = lambda parser: None) -> tuple[Scale, argparse.Namespace]:
    about = sys.modules["__main__"].__doc__
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scale", choices=["smoke", "small", "paper"])
    parser.add_argument("--data", default=os.environ.get("GPTBERT_DATA", "data"))
    parser.add_argument("--out", default="runs/experiments")
    more(parser)
    flags = parser.parse_args()
    return Scale(flags.scale, flags.data.rstrip("/"), f"{flags.out.rstrip('/')}/{flags.scale}"), flags


def tabulate(experiment: Callable[[Scale], gb.Table], plot: bool = False) -> None:
    scale, _ = _parse()
    print(table := experiment(scale).noting(f"Scale: {scale.name}."))
    for ending in ["md", "tex", "csv", *["svg"] * plot]:
        table.save(f"{scale.out}/results/{Path(sys.argv[0]).stem}.{ending}")
    if any(cell.state != "done" for cell in table.cells):
        sys.exit("Some cells have no result.")


def pretrain_or_plan(phases: Callable[[Scale], list[gb.Pretrain]], target: str) -> None:
    scale, flags = _parse(lambda parser: parser.add_argument("--plan", action="store_true", help=f"For a {target}."))
    first, *later = phases(scale)
    if not flags.plan:
        for phase in (first, *later):
            print(gb.pretrain(phase).metrics)
        return
    gb.connect(platform="cpu", hosts=1)
    fresh = {"model": None, "arch": first.arch, "tokenizer": first.tokenizer}  # a later phase's weights are yet to come
    plans = [gb.plan(dataclasses.replace(phase, **fresh), target) for phase in (first, *later)]  # type: ignore[arg-type]
    print(*plans, sep="\n")
    sys.exit(not all(plan.fits for plan in plans))
