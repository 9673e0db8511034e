"""A score over the course of training: one evaluation for each checkpoint of a run."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from gptbert.console import note
from gptbert.devices.connecting import connect
from gptbert.errors import require
from gptbert.evaluation.evaluating import evaluate
from gptbert.evaluation.settings import Evaluate
from gptbert.model import load
from gptbert.runs.logs import read_log
from gptbert.store.files import as_folder
from gptbert.study.cells import Cell
from gptbert.study.outcomes import beside_metrics, collapsed_metrics
from gptbert.study.table import Table


def evaluate_checkpoints(settings: Evaluate, steps: Sequence[int] | None = None, **own_code: Any) -> Table:
    """Evaluates the checkpoints of the run `settings.model`, and returns a table with a row for each step.

    By default it takes every checkpoint that the run has kept: see `keep_steps`. `own_code` goes to `load`.
    """
    from gptbert.store.checkpoints import saved_steps

    connect()
    run = as_folder(settings.model) if isinstance(settings.model, str | os.PathLike) else None
    require(run and (run / "run.json").exists(), "Only a run has checkpoints; give its folder as the model.")
    assert run is not None
    require(settings.out is None, "out would be overwritten at each checkpoint; leave it out.")
    kept = saved_steps(run / "checkpoints")
    require(kept, f"{run} has no checkpoints; train with keep_steps.")
    steps = sorted(set(kept if steps is None else steps))
    require(steps and set(steps) <= set(kept), f"steps is {steps}; choose among the checkpoints {kept}.")
    logged = {entry["step"]: entry for entry in read_log(run)} | {0: {"tokens": 0, "flops": 0}}
    cells = []
    for step in steps:
        note(f"Checkpoint: step {step:,}")
        model = load(run, step=step, mesh=settings.mesh, precision=settings.precision, **own_code)
        found, entry = evaluate(dataclasses.replace(settings, model=model)), logged.get(step, {})
        costs = {name: float(entry[name]) for name in ("tokens", "flops") if name in entry}
        cells.append(
            Cell(
                arm={"step": str(step)},
                seed=settings.seed,
                state="done",
                metrics=found.metrics,
                collapsed=collapsed_metrics(found),
                protocols=[found.protocol],
                runs=[str(run)],
                **beside_metrics(found) | {"costs": costs},  # type: ignore[arg-type]
            )
        )
    return Table(cells=tuple(cells)).noting(f"At step {steps[-1]}: {cells[-1].protocols[0]}.")
