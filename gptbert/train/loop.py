"""The one loop, for pretraining and fine-tuning."""

import dataclasses
import math
import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.console import note, progress
from gptbert.data.io.prefetch import map_ahead
from gptbert.devices import hosts
from gptbert.devices.memory import reusing_memory
from gptbert.devices.mesh import platform_of
from gptbert.errors import DivergedError, Interrupted, require
from gptbert.model import Model
from gptbert.nn.config import Execution
from gptbert.store.checkpoints import Checkpoints
from gptbert.store.weights import on_host
from gptbert.tasks.parts import frozen_models
from gptbert.tasks.base import Batch
from gptbert.train.clocks import Speedometer, Vote
from gptbert.train.job import Job, Validation
from gptbert.runs.logs import Log
from gptbert.train.profiling import Tracer
from gptbert.train.settings import Training
from gptbert.train.step import StepScalars, StepConfig, State, train_step


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds beside arrays. It is counted on the host, where integers do not overflow."""

    step: int = 0
    tokens: int = 0
    loss: float | None = None
    skipped_steps: list[int] = dataclasses.field(default_factory=list)
    kept_steps: list[int] = dataclasses.field(default_factory=list)
    best_step: int | None = None
    best_value: float | None = None
    since_best: int = 0  # validations


class _Launched(NamedTuple):
    """A step that the devices may still be working on."""

    metrics: dict[str, jax.Array]
    lr: float
    padded_tokens: int


@dataclasses.dataclass
class Loop:
    settings: Training
    job: Job
    program: StepConfig
    state: State
    carried: dict[str, Any]  # parts of the model that the loss does not use; they stay as they are
    progress: Progress
    checkpoints: Checkpoints
    log: Log
    validation: Validation | None = None

    def __post_init__(self) -> None:
        self._speed, self._status = Speedometer(), ""
        settings, usual = self.settings, self.job.validate_every
        defaults = {"validate": usual, "checkpoint": min(1000, max(100, self.job.steps // 10)), "callback": usual}
        given = {
            "validate": settings.validate_every,
            "checkpoint": settings.checkpoint_every,
            "callback": settings.callback_every,
        }
        self._every = {duty: defaults[duty] if every is None else every for duty, every in given.items()}
        minutes = (
            30 * (settings.checkpoint_every is None)
            if settings.checkpoint_minutes is None
            else settings.checkpoint_minutes
        )
        self._vote, self._own_rows = Vote(minutes), self.program.own_rows(self.job.recipe.batch_size)
        self._tracer = Tracer(settings.out if settings.profile else None, range(self.progress.step, self.job.steps))

    def run(self) -> Validation:
        if self.settings.keep_best:  # a misspelt name must not surface hours later
            names = [
                "loss",
                *(f"validation_{name}" for name in self.job.validate(self.program, self.state["params"]).metrics),
            ]
            require(self.settings.keep_best[4:] in names, f"keep_best must name one of {', '.join(names)}.")
        if self.checkpoints.latest() is None and 0 in self.progress.kept_steps:
            self._save()
        allocator = reusing_memory() if platform_of(self.program.mesh) == "cpu" else nullcontext()
        with allocator, closing(self._tracer), progress("Training", self.job.steps, self.progress.step) as show:
            self._take_steps(show)
        return self.validation or self.job.validate(self.program, self.state["params"])

    def model(self) -> Model:
        params = self.carried | jax.tree.map(jnp.copy, self.state["params"])  # the next step reuses the buffers
        return dataclasses.replace(self.job.start, params=params, execution=Execution(mesh=self.program.mesh))

    def _take_steps(self, show: Callable[[float, str], None]) -> None:
        job, schedule = self.job, self.job.recipe.make_schedule(self.job.steps)
        teachers = frozen_models(dataclasses.replace(job.start, task=job.task), self.program.mesh)
        compiled: dict[Any, Any] = {}
        launched: _Launched | None = None
        on_cpu = platform_of(self.program.mesh) == "cpu"  # there a launch may block, which would misplace the timings
        remaining = range(self.progress.step, job.steps)
        with closing(map_ahead(self._prepare, remaining, threads=min(4, (os.cpu_count() or 1) // 4 + 1))) as batches:
            for done, batch in zip(remaining, batches, strict=True):
                if self._out_of_patience:
                    break
                stop, save, written = self._vote.take(done, self.checkpoints.is_saving())
                if written:  # so a failed save stops all hosts at one step
                    self.checkpoints.wait()
                if stop or save:
                    launched = launched and self._finish(launched)
                    self._save_between_steps(stop)
                lr = schedule(done)
                scalars = StepScalars.of(self.settings.seed, done, lr, job.recipe.weight_decay)
                shape = tuple(array.shape for array in batch.values())
                if shape not in compiled:
                    launched = launched and self._finish(launched)
                    with self._speed.paused():
                        show(done, "compiling")
                        compiled[shape] = train_step.lower(self.program, self.state, batch, scalars, teachers).compile()
                if self._tracer.switches_at(done):
                    launched = launched and self._finish(launched)
                    with self._speed.paused():
                        self._tracer.switch()
                self.state, metrics = compiled[shape](self.state, batch, scalars, teachers)
                # Metrics are read a step late, so that the devices always have the next step to work on.
                launched = launched and self._finish(launched)
                launched = _Launched(metrics, lr, batch["tokens"].size)
                if on_cpu or any(self._due(duty, done + 1) for duty in self._every):
                    launched = self._finish(launched)
                show(done + 1, f"step {done + 1:,} of {job.steps:,}{self._status}")

    @property
    def _out_of_patience(self) -> bool:
        return self.job.patience is not None and self.progress.since_best >= self.job.patience

    def _prepare(self, done: int) -> Batch:
        return self.program.place(self.job.batch(done, self._own_rows), self.job.recipe.batch_size)

    def _due(self, duty: str, step: int) -> bool:
        every = self._every[duty]
        if duty == "callback" and self.settings.callback is None:
            return False
        kept = duty == "checkpoint" and step in self.progress.kept_steps
        return kept or step == self.job.steps or bool(every and step % every == 0)

    def _finish(self, launched: _Launched) -> Any:
        """Waits for a step, and does what is due after it. Returns None, for nothing is then in flight."""
        metrics = {name: float(value) for name, value in on_host(launched.metrics).items()}
        self._speed.count(real_tokens := int(metrics.pop("tokens")), launched.padded_tokens)
        self.progress.step = step = self.progress.step + 1
        self.progress.tokens += real_tokens
        self.progress.loss = metrics["loss"]
        skipped = not math.isfinite(metrics["loss"] + metrics["gradient_norm"])
        validate, call, save = (self._due(duty, step) for duty in ("validate", "callback", "checkpoint"))
        entry: dict[str, Any] = {"step": step, "loss": metrics["loss"], **metrics, "tokens": self.progress.tokens}
        logged = skipped or validate or call or step == 1 or step % self.settings.log_every == 0
        if logged:
            entry |= self._speed.read() | ({"lr": launched.lr} if self.job.recipe.follows_schedule else {})
            self._status = f", loss {entry['loss']:.3f}, {entry['tokens_per_second']:,.0f} tokens/s"
        with self._speed.paused() if validate or call or save else nullcontext():  # otherwise a step is in flight
            if skipped:
                self._skip(entry)
            if validate:
                save |= self._validate(entry) or self._out_of_patience
            if call and self.settings.callback:
                returned = self.settings.callback(self.model(), step) or {}
                require(not returned.keys() & entry.keys(), f"The callback must not return any of {', '.join(entry)}.")
                entry |= {name: np.asarray(value).tolist() for name, value in returned.items()}
            if logged:
                self.log.write(entry)
            # The weights behind a bad step may be its cause: they must not push out the last good checkpoint.
            if save and (not skipped or step == self.job.steps or step in self.progress.kept_steps):
                self._save()

    def _skip(self, entry: dict[str, Any]) -> None:
        step, limit = entry["step"], self.settings.max_skipped
        entry["skipped"] = True
        self.progress.skipped_steps.append(step)
        fault = f"Step {step} has loss {entry['loss']:g} and gradient norm {entry['gradient_norm']:g}"
        if self.progress.skipped_steps[-limit - 1 :] == list(range(step - limit, step + 1)):
            self.log.write(entry)
            raise self._diverged(f"{fault}, and {limit} before it were skipped")
        note(f"{fault}; its update is skipped.")

    def _validate(self, entry: dict[str, Any]) -> bool:
        """Returns whether this step is the best so far."""
        self.validation = self.job.validate(self.program, self.state["params"])
        entry |= {f"validation_{name}": value for name, value in self.validation.metrics.items()}
        if self.validation.metrics:
            shown = ", ".join(f"{name} {value:.4f}" for name, value in self.validation.metrics.items())
            note(f"Step {entry['step']:,}, validation: {shown}")
        if self.settings.keep_best is None:
            return False
        direction, name = self.settings.keep_best.split(":", 1)
        value, best = entry[name] * (1 if direction == "max" else -1), self.progress.best_value
        if "skipped" in entry or not math.isfinite(value) or (best is not None and value <= best):
            self.progress.since_best += 1
            return False
        self.progress.best_step, self.progress.best_value, self.progress.since_best = entry["step"], value, 0
        return True

    def _save(self) -> None:
        if not _all_finite(self.state["params"]):
            raise self._diverged(f"After step {self.progress.step} the weights are not finite")
        params, progress = self.carried | self.state["params"], dataclasses.asdict(self.progress)
        kept = [*self.progress.kept_steps, self.progress.best_step]
        hosts.by_leader(self.log.flush)  # a checkpoint is never ahead of the log
        self.checkpoints.save(self.progress.step, params, self.state["optimizer"], progress, kept)
        self._vote.saved()

    def _save_between_steps(self, stop: bool) -> None:
        step = self.progress.step
        if self.checkpoints.latest() != step and step not in self.progress.skipped_steps[-1:]:
            with self._speed.paused():
                self._save()
        if stop:
            saved = self.checkpoints.latest() or 0
            raise Interrupted(f"Stopped; the same command goes on from the saved step {saved:,}.")

    def _diverged(self, fault: str) -> DivergedError:
        latest = self.checkpoints.latest()
        kept = "No checkpoint was saved" if latest is None else f"The checkpoint of step {latest} is kept"
        return DivergedError(
            f"{fault}, so the run has stopped. {kept}. Lower the learning rate or lengthen the warm-up."
        )


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
