"""Taking a job from its folder's last checkpoint, or from the start, to a saved model."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, TypeVar

import jax
import numpy as np

from gptbert.console import note
from gptbert.data.io.source import is_location
from gptbert.devices import hosts, stopping
from gptbert.devices.compilation import prepare_compiling
from gptbert.devices.connecting import all_devices
from gptbert.devices.sharding import on_mesh, state_shardings
from gptbert.errors import ChangedRunError, require
from gptbert.model import Model, load
from gptbert.saved import save_description
from gptbert.store import dependencies
from gptbert.store.checkpoints import NO_ROOM, Checkpoints, read_params, saved_steps
from gptbert.store.files import cache_root, finite_or_none, is_remote
from gptbert.store.records import Difference, describe, differences, listed
from gptbert.train.execution import make_step_config
from gptbert.train.job import Job, Result, Validation
from gptbert.runs.logs import open_log
from gptbert.train.loop import Loop, Progress
from gptbert.runs.folder import SCORING, RunFolder
from gptbert.train.settings import Training
from gptbert.train.state import abstract_state, initial_state, row_shapes, with_shardings
from gptbert.train.step import StepConfig

S = TypeVar("S", bound=Training)


def train(settings: S, make_job: Callable[[S, RunFolder], Job]) -> Result:
    all_devices()  # joins the other hosts, and finds a missing accelerator, before any long work
    with hosts.together(), stopping.listening():
        folder = RunFolder(settings.out)
        require(
            hosts.share(folder.path),
            f"The hosts do not share {folder.path}; give a folder on gs:// or on a disk that all of them mount.",
        )
        if settings.cache is None and not hosts.share(cache_root()):
            settings = dataclasses.replace(settings, cache=folder.path / ".cache")
            note(f"The hosts do not share a cache, so they keep one in {settings.cache}; --cache names another.")
        prepare_compiling(settings.cache, on_all_hosts=True)
        job = make_job(settings, folder)
        dependencies.saw_run(folder.path)
        try:
            result = _run(dataclasses.replace(settings, keep_best=settings.keep_best or job.keep_best), job, folder)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            steps = saved_steps(folder.checkpoints)
            whole = f"The checkpoint of step {steps[-1]:,} is whole" if steps else "No checkpoint was saved"
            error.strerror = (
                f"{error.strerror}, so the run in {folder.path} has stopped. {whole}; make room and run again."
            )
            raise
        dependencies.saw_files([folder.path / "result.json"])
        dependencies.saw_scores(result.metrics, result.details)
        return result


def _run(settings: Training, job: Job, folder: RunFolder) -> Result:
    late = [step for step in settings.keep_steps if step > job.steps]
    require(not late, f"keep_steps has {late}, but the run ends at step {job.steps}.")
    program = make_step_config(settings, job)
    layout: dict[str, Any] = {"mesh": dict(program.mesh.shape), "microbatches": program.microbatches}
    configuration = describe(resolved := _configuration(settings, job))
    descriptions = hosts.exchange(configuration | layout | _duties(settings))
    unequal = next(filter(None, (differences(descriptions[0], other) for other in descriptions)), [])
    require(not unequal, f"The hosts were given different runs ({listed(unequal)}); start the same command on all.")
    if is_remote(folder.path):  # there a claim stops the run before it, so one that would be refused makes none
        _standing(settings, folder, resolved)
        hosts.exchange()
    with folder.claimed():
        saved, result, changes = _standing(settings, folder, resolved)
        if result or saved is not None:
            folder.remark_on_reuse()
        if result:
            note(f"The run in {folder.path} is already finished.")
            config = job.start.config
            model = load(
                folder.path,
                config=config,
                block=config.block,
                backbone=config.backbone,
                task=job.start.task,
                mesh=layout["mesh"],
            )
            return Result(model=model, out=folder.path, **result | {"resumed_from": result["step"]})
        if changes:
            note(f"From step {saved} on, {listed(changes)}. A fresh run with these settings would differ.")
        stopping.stop_if_asked()  # also, all have read the folder before one changes it
        stopping.defer()
        with closing(Checkpoints(folder.checkpoints, settings.keep_last, hosts.new_channel().exchange)) as checkpoints:
            state, carried, progress = _restore_or_start(settings, job, program, checkpoints)
            if not isinstance(settings.model, Model):  # the weights were loaded for this run alone, and are now copied
                for leaf in jax.tree.leaves([job.start.params.get(name) for name in state["params"]]):
                    if isinstance(leaf, jax.Array):
                        leaf.delete()
            progress.kept_steps = sorted({*progress.kept_steps, *settings.keep_steps})
            if any(each.path[0] in {"keep_best", *SCORING} for each in changes):
                progress.best_step, progress.best_value, progress.since_best = None, None, 0
            attempt = {
                "from_step": progress.step,
                "changes": list(map(str, changes)),
                **layout,
                **_surroundings(settings, program),
            }
            hosts.by_leader(folder.begin, configuration, attempt)
            save_description(job.start, folder.model)
            with closing(open_log(folder.path, progress.step, folder.check_claim)) as log:
                loop = Loop(settings, job, program, state, carried, progress, checkpoints, log)
                validation = loop.run()
        model, validation, model_step = _kept_model(loop, validation, folder)
        hosts.by_leader(folder.check_claim)
        model.save(folder.model)
        result = (
            dataclasses.asdict(progress) | vars(validation) | layout | {"resumed_from": saved, "model_step": model_step}
        )
        del result["best_value"], result["kept_steps"], result["since_best"], result["predictions"]
        hosts.by_leader(folder.finish, finite_or_none(result))
        return Result(model=model, out=folder.path, **result)


def _standing(
    settings: Training, folder: RunFolder, configuration: dict[str, Any]
) -> tuple[int | None, Any, list[Difference]]:
    """The last saved step; the result, if this very run has finished; and the changes that it may go on with."""
    steps, result = saved_steps(folder.checkpoints), folder.result()
    saved = max(steps, default=None)
    passed = [step for step in settings.keep_steps if saved is not None and step < saved and step not in steps]
    require(
        not passed, f"keep_steps has {passed}, but {folder.path} is past them and did not keep them.", ChangedRunError
    )
    changes = folder.differences(configuration) if steps or result else []
    if result and not changes:
        return saved, result, []
    require(
        steps or not result,
        f"{folder.path} holds a finished run of other settings; use another folder.",
        ChangedRunError,
    )
    if saved is not None:
        folder.require_allowed(changes, configuration["steps"], saved, settings.allow_changes)
    return saved, None, changes


def _kept_model(loop: Loop, validation: Validation, folder: RunFolder) -> tuple[Model, Validation, int]:
    job, model, step = loop.job, loop.model(), loop.progress.step
    which = "the last step's model" + f" (stopped early, at step {step:,} of {job.steps:,})" * (step < job.steps)
    if job.keeps_best and (best := loop.progress.best_step) is not None:
        which = f"the model of step {best:,} of {step:,}, chosen by {loop.settings.keep_best}, which that flatters"
        if best != step:
            params = read_params(folder.checkpoints, best, lambda tree: state_shardings(tree, loop.program.mesh))
            model, step = dataclasses.replace(model, params=params), best
            validation = job.validate(loop.program, model.params)
    if job.conclude:
        model, validation = job.conclude(loop.program, model, validation)
        validation = dataclasses.replace(validation, protocol=f"{which}; {validation.protocol}")
    return model, validation, step


def _restore_or_start(
    settings: Training, job: Job, program: StepConfig, checkpoints: Checkpoints
) -> tuple[Any, Any, Progress]:
    shapes = row_shapes(job.batch(step := checkpoints.latest() or 0, np.arange(1)))
    wanted = abstract_state(program, shapes)
    carried = {name: part for name, part in job.start.params.items() if name not in wanted["params"]}
    carried = on_mesh(carried, program.mesh)
    size = sum(leaf.size for leaf in jax.tree.leaves(program.split(wanted["params"])[0]))
    devices = f"{program.mesh.size} x {program.mesh.devices.flat[0].device_kind}"
    recipe = job.recipe
    rate = f", at a peak rate of {recipe.lr:.3g}" if recipe.follows_schedule else ""
    note(
        f"Training {size:,} parameters on {devices}: "
        f"{job.steps:,} steps of {recipe.batch_size} x {recipe.seq_len} tokens{rate}."
    )
    if recipe.warmup > job.steps:
        note(f"The run ends before its {recipe.warmup:g} steps of warm-up do.")
    if checkpoints.latest() is None:
        return initial_state(program, shapes, job.start.params, settings.seed), carried, Progress()
    note(f"Resuming from step {step:,}.")
    params, moments, progress = checkpoints.restore(
        step, with_shardings(carried, program) | wanted["params"], wanted["optimizer"]
    )
    return (
        {"params": {name: params[name] for name in wanted["params"]}, "optimizer": moments},
        carried,
        Progress(**progress),
    )


def _configuration(settings: Training, job: Job) -> dict[str, Any]:
    """All that decides the results. The mesh, micro-batches, kernels and logging do not."""
    chosen = {"seed": settings.seed, "precision": settings.precision, "keep_best": settings.keep_best}
    resolved = {"arch": job.start.config, "task": job.task, "steps": job.steps, **vars(job.recipe)}
    return resolved | chosen | job.identity


def _duties(settings: Training) -> dict[str, Any]:
    """What hosts would hang over if it differed between them."""
    names = (
        "validate_every",
        "checkpoint_every",
        "callback_every",
        "keep_last",
        "keep_steps",
        "scan",
        "remat",
        "kernel",
    )
    return {name: getattr(settings, name) for name in names}


def _surroundings(settings: Training, program: StepConfig) -> dict[str, Any]:
    execution = program.network.execution
    # Models and tokenizers given as objects are covered by the configuration's fingerprints.
    given = {name: value for name, value in vars(settings).items() if name not in ("model", "tokenizer", "callback")}
    given |= {name: str(value) for name in ("model", "tokenizer") if (value := getattr(settings, name)) is not None}
    given |= {name: "examples in memory" for name in ("train", "dev") if _holds_examples(given.get(name))}
    return {
        "devices": [device.device_kind for device in program.mesh.devices.flat],
        "hosts": hosts.count(),
        "scan": execution.scan,
        "remat": execution.remat,
        "compute": str(execution.dtype),
        "kernel": execution.kernel,
        "settings": describe(given),
    }


def _holds_examples(data: Any) -> bool:
    if isinstance(data, Mapping):
        return any(map(_holds_examples, data.values()))
    return not (data is None or is_location(data) or (isinstance(data, list | tuple) and all(map(is_location, data))))
