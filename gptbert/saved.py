"""Saving and loading a model in gptbert's own format."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from gptbert.baselines.recurrent import BACKBONES
from gptbert.builtin import TASKS
from gptbert.console import note
from gptbert.data.io.source import Columns
from gptbert.data.tokens.phases import positions_after
from gptbert.devices import hosts
from gptbert.devices.sharding import on_mesh, state_shardings
from gptbert.errors import ChangedRunError, UsageError, require
from gptbert.hub.run_records import RunRecord, read_run
from gptbert.nn.config import Config, Execution, as_tuples
from gptbert.nn.network import Network, parameter_shapes
from gptbert.presets import Recipe
from gptbert.store.code import forget_traces, is_built_in, is_plain, source_hash
from gptbert.store.files import (
    PathLike,
    as_described,
    as_folder,
    is_partial,
    read_versioned,
    remove_partial_files,
    write_versioned,
    write_whole,
)
from gptbert.store.records import Json, describe, differences, name_of
from gptbert.store.weights import Params, check_shapes, checksums, load_weights, on_host, weight_files
from gptbert.tasks.base import Supervised
from gptbert.tasks.parts import ModelParts, without_task
from gptbert.text.tokenizer import read_saved_tokenizer

DESCRIPTION, _SENTENCE_FILES = "model.json", "sentence-transformers"
_ON_THE_COMMAND_LINE = "or on the command line give --code FILE with the Python file that defines it"
_CONFIG_FIELDS = {field.name for field in dataclasses.fields(Config)} - {"recipe"}
_BACKBONES = {name_of(backbone): backbone for backbone in BACKBONES}
_TASKS = {name_of(task): task for task in TASKS.values()}


class UserCode(NamedTuple):
    """A user's class that a model was trained with."""

    name: str  # qualified
    fields: dict[str, Any]  # as they were recorded


def require_replaceable(model: ModelParts, folder: PathLike) -> None:
    """Saving the same model again loses nothing."""
    path = as_folder(folder)
    if not (path / DESCRIPTION).exists():
        return
    stored = read_versioned(path / DESCRIPTION, "model")
    remedy = "give another folder, or pass overwrite=True"
    require(not _run_of(path), f"{folder} is the model of a run, whose scores are for those weights; {remedy}.")
    require(
        not stored["weight_files"] or _holds(path, stored, model, whole=True),
        f"{folder} already holds another model; {remedy}.",
    )


def _holds(folder: Path, stored: Json, model: ModelParts, whole: bool) -> bool:
    """Unless the model must be `whole`, it may have been opened without its head."""
    own, weights = checksums(model.params), checksums(load_weights(folder, stored["weight_files"] or 0, dict))
    same_task = model.missing_task or not differences(stored["task"], describe(model.task))
    if whole:
        return own == weights and bool(same_task) and not differences(stored["config"], _config_fields(model.config))
    return own.items() <= weights.items() and bool(same_task)


def save(model: ModelParts, folder: PathLike) -> None:
    path = as_folder(folder)
    require(
        hosts.by_leader(lambda: (path / DESCRIPTION).exists() or all(map(is_partial, path.glob("[!.]*")))),
        f"{folder} holds something other than a model; give an empty or a new folder.",
    )
    hosts.by_leader(remove_partial_files, path)
    save_description(model, path)  # until the weights are complete, the folder says that it has none
    written = [hosts.by_leader(write_whole, *file) for file in weight_files(model.params, path)]
    save_description(model, path, len(written))


def save_description(model: ModelParts, folder: Path, files: int | None = None) -> None:
    """Call it on all hosts, because a task may hold a model whose weights are sharded over them."""
    config, task = model.config, model.task
    content = {
        "config": _config_fields(config),
        "config_class": _config_class(config),
        "recipe": config.recipe and config.recipe.to_json(),
        "task": describe(task),
        "task_hashes": None if is_built_in(type(task)) or task is None else _task_hashes(task, config),
        "seq_len": model.seq_len,
        "columns": model.columns._asdict(),
        "sentence_files": sorted(model.sentence_files),
        "corpus_positions": dict(model.corpus_positions),
        "trained_length": model.trained_length,
        "weight_files": files,
        "output": files and fixed_output(model),
    }
    hosts.by_leader(write_versioned, folder / DESCRIPTION, "model", content)
    if files is None:
        hosts.by_leader(model.tokenizer._write, folder)
        for name, file in model.sentence_files.items():
            hosts.by_leader(write_whole, folder / _SENTENCE_FILES / name, file)


def _config_fields(config: Config) -> Json:
    return {name: value for name, value in describe(config).items() if name != "code"}


def _config_class(config: Config) -> Json | None:
    """Recorded only if the model cannot load without it. A subclass that only adds plain fields is rebuilt."""
    fields, stored = {field.name for field in dataclasses.fields(config)}, _config_fields(config)
    added = [name for base in type(config).__mro__ if base not in Config.__mro__ for name in vars(base)]
    has_code = any(name == "__post_init__" or not (name in fields or name.startswith("__")) for name in added)
    survives = all(
        as_tuples(stored.get(name)) == getattr(config, name) for name in fields - {*_CONFIG_FIELDS, "recipe"}
    )
    return describe(type(config)) if has_code or not survives else None


def _task_hashes(task: Any, config: Config) -> list[str]:
    return [source_hash(each) for each in (task, task.head(config))]


@functools.partial(jax.jit, static_argnums=0)
def _some_states(network: Network, params: Params, tokens_1T: jax.Array) -> jax.Array:
    states_TD = network.run(params, Network.__call__, tokens_1T)[0]
    return states_TD[np.array([0, len(states_TD) // 2, -1]), :: max(1, states_TD.shape[1] // 8)]


def fixed_output(model: ModelParts) -> list[float] | None:
    """A user's block is not stored. What it computes on one input is, so that `load` can tell if it is the same."""
    if is_built_in(model.config):
        return None
    tokens_1T = (np.arange(min(64, model.config.context), dtype=np.int32)[None] * 37 + 11) % len(model.tokenizer)
    network = dataclasses.replace(model, task=None).network(Execution(mesh=model.execution.mesh))
    return np.nan_to_num(on_host(_some_states(network, without_task(model.params), tokens_1T))).ravel().tolist()


def _require_same_code(model: ModelParts, output: list[float] | None, task_hashes: Any, folder: Path) -> None:
    changed = []
    if output and not np.allclose(fixed_output(model) or 0, output, rtol=0, atol=1e-3 * np.abs(output).max()):
        changed.append(name_of(model.config.block or model.config.backbone or type(model.config)))
    elif not (output or is_built_in(model.config)):
        note(f"{folder} stored no output by which to check that your code is the one that it was trained with.")
    if task_hashes and model.task and task_hashes != _task_hashes(model.task, model.config):
        changed.append(name_of(type(model.task)))
    require(
        not changed,
        f"The code of {' and '.join(changed)} has changed since the model was trained, so its results would be wrong. "
        "Restore it. To use the new code all the same, give --allow-changed-code, or pass allow_changed_code=True.",
    )


def _rebuilt_config(fields: Json, given: Any) -> Config:
    extra = {name: as_tuples(value) for name, value in fields.items() if name not in {*_CONFIG_FIELDS, "recipe"}}
    kind = given if isinstance(given, type) else type(given)
    if given is None:
        added = [(name, object) for name in extra]
        kind = (
            dataclasses.make_dataclass("Config", added, bases=(Config,), frozen=True, kw_only=True) if added else Config
        )
    # What is not plain is recorded but not stored, so it is taken from the given configuration.
    unstored = [each.name for each in dataclasses.fields(kind) if each.name not in fields and hasattr(given, each.name)]
    unstored += [name for name, value in extra.items() if isinstance(value, dict)]
    return kind(**fields | extra | {name: getattr(given, name) for name in unstored})


def _own_code(folder: Path, role: str, recorded: Json | None, given: Any) -> Any:
    """The class or task that a record names: the built-in one, or else the one that the user gave."""
    wanted: Any = (recorded or {}).get("code")
    if recorded and wanted in _TASKS:
        return _TASKS[wanted](**{key: value for key, value in recorded.items() if key != "code"})
    given = given or _BACKBONES.get(wanted)
    if wanted is None:
        owns_nothing = "no task of yours with layers of its own" if role == "task" else f"the built-in {role}"
        require(given is None, f"The model in {folder} has {owns_nothing}; leave {role} out.")
        return None
    require(
        given and wanted == name_of(given if isinstance(given, type) else type(given)),
        f"The model in {folder} was trained with the {role} {wanted}; "
        f"pass it: gptbert.load(..., {role}=...), {_ON_THE_COMMAND_LINE}.",
    )
    return _as_fitted(given, recorded) if role == "task" and recorded else given


def without_weights(folder: Path, own: dict[str, Any]) -> ModelParts:
    description = read_versioned(folder / DESCRIPTION, "model")
    with as_described(folder / DESCRIPTION):
        config, recorded, kind, named = (
            description["config"],
            description["task"],
            own["config"],
            description["columns"],
        )
        if lacking := _CONFIG_FIELDS - config.keys():  # any other field is a subclass's
            raise KeyError(
                f"its configuration lacks {sorted(lacking)}, and adds {sorted(config.keys() - _CONFIG_FIELDS)}"
            )
        config |= {role: _own_code(folder, role, config[role], own[role]) for role in ("block", "backbone")}
        config["recipe"] = description["recipe"] and Recipe(**description["recipe"])
        if description["config_class"]:
            kind = _own_code(folder, "config", description["config_class"], kind)
        missing = recorded["code"] if recorded and recorded["code"] not in _TASKS and own["task"] is None else None
        return ModelParts(
            _rebuilt_config(config, kind),
            {},
            read_saved_tokenizer(folder),
            None if missing else _own_code(folder, "task", recorded, own["task"]),
            description["seq_len"] and operator.index(description["seq_len"]),
            columns=Columns(
                tuple(map(str, named["text"])), named["label"] and str(named["label"]), bool(named.get("unordered"))
            ),
            missing_task=missing,
            _run=_run_of(folder),
            sentence_files=_sentence_files(folder / _SENTENCE_FILES, description["sentence_files"]),
            corpus_positions=dict(description["corpus_positions"]),
            trained_length=description["trained_length"] and operator.index(description["trained_length"]),
        )


def _run_of(folder: Path) -> Path | None:
    return folder.parent if folder.name == "model" and (folder.parent / "run.json").exists() else None


def _sentence_files(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    """Only files inside the folder are read, even if the description names others."""
    paths = (*folder.glob("*"), *folder.glob("*/*")) if names else ()
    return {name: path.read_bytes() for path in paths if (name := path.relative_to(folder).as_posix()) in names}


def _as_fitted(task: Any, recorded: dict[str, Any]) -> Any:
    """Restores what a user's task learned from the training set, such as the order of the labels."""
    require(not isinstance(task, type), f"task must be an instance: give {recorded['code']}().")
    base = next((kind for kind in TASKS.values() if isinstance(task, kind)), None)
    inherited = {each.name: recorded.get(each.name, each.default) for each in dataclasses.fields(base)} if base else {}
    if isinstance(task, Supervised) and dataclasses.is_dataclass(task):  # and what its own `fitted` may have learned
        held = {each: getattr(task, each.name) for each in dataclasses.fields(task) if each.init}
        unset = [each.name for each, value in held.items() if is_plain(value) and value == each.default]
        stored = {name: as_tuples(recorded[name]) for name in unset if name in recorded}
        inherited = {name: value for name, value in stored.items() if is_plain(value)} | inherited
    return dataclasses.replace(task, **inherited) if inherited else task


def user_code_of(folder: Path) -> dict[str, UserCode]:
    """The user's classes that a run or a saved model records, by the argument of `load` that takes each."""
    file = (folder / "model" if (folder / "run.json").exists() else folder) / DESCRIPTION
    if not file.exists():
        return {}
    description = read_versioned(file, "model")
    with as_described(file):
        config = description["config"]
        records = {"block": config["block"], "backbone": config["backbone"], "task": description["task"]}
        found = {role: UserCode(each["code"], each) for role, each in records.items() if each}
        if subclass := description["config_class"]:
            added = {name: value for name, value in config.items() if name not in _CONFIG_FIELDS}
            found["config"] = UserCode(subclass["code"], added)
    return {role: each for role, each in found.items() if each.name not in _TASKS | _BACKBONES}


def run_that_trained(model: ModelParts, run: PathLike) -> RunRecord:
    """For a model card. The weights are compared, so that a card never shows the scores of another model."""
    path = as_folder(run)
    record = read_run(path)
    if record is None or not (path / "model" / DESCRIPTION).exists():
        raise UsageError(f"{run} is not a finished run; give the folder of the run that trained this model.")
    require(
        _holds(path / "model", read_versioned(path / "model" / DESCRIPTION, "model"), model, whole=False),
        f"This model is not the final model of {run}, so that run's scores do not apply to it; leave run out.",
    )
    return record


def read_saved(
    folder: Path, step: int | None, own: dict[str, Any], allow_changed_code: bool, mesh_for: Callable[[Config], Mesh]
) -> ModelParts:
    forget_traces(*own.values())
    model, description = without_weights(folder, own), read_versioned(folder / DESCRIPTION, "model")
    with as_described(folder / DESCRIPTION):
        files, output = operator.index(description["weight_files"] or 0), description["output"]
    mesh, run = mesh_for(model.config), _run_of(folder)
    if step is None and files:
        params = load_weights(folder, files, lambda part: on_mesh(part, mesh))
    else:
        from gptbert.store.checkpoints import read_progress, read_tree, saved_steps

        require(run, f"Saving {folder} did not finish; save the model there again.")
        steps = saved_steps(checkpoints := folder.parent / "checkpoints")
        problem = "is not finished; resume its run, or load" if step is None else f"has no step {step}; load"
        require(
            step in steps,
            f"{run} {problem} one of its checkpoints, {steps}, with step= in Python or --step N.",
            ChangedRunError,
        )
        assert step is not None
        params = read_tree(checkpoints, step, "params", lambda tree: state_shardings(tree, mesh))
        output = read_progress(checkpoints, step).get("output")
    if run and (step is not None or not model.corpus_positions) and (record := read_run(run, step, with_test=False)):
        reached = positions_after(record.configuration.get("carried", {}), record.step)
        model = dataclasses.replace(model, corpus_positions=reached or model.corpus_positions)
    model = dataclasses.replace(model, params=without_task(params) if model.missing_task else params)
    require_fitting_weights(model, str(run or folder))
    if not allow_changed_code:
        _require_same_code(
            dataclasses.replace(model, execution=Execution(mesh=mesh)), output, description["task_hashes"], folder
        )
    if model.missing_task:
        note(
            f"Only the backbone is opened. For its head, pass {model.missing_task}: gptbert.load(..., task=...), "
            f"{_ON_THE_COMMAND_LINE}."
        )
    return model


def require_fitting_weights(model: ModelParts, name: str) -> None:
    shapes = parameter_shapes(model.config)
    present = [part for part in shapes if part in model.params or part in ("tokens", "backbone")]
    check_shapes(without_task(model.params), {part: shapes[part] for part in present}, name)
