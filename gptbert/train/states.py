"""The state that training begins with: fresh, from a trunk's checkpoint, or from the run's own."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from gptbert.devices.sharding import on_mesh, put
from gptbert.runs.folder import RunFolder
from gptbert.settings import is_given
from gptbert.store.checkpoints import by_path, read_progress, read_tree
from gptbert.store.files import as_folder
from gptbert.store.weights import Params, check_shapes, flatten, on_host, unflatten
from gptbert.tasks.parts import auxiliary_params, for_task
from gptbert.train.earlier import Earlier
from gptbert.train.resolving import Run
from gptbert.train.result import Progress
from gptbert.train.settings import Training
from gptbert.train.start import starting_model
from gptbert.train.step import Programs, State, StepConfig


class Beginning(NamedTuple):
    state: State
    unused: Params
    hook_state: dict[str, Any]
    progress: Progress


def first(run: Run, programs: Programs) -> Beginning:
    start, config, parent = run.start, programs.config, run.spec.parent
    given = auxiliary_params(start, frozen=False) | start.params
    state = programs.initial_state(run.data.part(run.spec.first_step, np.arange(1)), given, run.spec.seed)
    unused = {name: part for name, part in start.params.items() if name not in state["params"]}
    unused = on_mesh(unused, config.mesh, start.config)
    if parent is None:
        return Beginning(state, unused, {}, Progress(flops=0))
    trunk, fresh = RunFolder(parent.run), by_path(state["optimizer"])
    moments = _moments(config, trunk, parent.step, fresh)
    state["optimizer"] = _like(state["optimizer"], [_resized(moments.get(name), fresh[name]) for name in fresh])
    return Beginning(state, unused, of_hooks(config, trunk, parent.step), _progress(trunk, parent.step).for_branch())


def at_the_fork(run: Run) -> Run:
    """A branch that has begun is resolved without its trunk's weights. This gives it those again."""
    if not (parent := run.spec.parent):
        return run
    trunk = Earlier(folder := as_folder(parent.run), RunFolder(folder).spec(), parent.step, is_trunk=True)
    settings = dataclasses.replace(run.settings, model=run.start, arch=None, tokenizer=None)
    params = for_task(starting_model(settings, run.task, None, trunk)[0], run.task).params
    return dataclasses.replace(run, start=dataclasses.replace(run.start, params=params))


def stored(run: Run, programs: Programs, folder: RunFolder, step: int) -> Beginning:
    config, wanted = programs.config, programs.abstract_state(run.data.part(step, np.arange(1)))
    params, shapes = read_tree(folder.checkpoints, step, "params", config.shardings), by_path(wanted["optimizer"])
    used = {name: params.pop(name) for name in wanted["params"] if name in params}
    check_shapes(used, wanted["params"], f"checkpoint {step}")
    check_shapes(moments := _moments(config, folder, step, shapes), shapes, f"checkpoint {step}")
    state = {"params": used, "optimizer": _like(wanted["optimizer"], [moments[name] for name in shapes])}
    return Beginning(state, params, of_hooks(config, folder, step), _progress(folder, step))


def of_hooks(config: StepConfig, folder: RunFolder, step: int) -> dict[str, Any]:
    arrays = read_tree(folder.checkpoints, step, "hooks", config.shardings)
    return unflatten(flatten(arrays) | read_progress(folder.checkpoints, step).get("hook_values", {}))


def kept_when_finished(folder: RunFolder, given: Training) -> list[int]:
    """A finished run that goes on keeps its checkpoints. Even with `keep_last`, that of its model stays."""
    if not (result := folder.result()):
        return []
    return [step for step in folder.saved_steps() if not is_given(given, "keep_last") or step == result["model_step"]]


def _progress(folder: RunFolder, step: int) -> Progress:
    stored = read_progress(folder.checkpoints, step)
    return Progress(**{name: value for name, value in stored.items() if name in Progress.__dataclass_fields__})


def _moments(config: StepConfig, folder: RunFolder, step: int, wanted: dict[str, Any]) -> dict[str, Any]:
    def shardings(shapes: dict[str, Any]) -> dict[str, Any]:
        fitting = [name for name in shapes if name in wanted and tuple(shapes[name].shape) == wanted[name].shape]
        return config.shardings(shapes) | {name: wanted[name].sharding for name in fitting}

    return read_tree(folder.checkpoints, step, "optimizer", shardings)


def _like(tree: Any, leaves: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _resized(old: jax.Array | None, fresh: Any) -> jax.Array:
    """A branch may have new parts, more tokens or fewer positions. What is new has the state of a new run."""
    if old is None or old.shape == fresh.shape:
        return fresh if old is None else old
    values, common = np.array(on_host(fresh)), tuple(map(slice, np.minimum(old.shape, fresh.shape)))
    values[common] = on_host(old)[common]
    return put(values, fresh.sharding)
