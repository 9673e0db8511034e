"""The one training loop. It knows no task by name; read `run`, `_train` and then `_take_steps`."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gptbert import saved
from gptbert.console import note, progress
from gptbert.data.io.prefetch import map_ahead
from gptbert.data.tokens.phases import positions_after
from gptbert.devices import hosts, stopping
from gptbert.devices.mesh import platform_of
from gptbert.devices.process import reusing_memory
from gptbert.errors import require
from gptbert.model import Model, load
from gptbert.nn.config import Execution
from gptbert.nn.terms import weighted_loss
from gptbert.runs.cell import saw_result
from gptbert.runs.folder import run_context
from gptbert.runs.logs import open_log
from gptbert.runs.spec import CARRIED
from gptbert.store.checkpoints import Checkpoints, read_tree
from gptbert.store.files import is_remote
from gptbert.store.records import Difference, listed
from gptbert.store.weights import on_host
from gptbert.tasks.base import Batch, Task
from gptbert.tasks.parts import frozen_models, keeps_task
from gptbert.train import hooks as built_in
from gptbert.train import states
from gptbert.train.dataset import Dataset
from gptbert.train.execution import layout_of
from gptbert.train.hooks import Hook, Speedometer
from gptbert.train.resolving import resolve
from gptbert.train.result import Progress, Result, Validation, as_validation, with_remarks
from gptbert.train.resuming import changes_since_stored, require_same_on_all_hosts
from gptbert.train.room import Demand
from gptbert.train.settings import Training, given_settings
from gptbert.train.step import FLOP_COUNTS, NOT_FINITE, StepScalars, programs_for
from gptbert.train.tracking import Tracking, chosen_loggers


class _Running(NamedTuple):
    """A step that the devices may still be working on."""

    metrics: dict[str, jax.Array]
    lr: float
    padded_tokens: int
    is_awaited: bool = False  # by a hook; otherwise only loggers see it, so that no result depends on the timing


class Trainer:
    """Trains a model on a task and a data set, with resuming, sharding, logs and checkpoints.

    `validate(trainer)` returns a dictionary of metrics or an `Evaluation`; by default it is the data set's own.
    `model` is the model to start from, instead of the one in the settings. `record` holds any other values that affect
    the result: if they change, the stored run is not resumed or reused.
    """

    def __init__(
        self,
        settings: Training,
        task: Task,
        data: Dataset,
        *,
        steps: int | None = None,
        validate: Callable[["Trainer"], Any] | None = None,
        hooks: Sequence[Hook] = (),
        model: Model | None = None,
        record: Mapping[str, Any] | None = None,
    ) -> None:
        require(
            isinstance(task, Task) and isinstance(data, Dataset), "Give a gptbert.Task, and then a gptbert.Dataset."
        )
        with run_context(settings.out, settings.cache) as (self.folder, _):
            run = resolve(settings, task, data, steps, model, validate, hooks, record or {})
            stopping.stop_if_asked()
        self.spec, self.settings, self.task, self.data = run.spec, run.settings, run.task, run.data
        self.steps, self.keep_steps = run.spec.steps, sorted({*settings.keep_steps, *run.data.keep_steps})
        self.layout = layout_of(run.step_config)  # how it is computed on these devices
        self.state: dict[str, Any] = {}  # `params`, and the `optimizer`'s state
        self.hook_state: dict[str, Any] = {}  # what hooks keep in the checkpoints
        self.progress, self.model_step = Progress(), 0
        self.validation: Validation | None = None  # the latest

        self._run, self._given, self._validate, self._own_hooks = run, settings, validate, list(hooks)
        self._has_own_length = steps is not None
        self._config, self._programs = run.step_config, programs_for(run.step_config)
        self._frozen_models = frozen_models(run.start, run.step_config.mesh)
        self._schedule, self._speed = run.hyperparameters.make_schedule(self.steps), Speedometer()
        self._unused: dict[str, Any] = {}  # parts of the model that the loss does not use, which stay as they are
        self._hooks: list[Hook] = []
        self._running: _Running | None = None

    def run(self) -> Result:
        """Trains, or resumes, the run in `settings.out`. On a finished run it only returns the result."""
        folder, settings = self.folder, self.settings
        with run_context(settings.out, settings.cache), Tracking(chosen_loggers(settings.logger)) as tracking:
            require_same_on_all_hosts(self)
            if is_remote(folder.path):  # there a claim stops the run before it, so one that is refused makes none
                changes_since_stored(self)
                hosts.exchange()
            with folder.held() as obstacle:
                changes = changes_since_stored(self)
                if not changes and (stored := folder.result()):
                    note(f"The run in {folder.path} is already finished.")
                    tracking.start(folder, stored["step"], finished=True)
                    stored["resumed_from"] = stored["step"]
                    result = Result(model=self._stored_model(), out=folder.path, **stored)
                else:
                    remedy = "resume a copy on another disk" if folder.saved_steps() else "choose another folder"
                    require(not obstacle, f"Cannot write to {folder.path} ({obstacle}); {remedy}.")
                    result = self._train(changes, tracking)
                for hook in self._own_hooks:
                    result = hook.conclude(self, result)
            saw_result(result)
            tracking.summary(result)
            return result

    def _train(self, changes: list[Difference], tracking: Tracking) -> Result:
        settings, folder = self.settings, self.folder
        Demand.of_step(settings, self._config, self.data.batch_size, self.data.example_shape()).require_room()
        stopping.stop_if_asked()  # also, all hosts have read the folder before one changes it
        stopping.defer()
        with ExitStack() as opened:
            checkpoints = Checkpoints(folder.checkpoints, settings.keep_last, hosts.new_channel().exchange)
            resumed_from = opened.enter_context(closing(checkpoints)).latest()
            self._begin(resumed_from, changes)
            log = opened.enter_context(closing(open_log(folder.path, self.progress.step, folder.check_claim)))
            tracking.start(folder, self.progress.step, finished=False)

            first = [built_in.Validate(), *[built_in.Callback()] * bool(settings.callback), *self._own_hooks]
            logging = built_in.Logging(log, tracking, self._speed, first)
            saving = built_in.Checkpointing(self, checkpoints, log, self._speed)
            self._hooks = [*first, logging, built_in.SkippedSteps(checkpoints), saving]
            if settings.profile:
                profiling = built_in.Profiling(folder.path, range(self.progress.step, self.steps), self._speed)
                self._hooks.append(opened.enter_context(closing(profiling)))
            if platform_of(self._config.mesh) == "cpu":
                opened.enter_context(reusing_memory())
            self._take_steps(logging)
            saving.save_unless_saved(self)

        self.model_step = self.progress.step
        if settings.keep == "best" and self.progress.best_step not in (None, self.model_step):
            self.restore_weights(self.progress.best_step)
        for hook in self._hooks:
            hook.finish(self)
        validation = with_remarks(self.validation or self.validate(), self)
        hosts.by_leader(folder.check_claim)
        model = dataclasses.replace(self.model, execution=Execution(mesh=self._config.mesh))  # no step will reuse it
        saved.save(model, folder.model)
        result: dict[str, Any] = self.progress.summary() | validation.summary()
        result |= {"mesh": self.layout["mesh"], "microbatches": self.layout["microbatches"]}
        folder.finish(result := result | {"resumed_from": resumed_from, "model_step": self.model_step})
        return Result(model=dataclasses.replace(model, _run=folder.path), out=folder.path, **result)

    def _begin(self, step: int | None, changes: list[Difference]) -> None:
        """Takes the state from the run's own checkpoint of `step`, from its trunk's, or from the starting model."""
        run, folder = self._run, self.folder
        if step is None:
            if parent := run.spec.parent:
                note(f"Going on from step {parent.step:,} of {parent.run}.")
            self.state, self._unused, self.hook_state, self.progress = states.first(run, self._programs)
        else:
            note(f"Resuming from step {step:,}.")
            self.state, self._unused, self.hook_state, self.progress = states.stored(run, self._programs, folder, step)
            # An earlier start may have made changes, and died before it saved a checkpoint.
            for attempt in folder.record()["attempts"]:
                if attempt.get("progress", {}).get("step") == step:
                    self.progress = Progress(**attempt["progress"])
            if changes:
                note(f"From step {step} on, {listed(changes)}. A fresh run with these settings would differ.")
                self.progress.go_on(changes, states.kept_when_finished(folder, self._given), self.steps)
        self.progress.kept_steps = sorted({*self.progress.kept_steps, *self.keep_steps})
        self._run = dataclasses.replace(run, start=dataclasses.replace(run.start, params={}))  # frees the first weights
        trained = self._config.split(self.state["params"])[0]
        count, devices = sum(leaf.size for leaf in jax.tree.leaves(trained)), self.layout["devices"]
        note(
            f"Training {count:,} parameters on {len(devices)} x {devices[0]}: {run.hyperparameters.summary(self.steps)}"
        )
        if shares := self._config.optimizer.shares(trained):
            note(shares)
        attempt = {"changes": list(map(str, changes)), "from_step": self.progress.step, "trained_parameters": count}
        attempt |= {"progress": dataclasses.asdict(self.progress)} if changes and step is not None else {}
        folder.begin(self.spec, attempt | self.layout | {"settings": given_settings(self._given)})
        saved.save_description(self.model, folder.model)

    def _take_steps(self, logging: built_in.Logging) -> None:
        on_cpu = platform_of(self._config.mesh) == "cpu"  # there a launch may block, which would misplace the timings
        compiled: dict[Any, Any] = {}
        with self._speed.paused():
            for hook in self._hooks:
                hook.start(self)

        remaining = range(self.progress.step, self.steps)
        with (
            closing(map_ahead(self._inputs, remaining, min(4, (os.cpu_count() or 1) // 4 + 1))) as inputs,
            progress("Training", self.steps, self.progress.step) as show,
        ):
            for done, batch in zip(remaining, inputs, strict=True):
                for hook in self._hooks:
                    hook.before_step(self, done + 1)
                if self.progress.is_stopping:
                    self.wait()
                    break
                lr = self._schedule(done)
                arguments = (self._frozen_models, batch, self._scalars(done, lr))
                shape = tuple(array.shape for array in batch.values())
                if shape not in compiled:
                    self.wait()
                    with self._speed.paused():
                        show(done, "compiling")
                        compiled[shape] = self._programs.compiled_step(self.state, *arguments)
                # Metrics are read a step late, so that the devices always have the next step to work on.
                self.state, metrics = compiled[shape](self.state, *arguments)
                self.wait()
                waiting = [hook for hook in self._hooks if hook.reads_weights or hook.changes_results]
                is_awaited = any(hook.is_due(self, done + 1) for hook in waiting)
                self._running = _Running(metrics, lr, batch["tokens"].size, is_awaited)
                if on_cpu or is_awaited:
                    self.wait()
                show(done + 1, f"step {done + 1:,} of {self.steps:,}{logging.status}")

    def _inputs(self, done: int) -> Batch:
        size = self.data.batch_size
        return self._config.place(self.data.part(done, self._config.own_examples(size)), size)

    def _scalars(self, done: int, lr: float) -> StepScalars:
        return StepScalars.of(self.settings.seed, done, lr, self._run.hyperparameters.weight_decay)

    def wait(self) -> None:
        """Waits for the step that is running, if there is one, and calls the hooks that are due after it."""
        running, self._running = self._running, None
        if running is None:
            return
        progress, fetched = self.progress, on_host(running.metrics)
        counts, not_finite = fetched.pop(FLOP_COUNTS), fetched.pop(NOT_FINITE)
        progress.flops = None if counts is None or progress.flops is None else progress.flops + counts.total()
        metrics = {name: float(value) for name, value in fetched.items()}
        self._speed.count(tokens := int(metrics.pop("tokens")), running.padded_tokens)
        progress.step, progress.tokens, progress.loss = progress.step + 1, progress.tokens + tokens, metrics["loss"]
        entry: dict[str, Any] = {"step": progress.step, "loss": progress.loss, **metrics, "tokens": progress.tokens}
        if progress.flops is not None:
            entry.setdefault("flops", progress.flops)
        entry |= {"lr": running.lr} if self._run.hyperparameters.follows_schedule else {}
        if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
            progress.skipped_steps.append(progress.step)
            entry |= {"skipped": True, "not_finite": not_finite.first()}
        self.validation = None
        for hook in self._hooks:
            is_logger, was_stopping = not (hook.reads_weights or hook.changes_results), progress.is_stopping
            if (running.is_awaited or is_logger) and hook.is_due(self, progress.step):
                with self._speed.paused() if hook.reads_weights else nullcontext():
                    hook.after_step(self, entry)
                require(
                    not is_logger or progress.is_stopping == was_stopping,
                    f"{type(hook).__name__} stops the run, so it changes results; leave its changes_results True.",
                )

    def stop(self) -> None:
        """Ends the run as finished. Call it from a hook, on every host."""
        self.progress.is_stopping = True

    @property
    def model(self) -> Model:
        """The current model, in the training precision. The next step overwrites it; `copy_of_model` can be kept."""
        start, step = self._run.start, self.model_step or self.progress.step
        return dataclasses.replace(
            start,
            params=self._unused | self.state["params"],
            task=self.task if keeps_task(self.task, start.config) else None,
            execution=self._config.network.execution,
            corpus_positions=positions_after(self.spec.data.get(CARRIED, {}), step) or start.corpus_positions,
        )

    def copy_of_model(self) -> Model:
        """Returns a copy of the current model. It computes in float32, as a loaded model does."""
        params = self._unused | jax.tree.map(jnp.copy, self.state["params"])
        return dataclasses.replace(self.model, params=params, execution=Execution(mesh=self._config.mesh))

    def restore_weights(self, step: int) -> None:
        """Makes the kept checkpoint of `step` the run's final model. Call it from a hook's `finish`."""
        params = read_tree(self.folder.checkpoints, step, "params", self._config.shardings)
        self.state["params"] = {name: params[name] for name in self.state["params"]}
        self.model_step, self.validation = step, None

    def validate(self) -> Validation:
        """Evaluates the current model on the validation data."""
        self.validation = as_validation((self._validate or self.data.validate)(self))
        return self.validation

    def mean_losses(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Returns the task's mean loss and each of its terms, without dropout. No batch may exceed the batch size."""
        size, results, seen = self.data.batch_size, [], 0
        own_examples, params = self._config.own_examples(size), self.state["params"] | self._frozen_models
        for batch in batches:
            require(len(batch["tokens"]) <= size, f"A validation batch has more than {size} examples; split it.")
            own = {name: array[own_examples[own_examples < len(array)]] for name, array in batch.items()}
            numbers = np.int32(seen), np.int32(self.progress.step)
            results.append(self._programs.validation_step(params, self._config.place(own, size), *numbers))
            seen += len(batch["tokens"])
        terms = jax.tree.map(lambda *parts: np.sum(parts, dtype=np.float64), *on_host(results))
        means = {name: float(term.total / term.count) if term.count else math.nan for name, term in terms.items()}
        return {"loss": float(weighted_loss(terms)), **means}

    def _stored_model(self, step: int | None = None) -> Model:
        config, task = self._run.start.config, self.task if keeps_task(self.task, self._run.start.config) else None
        own: dict[str, Any] = {"config": config, "block": config.block, "backbone": config.backbone, "task": task}
        # The run's spec has already shown that the code is the same, or is about to.
        return load(self.folder.path, step=step, mesh=self.layout["mesh"], allow_changed_code=True, **own)

    def _first_steps(self, steps: range) -> Iterator[dict[str, float]]:
        """The loss and the gradient norm of the run's first steps, taken again. Nothing is stored."""
        state = states.first(states.at_the_fork(self._run), self._programs)[0] if steps else {}
        for done in steps:
            arguments = self._frozen_models, self._inputs(done), self._scalars(done, self._schedule(done))
            state, metrics = self._programs.compiled_step(state, *arguments)(state, *arguments)
            yield {name: float(on_host(metrics[name])) for name in ("loss", "gradient_norm")}

    def _stored_scores(self, step: int, is_finished: bool) -> Validation | None:
        """Validates the stored weights again. None if that may need what a hook held, and no checkpoint has."""
        has_checkpoint = step in self.folder.saved_steps()
        self.hook_state = states.of_hooks(self._config, self.folder, step) if has_checkpoint else {}
        if self.spec.hooks and self.spec.validate and not self.hook_state:
            return None
        model, task = self._stored_model(None if is_finished else step), self.task
        self.state, self.task, self.progress = {"params": model.params}, model.task or task, Progress(step=step)
        found = self.validate()
        self.state, self.task, self.validation = {}, task, None
        return found
