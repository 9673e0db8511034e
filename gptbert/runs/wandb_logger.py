"""Weights & Biases as a `Logger`."""

import importlib.util
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptbert.console import note
from gptbert.errors import UsageError, require
from gptbert.runs.loggers import Logger, RunInfo
from gptbert.store.files import is_read_only, is_remote, parse_json, write_whole
from gptbert.store.records import digest

_STATE = "wandb.json"


class Wandb(Logger):
    """Logs to Weights & Biases. `options` go to `wandb.init`, as in `Wandb(project="ablations", tags=["rope"])`.

    wandb's environment variables, such as WANDB_PROJECT and WANDB_MODE, work as usual. The run's folder keeps the id
    of the wandb run in wandb.json, so a resumed run continues it. Steps that were trained without this logger are
    sent from metrics.jsonl. Charts use the metric `step` as their x-axis.
    """

    def __init__(self, **options: Any) -> None:
        require(importlib.util.find_spec("wandb"), "wandb is not installed; run: pip install 'gptbert[wandb]'.")
        self.options = options
        self._run: Any = None

    def __repr__(self) -> str:
        return f"Wandb({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"

    @property
    def fingerprint(self) -> str:
        """A constant, because no option changes a result."""
        return "wandb"

    def start(self, run: RunInfo) -> None:
        self._info, self._file = run, run.folder / _STATE
        self._state = _read_state(self._file)
        if run.step == 0 and self._state.get("config") != digest(run.config):
            self._state = {}  # nothing was saved, so the folder was free for a run with other settings
        if not run.finished:
            self._open()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        # Not as `step=`: wandb drops a step that is below its own counter, as those after a checkpoint would be.
        self._run.log({**metrics, "step": step})

    def summary(self, metrics: Mapping[str, Any]) -> None:
        if self._info.finished:
            if self._state.get("summary") == digest(metrics) and self._state["attempts"] == len(self._info.attempts):
                return
            if is_read_only(self._info.folder):
                return note(f"{self._info.folder} is read-only, so it is not sent to wandb; use a copy.")
            self._open()
        # An earlier model's test scores must not stay beside the scores of one that has trained longer.
        self._run.summary.update(dict.fromkeys(self._state.get("scores", ())) | dict(metrics))
        self._remember(summary=digest(metrics), scores=sorted(metrics))

    def close(self, failed: bool) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(exit_code=int(failed))

    def _open(self) -> None:
        import wandb

        try:
            self._run = self._connected()
        except (wandb.Error, TypeError) as error:
            raise UsageError(
                f"wandb could not start ({error}). Check its options, the connection and `wandb login`, or set "
                "WANDB_MODE=offline. The id of a run that was deleted on the site cannot be given again."
            ) from error
        self._run.define_metric("step", hidden=True)
        for group in ("train/*", "validation/*"):
            self._run.define_metric(group, step_metric="step")
        info = self._info
        unsent_from = min(info.attempts[self._state.get("attempts", 0) :], default=info.step)
        for step, metrics in info.history() if unsent_from < info.step else ():
            if step > unsent_from:
                self.log(step, metrics)
        identity = {name: getattr(self._run, name) for name in ("id", "project", "entity")}
        self._remember(**identity, config=digest(info.config), attempts=len(info.attempts))

    def _connected(self) -> Any:
        import wandb

        try:
            return wandb.init(**self._init_options())
        except wandb.Error as error:
            if not (lost := self._state.get("id")):
                raise
            # A run that was deleted on the site may fail as a timeout does. If a new run starts, the site is there.
            self._state = {name: self._state.get(name) for name in ("project", "entity")}
            run = wandb.init(**self._init_options())
            note(f"wandb cannot continue its run {lost}, which may be deleted ({error}). A new run gets all the steps.")
            return run

    def _init_options(self) -> dict[str, Any]:
        info, state = self._info, self._state
        # With `create_new`, a wandb run that the user's script has open is left alone.
        options: dict[str, Any] = {"resume": "allow", "reinit": "create_new", "allow_val_change": True}
        if "id" not in state and "WANDB_NAME" not in os.environ:
            options["name"] = "/".join(info.folder.parts[-2:])  # a sweep's cell is ARM/seed-N
        if not is_remote(info.folder) and "WANDB_DIR" not in os.environ:
            options["dir"] = str(info.folder)
        options |= self.options | {"config": info.config | dict(self.options.get("config") or {})}
        return options | {name: state[name] for name in ("id", "project", "entity") if state.get(name)}

    def _remember(self, **changes: Any) -> None:
        if not self._run.disabled:  # WANDB_MODE=disabled sends nothing, and makes up its names
            self._state |= changes
            write_whole(self._file, json.dumps(self._state).encode())


def _read_state(file: Path) -> dict[str, Any]:
    """Nothing is lost with it: a new wandb run is sent the whole log."""
    if not file.exists():
        return {}
    with suppress(ValueError):
        if isinstance(state := parse_json(file.read_bytes()), dict):
            return state
    note(f"{file} is damaged, so a new wandb run gets all the steps.")
    return {}
