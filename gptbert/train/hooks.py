"""What happens between steps: validation, callbacks, logging, checkpoints, stopping and profiling."""

import dataclasses
import json
import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.console import note
from gptbert.devices import hosts, stopping
from gptbert.devices.sharding import on_mesh
from gptbert.errors import DivergedError, Interrupted, UsageError, require
from gptbert.runs.logs import Entry, Log
from gptbert.saved import fixed_output
from gptbert.store.checkpoints import Checkpoints, by_path
from gptbert.store.files import write_whole
from gptbert.store.weights import Params, flatten, on_host, unflatten
from gptbert.train.step import in_model_order

if TYPE_CHECKING:
    from gptbert.train.result import Result
    from gptbert.train.tracking import Tracking
    from gptbert.train.trainer import Trainer

_SECONDS_BETWEEN_VOTES = 0.25
_SPEEDS = ("seconds", "tokens_per_second", "padded_tokens_per_second")
_UNTRACED, _TRACED = 5, 3  # the first steps warm up


class Hook:
    """Code that a `Trainer` calls around each step, on every host. Steps count from 1 here, as in the log.

    Whatever a hook must remember goes in `trainer.hook_state`, a dictionary that is saved in the checkpoints. Its
    values are arrays, plain JSON, or dictionaries of those. To send metrics to a tracker, subclass `Logger` instead.
    """

    # If true, `trainer.model` has this step's weights. If both are false, the devices may run the next step.
    reads_weights: ClassVar[bool] = True
    # If true, the run records the hook, and is not resumed or reused after the hook has changed.
    changes_results: ClassVar[bool] = True

    def start(self, trainer: "Trainer") -> None:
        """Called before the first step, and again when a run resumes."""

    def before_step(self, trainer: "Trainer", step: int) -> None:
        """Called before each step. The previous step may still be running; `trainer.wait()` waits for it."""

    def is_due(self, trainer: "Trainer", step: int) -> bool:
        """Returns whether to call `after_step`. It must change nothing, and give the same answer on all hosts.

        It is first asked while the step is still running, so it cannot go by that step's loss.
        """
        return True

    def after_step(self, trainer: "Trainer", entry: Entry) -> None:
        """Called after a step. `entry` holds the step's metrics, and anything that you add to it is logged."""

    def finish(self, trainer: "Trainer") -> None:
        """Called after the last step and its checkpoint, before the model is saved."""

    def conclude(self, trainer: "Trainer", result: "Result") -> "Result":
        """Returns the result, perhaps with more scores. It is also called for a run that was already finished."""
        return result


def _every(interval: int | None, trainer: "Trainer", step: int) -> bool:
    """None is every epoch, or else the usual interval. The last step always counts."""
    interval = trainer.data.epoch_steps or _usual_interval(trainer.steps) if interval is None else interval
    return step == trainer.steps or bool(interval and step % interval == 0)


class Validate(Hook):
    """Evaluates on the validation data, tracks the best step by `keep_best`, and stops when `patience` runs out."""

    def start(self, trainer: "Trainer") -> None:
        keep_best = trainer.settings.keep_best
        if keep_best not in (None, trainer.data.main_metric):  # a misspelt name must not surface hours later
            names = ["loss", *(f"validation_{name}" for name in trainer.validate().metrics)]
            require(keep_best and keep_best[4:] in names, f"keep_best must name one of {', '.join(names)}.")
        self._stop_if_impatient(trainer)

    def _stop_if_impatient(self, trainer: "Trainer") -> None:
        if trainer.progress.since_best >= (trainer.settings.patience or math.inf):
            trainer.stop()

    def is_due(self, trainer: "Trainer", step: int) -> bool:
        return _every(trainer.settings.validate_every, trainer, step)

    def after_step(self, trainer: "Trainer", entry: Entry) -> None:
        metrics, progress = trainer.validate().metrics, trainer.progress
        entry |= {f"validation_{name}": value for name, value in metrics.items()}
        if metrics:
            note(
                f"Step {entry['step']:,}, validation: "
                + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            )
        if trainer.settings.keep_best is None:
            return
        direction, name = trainer.settings.keep_best.split(":", 1)
        value, best = entry[name] * (1 if direction == "max" else -1), progress.best_value
        if "skipped" in entry or not math.isfinite(value) or (best is not None and value <= best):
            progress.since_best += 1
        else:
            progress.best_step, progress.best_value, progress.since_best = entry["step"], value, 0
        self._stop_if_impatient(trainer)


class Callback(Hook):
    def is_due(self, trainer: "Trainer", step: int) -> bool:
        return _every(trainer.settings.callback_every, trainer, step)

    def after_step(self, trainer: "Trainer", entry: Entry) -> None:
        assert trainer.settings.callback is not None
        returned: Mapping[str, Any] = trainer.settings.callback(trainer.copy_of_model(), entry["step"]) or {}
        taken = [name for name in (*entry, *_SPEEDS) if name != "flops"]  # a callback may give its own count
        require(not returned.keys() & set(taken), f"The callback must not return any of {', '.join(taken)}.")
        entry |= returned


class Speedometer:
    """Measures throughput since it was last read, without the time for compiling, validating and saving."""

    def __init__(self) -> None:
        self._since, self._steps, self._real, self._padded = time.perf_counter(), 0, 0, 0

    def count(self, real_tokens: int, padded_tokens: int) -> None:
        self._steps, self._real, self._padded = self._steps + 1, self._real + real_tokens, self._padded + padded_tokens

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._since
        speeds = (seconds / self._steps, self._real / seconds, self._padded / seconds)
        self._since, self._steps, self._real, self._padded = self._since + seconds, 0, 0, 0
        return dict(zip(_SPEEDS, speeds, strict=True))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Use it only while no step is running. A pause inside another counts once."""
        start, since = time.perf_counter(), self._since
        yield
        self._since = since + time.perf_counter() - start


@dataclasses.dataclass
class Logging(Hook):
    """Logs every `log_every` steps, and whenever one of the `earlier` hooks has run."""

    log: Log
    tracking: "Tracking"
    speed: Speedometer
    earlier: Sequence[Hook]
    status: str = ""

    reads_weights = changes_results = False

    def is_due(self, trainer: "Trainer", step: int) -> bool:
        is_first = step == trainer.spec.first_step + 1
        special = is_first or step in trainer.progress.skipped_steps[-1:] or trainer.progress.is_stopping
        return (
            special
            or step % trainer.settings.log_every == 0
            or any(each.is_due(trainer, step) for each in self.earlier)
        )

    def after_step(self, trainer: "Trainer", entry: Entry) -> None:
        entry |= self.speed.read()
        self.log.write(plain := {name: np.asarray(value).tolist() for name, value in entry.items()})
        self.tracking.log(plain)
        self.status = f", loss {entry['loss']:.3f}, {entry['tokens_per_second']:,.0f} tokens/s"


class Checkpointing(Hook):
    """Saves checkpoints at intervals of steps and of time, and when a signal to any host stops the run."""

    def __init__(self, trainer: "Trainer", checkpoints: Checkpoints, log: Log, speed: Speedometer) -> None:
        every, minutes = trainer.settings.checkpoint_every, trainer.settings.checkpoint_minutes
        self._checkpoints, self._log, self._speed = checkpoints, log, speed
        self._interval = _usual_interval(trainer.steps) if every is None else every
        self._seconds = 60 * (30 * (every is None) if minutes is None else minutes)
        self._saved = self._voted = time.monotonic()
        self._next_vote, self._gap = 0, 1

    def start(self, trainer: "Trainer") -> None:
        if self._checkpoints.latest() is None and trainer.progress.step == 0 and 0 in trainer.progress.kept_steps:
            self._save(trainer)

    def save_unless_saved(self, trainer: "Trainer") -> None:
        """At the end, since a hook may stop the run between two steps."""
        progress = trainer.progress
        first = trainer.spec.first_step
        if first < progress.step == first + sum(step > first for step in progress.skipped_steps):
            raise _diverged(f"No step of the {progress.step - first} has succeeded", self._checkpoints)
        if progress.step != self._checkpoints.latest():
            self._save(trainer)

    def before_step(self, trainer: "Trainer", step: int) -> None:
        if step < self._next_vote:
            return
        stop, save, written = self._vote(step)
        if written:  # so a failed save stops all hosts at one step
            self._checkpoints.wait()
        if stop or save:
            trainer.wait()
            if step - 1 not in (self._checkpoints.latest(), *trainer.progress.skipped_steps[-1:]):
                with self._speed.paused():
                    self._save(trainer)
        if stop:
            saved = self._checkpoints.latest() or 0
            raise Interrupted(f"Stopped; the same command resumes from the saved step {saved:,}.")

    def is_due(self, trainer: "Trainer", step: int) -> bool:
        progress = trainer.progress
        if step == trainer.steps or step in progress.kept_steps:
            return True
        # The weights behind a bad step may be its cause: they must not push out the last good checkpoint.
        wanted = _every(self._interval, trainer, step) or step == progress.best_step or trainer.progress.is_stopping
        return wanted and step not in progress.skipped_steps[-1:]

    def after_step(self, trainer: "Trainer", entry: Entry) -> None:
        self._save(trainer)

    def _vote(self, step: int) -> tuple[bool, bool, bool]:
        """The hosts agree whether to stop (any signal), whether to save (host 0's clock), and if saving is done."""
        now = time.monotonic()
        # Quick steps share a vote, so that hosts do not spend their time waiting for each other.
        gap = min(2 * self._gap, 1 + int(self._gap * _SECONDS_BETWEEN_VOTES / (now - self._voted + 1e-9)))
        own = [stopping.asked(), 0 < self._seconds <= now - self._saved, self._checkpoints.is_saving(), gap]
        signals, due, saving, gaps = zip(*hosts.exchange(own), strict=True)
        self._gap, self._voted = gaps[0] if len(gaps) > 1 else 1, now
        self._next_vote = step + self._gap
        return any(signals), due[0], not any(saving)

    def _save(self, trainer: "Trainer") -> None:
        progress, model = trainer.progress, trainer.model
        if path := _first_not_finite(trainer.state["params"]):
            raise _diverged(f"After step {progress.step} the weights are not finite, first {path}", self._checkpoints)
        hosts.by_leader(self._log.flush)  # a checkpoint is never ahead of the log
        held = flatten(trainer.hook_state)
        arrays = {name: jnp.asarray(held.pop(name)) for name in list(held) if hasattr(held[name], "shape")}
        try:
            values = {"hook_values": json.loads(json.dumps(held)), "output": fixed_output(model)}
        except TypeError as error:
            raise UsageError(f"hook_state can hold arrays, plain JSON and dictionaries of those ({error}).") from error
        trees = {"params": model.params, "optimizer": by_path(trainer.state["optimizer"])}
        assert model.execution.mesh is not None
        trees["hooks"] = on_mesh(unflatten(arrays), model.execution.mesh, model.config)
        kept = [*progress.kept_steps, progress.best_step]
        self._checkpoints.save(progress.step, trees, dataclasses.asdict(progress) | values, kept)
        self._saved = time.monotonic()


@dataclasses.dataclass
class SkippedSteps(Hook):
    """Names each step that was not finite, and stops the run after too many in a row."""

    checkpoints: Checkpoints

    reads_weights = changes_results = False

    def is_due(self, trainer: "Trainer", step: int) -> bool:
        return step in trainer.progress.skipped_steps[-1:]

    def after_step(self, trainer: "Trainer", entry: Entry) -> None:
        step, limit = entry["step"], trainer.settings.max_skipped
        fault = f"Step {step} has loss {entry['loss']:g} and gradient norm {entry['gradient_norm']:g}"
        fault += f" (the first that is not finite is {entry['not_finite']})"
        if trainer.progress.skipped_steps[-limit - 1 :] == list(range(step - limit, step + 1)):
            raise _diverged(f"{fault}, and {limit} before it were skipped", self.checkpoints)
        note(f"{fault}; its update is skipped.")


class Profiling(Hook):
    """A JAX trace of three steps. Each host writes its own."""

    reads_weights = changes_results = False

    def __init__(self, folder: Path, remaining: range, speed: Speedometer) -> None:
        self._folder, self._steps, self._speed = folder / "profile", remaining[: _UNTRACED + _TRACED][-_TRACED:], speed
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def before_step(self, trainer: "Trainer", step: int) -> None:
        if step - 1 in (self._steps.start, self._steps.stop):
            trainer.wait()
            with self._speed.paused():
                if self._scratch:
                    return self.close()
                self._scratch = tempfile.TemporaryDirectory()
                jax.profiler.start_trace(self._scratch.name)

    def close(self) -> None:
        if not self._scratch:
            return
        jax.profiler.stop_trace()
        scratch, self._scratch = self._scratch, None
        with scratch:
            for file in filter(Path.is_file, Path(scratch.name).rglob("*")):
                write_whole(self._folder / file.relative_to(scratch.name), file.read_bytes())
        note(f"A trace from step {self._steps.start + 1} on is in {self._folder}; open it with XProf or Perfetto.")


def _usual_interval(steps: int) -> int:
    return min(1000, max(100, steps // 10))


def _diverged(fault: str, checkpoints: Checkpoints) -> DivergedError:
    latest = checkpoints.latest()
    kept = "No checkpoint was saved" if latest is None else f"The checkpoint of step {latest} is kept"
    return DivergedError(f"{fault}, so the run has stopped. {kept}. Lower the learning rate or lengthen the warmup.")


def _first_not_finite(params: Params) -> str | None:
    flat = flatten(params)
    if jax.default_backend() == "cpu" and jax.device_count() == 1:  # compiling would take longer than the check
        finite = [np.isfinite(leaf).all() for leaf in flat.values()]
    else:
        finite = on_host(_finite_on_devices(list(flat.values())))
    return next(iter(in_model_order(path for path, each in zip(flat, finite, strict=True) if not each)), None)


@jax.jit
def _finite_on_devices(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves])
