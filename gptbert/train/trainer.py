"""The one training loop. It knows no task by name; read `run`, and then `_take_steps`."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.console import note, progress
from gptbert.data.io.prefetch import map_ahead
from gptbert.devices import hosts, stopping
from gptbert.devices.mesh import platform_of
from gptbert.devices.process import reusing_memory
from gptbert.devices.sharding import on_mesh
from gptbert.errors import require
from gptbert.model import Model, load
from gptbert.nn.config import Execution
from gptbert.nn.terms import weighted_loss
from gptbert.runs.folder import SCORING, run_context
from gptbert.runs.logs import open_log
from gptbert.saved import save_description
from gptbert.store import dependencies
from gptbert.store.checkpoints import Checkpoints, read_params
from gptbert.store.weights import on_host
from gptbert.tasks.base import Batch, Task
from gptbert.tasks.parts import auxiliary_params, for_task, frozen_models, keeps_task
from gptbert.train import hooks as built_in
from gptbert.train.dataset import Dataset
from gptbert.train.execution import make_step_config
from gptbert.train.hooks import Hook, Speedometer
from gptbert.train.hyperparameters import defaults_for
from gptbert.train.result import Progress, Result, Validation, as_validation
from gptbert.train.room import Demand
from gptbert.train.settings import Training, given_settings, shared_intervals
from gptbert.train.start import model_for_trainer
from gptbert.train.step import FLOP_COUNTS, StepScalars, programs_for
from gptbert.train.tracking import Tracking, chosen_loggers


class _Running(NamedTuple):
    """A step that the devices may still be working on."""

    metrics: dict[str, jax.Array]
    lr: float
    padded_tokens: int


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
        self.steps: int = data.steps if steps is None else steps  # type: ignore[assignment]
        require(isinstance(self.steps, int) and self.steps > 0, f"steps is {self.steps}; give the number of updates.")
        self.settings, self.task, self.data = settings, task, data
        self._validate, self._own_hooks, self._given_model, self._record = validate, list(hooks), model, record or {}
        self.progress, self.is_stopping = Progress(), False
        self.state: dict[str, Any] = {}  # `params`, and the `optimizer`'s state
        self.validation: Validation | None = None  # the latest

    def run(self) -> Result:
        """Trains, or resumes, the run in `settings.out`. On a finished run it only returns the result."""
        return self._run(lambda result: result)

    def _run(self, conclude: Callable[[Result], Result]) -> Result:
        """`conclude` may add scores to the result while the loggers are still open."""
        with (
            run_context(self.settings.out, self.settings.cache) as (folder, _),
            Tracking(chosen_loggers(self.settings.logger)) as self._tracking,
        ):
            self.folder, self.progress, self.is_stopping = folder, Progress(), False
            configuration = self._assemble()
            with folder.resuming(
                configuration, self._layout | shared_intervals(self.settings), self.settings
            ) as status:
                result = self._finished(status.result) if status.result else self._train(configuration, status)
            dependencies.saw_result(folder.path, result.metrics, result.details)
            self._tracking.summary(result := conclude(result))
            return result

    def _assemble(self) -> dict[str, Any]:
        """Resolves the settings, and returns everything that affects the results. Devices and logging do not."""
        settings, data = self.settings, self.data._for_run(self.folder)
        if data is not self.data:  # what was taken from the data set now comes from the one that the run began with
            self.task = data.task if data.task and self.task is self.data.task else self.task
            self._given_model = data.model if self._given_model is self.data.model else self._given_model
            if settings.model is self.data.model:
                settings = dataclasses.replace(settings, model=data.model)
        start, identity = model_for_trainer(settings, self._given_model, data.model)
        self._start = for_task(start, self.task)
        if not self.folder.result():  # before a data set builds a whole batch to tell its shape
            Demand.least(settings, start.config, self.task, data.batch_size).require_room()
        defaults = defaults_for(self.folder.for_defaults(start.config), self.task)
        self._hyperparameters = defaults.for_batches(settings, start.config, data.batch_size, data._seq_len)
        chosen = {
            "steps": self.steps,
            "seed": settings.seed,
            "precision": settings.precision,
            "keep_best": settings.keep_best,
        }
        own = {
            "freeze": settings.freeze or None,
            "hooks": [hook for hook in self._own_hooks if hook.changes_results] or None,
            "validate": self._validate,
        }
        configuration = {"arch": start.config, "task": self.task, **self._hyperparameters.record(), **chosen, **own}
        # The data set may have been made with another seed or task than the trainer's.
        others = {
            name: value
            for name, value in data._sources_of_batches().items()
            if value is not configuration[name] and value != configuration[name]
        }
        configuration |= {"data_made_with": others or None} | data._record() | identity | dict(self._record)
        self.data = data._resized(self.folder.batch_history(data.batch_size, configuration.get("ramp")))
        self._config = make_step_config(settings, self._start, self._hyperparameters, shape := data._example_shape)
        execution, microbatches = self._config.network.execution, self._config.microbatches
        self._demand = Demand(settings, start.config, self.task, execution, data.batch_size, shape, microbatches)
        self._programs, self._frozen_models = programs_for(self._config), frozen_models(self._start, self._config.mesh)
        self._layout: dict[str, Any] = {"mesh": dict(self._config.mesh.shape), "microbatches": microbatches}
        return configuration

    def _train(self, configuration: dict[str, Any], status: Any) -> Result:
        settings, folder, self._speed = self.settings, self.folder, Speedometer()
        self._demand.require_room()
        stopping.stop_if_asked()  # also, all hosts have read the folder before one changes it
        stopping.defer()
        with ExitStack() as opened:
            checkpoints = Checkpoints(folder.checkpoints, settings.keep_last, hosts.new_channel().exchange)
            trained = self._restore_or_start(opened.enter_context(closing(checkpoints)))
            if any(each.path[0] in {"keep_best", *SCORING} for each in status.changes):
                self.progress.best_step, self.progress.best_value, self.progress.since_best = None, None, 0
            attempt = {"from_step": self.progress.step, "trained_parameters": trained, **self._layout}
            folder.begin(configuration, status.changes, attempt | self._environment())
            save_description(self.model, folder.model)
            log = opened.enter_context(closing(open_log(folder.path, self.progress.step, folder.check_claim)))
            self._tracking.start(folder, self.progress.step, finished=False)

            usual = self.data._epoch_steps or built_in.usual_interval(self.steps)
            first: list[Hook] = [
                built_in.Validate(usual if settings.validate_every is None else settings.validate_every)
            ]
            first += (
                [built_in.Callback(settings.callback, settings.callback_every or usual)] if settings.callback else []
            )
            self._logging = built_in.Logging(log, self._tracking, self._speed, first := first + self._own_hooks)
            saving = built_in.Checkpointing(self, checkpoints, log, self._speed)
            self._hooks = [*first, self._logging, built_in.SkippedSteps(checkpoints), saving]
            if settings.profile:
                profiling = built_in.Profiling(folder.path, range(self.progress.step, self.steps), self._speed)
                self._hooks.append(opened.enter_context(closing(profiling)))
            if platform_of(self._config.mesh) == "cpu":
                opened.enter_context(reusing_memory())
            self._take_steps()

        self.model_step = self.progress.step
        for hook in self._hooks:
            hook.finish(self)
        validation = self.validation or self.validate()
        hosts.by_leader(folder.check_claim)
        model = dataclasses.replace(self.model, execution=Execution(mesh=self._config.mesh))  # no step will reuse it
        model.save(folder.model)
        result: dict[str, Any] = self.progress.summary() | validation.summary() | self._layout
        folder.finish(result := result | {"resumed_from": status.saved_step, "model_step": self.model_step})
        return Result(model=dataclasses.replace(model, _run=folder.path), out=folder.path, **result)

    def _take_steps(self) -> None:
        config, batch_size, hyperparameters = self._config, self.data.batch_size, self._hyperparameters
        schedule, own_examples = hyperparameters.make_schedule(self.steps), config.own_examples(batch_size)
        on_cpu = platform_of(config.mesh) == "cpu"  # there a launch may block, which would misplace the timings
        compiled: dict[Any, Any] = {}
        self._running: _Running | None = None
        with self._speed.paused():
            for hook in self._hooks:
                hook.start(self)

        remaining = range(self.progress.step, self.steps)
        batches = map_ahead(
            lambda done: config.place(self.data.part(done, own_examples), batch_size),
            remaining,
            threads=min(4, (os.cpu_count() or 1) // 4 + 1),
        )
        with closing(batches), progress("Training", self.steps, self.progress.step) as show:
            for done, batch in zip(remaining, batches, strict=True):
                for hook in self._hooks:
                    hook.before_step(self, done + 1)
                if self.is_stopping:
                    self.wait()
                    break
                lr = schedule(done)
                inputs = (
                    self._frozen_models,
                    batch,
                    StepScalars.of(self.settings.seed, done, lr, hyperparameters.weight_decay),
                )
                shape = tuple(array.shape for array in batch.values())
                if shape not in compiled:
                    self.wait()
                    with self._speed.paused():
                        show(done, "compiling")
                        compiled[shape] = self._programs.train_step.lower(self.state, *inputs).compile()
                self.state, metrics = compiled[shape](self.state, *inputs)
                # Metrics are read a step late, so that the devices always have the next step to work on.
                previous: _Running | None = self._running
                self._running = _Running(metrics, lr, batch["tokens"].size)
                if previous:
                    self._after_step(previous, [hook for hook in self._hooks if not hook.reads_weights])
                if on_cpu or any(hook.reads_weights and hook.is_due(self, done + 1) for hook in self._hooks):
                    self.wait()
                show(done + 1, f"step {done + 1:,} of {self.steps:,}{self._logging.status}")

    def wait(self) -> None:
        """Waits for the step that is running, if there is one, and calls the hooks that are due after it."""
        running, self._running = self._running, None
        if running:
            self._after_step(running, self._hooks)

    def _after_step(self, running: _Running, hooks: list[Hook]) -> None:
        progress = self.progress
        fetched = on_host(running.metrics)
        counts = fetched.pop(FLOP_COUNTS)
        progress.flops = None if counts is None or progress.flops is None else progress.flops + counts.total()
        metrics = {name: float(value) for name, value in fetched.items()}
        self._speed.count(tokens := int(metrics.pop("tokens")), running.padded_tokens)
        progress.step, progress.tokens, progress.loss = progress.step + 1, progress.tokens + tokens, metrics["loss"]
        entry: dict[str, Any] = {"step": progress.step, "loss": progress.loss, **metrics, "tokens": progress.tokens}
        if progress.flops is not None:
            entry.setdefault("flops", progress.flops)
        entry |= {"lr": running.lr} if self._hyperparameters.follows_schedule else {}
        if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
            progress.skipped_steps.append(progress.step)
            entry["skipped"] = True
        self.validation = None
        for hook in hooks:
            if hook.is_due(self, progress.step):
                with self._speed.paused() if hook.reads_weights else nullcontext():
                    hook.after_step(self, entry)

    def stop(self) -> None:
        """Ends the run as finished. Call it from a hook, on every host."""
        self.is_stopping = True

    @property
    def model(self) -> Model:
        """The current model, in the training precision. The next step overwrites it; `copy_of_model` can be kept."""
        task = self.task if keeps_task(self.task, self._start.config) else None
        params = self._unused | self.state["params"]
        return dataclasses.replace(self._start, params=params, task=task, execution=self._config.network.execution)

    def copy_of_model(self) -> Model:
        """Returns a copy of the current model. It computes in float32, as a loaded model does."""
        params = self._unused | jax.tree.map(jnp.copy, self.state["params"])
        return dataclasses.replace(self.model, params=params, execution=Execution(mesh=self._config.mesh))

    def restore_weights(self, step: int) -> None:
        """Makes the kept checkpoint of `step` the run's final model. Call it from a hook's `finish`."""
        params = read_params(self.folder.checkpoints, step, self._config.shardings)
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

    def _restore_or_start(self, checkpoints: Checkpoints) -> int:
        """Returns how many parameters are trained."""
        config, start, saved = self._config, self._start, checkpoints.latest()
        example = self.data.part(saved or 0, np.arange(1))
        wanted = self._programs.abstract_state(example)
        # Parts of the model that the loss does not use stay as they are.
        unused = {name: part for name, part in start.params.items() if name not in wanted["params"]}
        self._unused = on_mesh(unused, config.mesh, start.config)
        trained = sum(leaf.size for leaf in jax.tree.leaves(config.split(wanted["params"])[0]))
        devices = f"{config.mesh.size} x {config.mesh.devices.flat[0].device_kind}"
        note(f"Training {trained:,} parameters on {devices}: {self._hyperparameters.summary(self.steps)}")
        if saved is None:
            given = auxiliary_params(start, frozen=False) | start.params
            self.state = self._programs.initial_state(example, given, self.settings.seed)
            self.progress.flops = 0
        else:
            note(f"Resuming from step {saved:,}.")
            shapes = config.abstract(self._unused) | wanted["params"]
            params, moments, progress = checkpoints.restore(saved, shapes, wanted["optimizer"])
            self.state = {"params": {name: params[name] for name in wanted["params"]}, "optimizer": moments}
            self.progress = Progress(**progress)
        self.progress.kept_steps = sorted({*self.progress.kept_steps, *self.settings.keep_steps})
        self._start = dataclasses.replace(start, params={})  # so that the first weights need not stay in memory
        return trained

    def _finished(self, result: dict[str, Any]) -> Result:
        note(f"The run in {self.folder.path} is already finished.")
        self._tracking.start(self.folder, result["step"], finished=True)
        config, task = self._start.config, self.task if keeps_task(self.task, self._start.config) else None
        own: dict[str, Any] = {"config": config, "block": config.block, "backbone": config.backbone, "task": task}
        model = load(self.folder.path, mesh=dict(self._config.mesh.shape), **own)
        return Result(model=model, out=self.folder.path, **result | {"resumed_from": result["step"]})

    def _environment(self) -> dict[str, Any]:
        execution = self._config.network.execution
        return {
            "devices": [device.device_kind for device in self._config.mesh.devices.flat],
            "hosts": hosts.count(),
            "scan": execution.scan,
            "remat": execution.remat,
            "compute": str(execution.dtype),
            "kernel": execution.kernel,
            "settings": given_settings(self.settings),
        }
