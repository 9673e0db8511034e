"""Choosing a run's loggers, and calling them on the first host."""

import functools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.runs.folder import RunFolder
from gptbert.runs.loggers import Logger, RunInfo
from gptbert.runs.logs import Entry, grouped
from gptbert.runs.wandb_logger import Wandb
from gptbert.train.result import Result

LoggerName = Literal["wandb", "none"]


def chosen_loggers(given: LoggerName | Logger | Sequence[LoggerName | Logger] | None) -> list[Logger]:
    source, chosen = ("GPTBERT_LOGGER", os.getenv("GPTBERT_LOGGER") or "none") if given is None else ("logger", given)
    listed: list[Any] = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
    for each in listed:
        require(
            isinstance(each, Logger) or each in ("wandb", "none"),
            f"{source} is {each!r:.60}; give wandb, none, or in Python an instance of gptbert.Logger.",
        )
    return [Wandb() if each == "wandb" else each for each in listed if each != "none"]


class Tracking(ExitStack):
    """Every host calls the methods. Leaving the context closes the loggers that have started."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        super().__init__()
        self._loggers = list(loggers) if hosts.is_leader() else []

    def start(self, folder: RunFolder, step: int, finished: bool) -> None:
        hosts.by_leader(self._start, folder, step, finished)  # if a tracker refuses, every host stops at once

    def _start(self, folder: RunFolder, step: int, finished: bool) -> None:
        for logger in self._loggers:
            record = folder.record()
            attempts = tuple(each["from_step"] for each in record["attempts"])
            config = folder.spec().compared()
            logger.start(RunInfo(folder=folder.path, config=config, step=step, finished=finished, attempts=attempts))
            self.push(functools.partial(_close, logger))

    def log(self, entry: Entry) -> None:
        for logger in self._loggers:
            logger.log(entry["step"], grouped(entry))

    def summary(self, result: Result) -> None:
        for logger in self._loggers:
            logger.summary(_final_metrics(result))


def _close(logger: Logger, kind: Any, *details: Any) -> None:
    logger.close(kind is not None)


def _final_metrics(result: Result) -> dict[str, Any]:
    scores = result.metrics | {f"{name}_standard_error": value for name, value in result.standard_errors.items()}
    totals = {name: getattr(result, name) for name in ("step", "model_step", "tokens", "flops")}
    return {
        name.replace("_", "/", 1) if name.startswith("test_") else f"final/{name}": value
        for name, value in (totals | scores).items()
        if value is not None
    }
