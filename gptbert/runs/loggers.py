"""The hook through which an experiment tracker gets a run's metrics."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gptbert.runs.logs import grouped, read_log


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a `Logger` is told about a run."""

    folder: Path
    config: dict[str, Any]  # the resolved settings that decide the results, as in run.json
    step: int  # the steps that are already done: 0 for a new run
    finished: bool  # if so, the run was finished before this call, and no step follows
    attempts: tuple[int, ...]  # the step from which each attempt at training started, including this one

    def history(self) -> list[tuple[int, dict[str, Any]]]:
        """The logged steps up to `step`, each with its metrics as `Logger.log` gets them."""
        return [(entry["step"], grouped(entry)) for entry in read_log(self.folder) if entry["step"] <= self.step]


class Logger:
    """Sends a run's metrics to an experiment tracker. Subclass it, and give an instance as the `logger` setting.

    Its methods are called on the first host only. A logger is not part of a run's identity, so you may add, change or
    remove one when you resume.
    """

    def start(self, run: RunInfo) -> None:
        """Called first, for a new, a resumed or an already finished run."""

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Gets each line of metrics.jsonl, with names such as `train/loss` and `validation/accuracy`.

        A resumed run logs the steps after its checkpoint again. The later values are the ones that count.
        """

    def summary(self, metrics: Mapping[str, Any]) -> None:
        """Gets the scores of the model that is kept, such as `final/accuracy` and `test/accuracy`."""

    def close(self, failed: bool) -> None:
        """Called last if `start` returned, even when the run fails or is interrupted."""
