"""Saving and loading a model in gptbert's own format."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from gptbert.baselines.recurrent import BACKBONES
from gptbert.builtin import TASKS
from gptbert.console import note
from gptbert.data.io.source import Columns
from gptbert.devices import hosts
from gptbert.devices.sharding import on_mesh, state_shardings
from gptbert.errors import ChangedRunError, UsageError, require
from gptbert.hub.run_records import RunRecord, read_run
from gptbert.nn.config import Config, as_tuples, is_plain
from gptbert.presets import PRESETS
from gptbert.store.code import as_first_release, is_default
from gptbert.store.files import (
    PathLike,
    as_described,
    as_folder,
    is_partial,
    read_versioned,
    remove_partial_files,
    stored_version,
    write_versioned,
    write_whole,
)
from gptbert.store.records import describe, differences, listed
from gptbert.store.weights import checksums, load_weights, weight_files
from gptbert.tasks.base import Supervised
from gptbert.tasks.parts import ModelParts, without_task
from gptbert.text.tokenizer import read_saved_tokenizer

DESCRIPTION, _SENTENCE_FILES = "model.json", "sentence-transformers"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # the hash of a user's code depends on it
_ON_THE_COMMAND_LINE = "or on the command line give --code FILE with the Python file that defines it"
_CONFIG_FIELDS = {field.name for field in dataclasses.fields(Config)}
_BACKBONES = {describe(backbone)["code"]: backbone for backbone in BACKBONES}
_TASKS = {describe(task)["code"]: task for task in TASKS.values()}


class UserCode(NamedTuple):
    """A user's class that a model was trained with."""

    name: str  # qualified
    fields: dict[str, Any]  # as they were recorded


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
    config = {field.name: describe(getattr(model.config, field.name)) for field in dataclasses.fields(model.config)}
    content = {"config": config, "task": describe(model.task), "seq_len": model.seq_len, "weight_files": files}
    content |= {"columns": model.columns._asdict(), "config_class": _config_class(model.config)}
    content |= {"python": _PYTHON}
    content |= {"sentence_files": sorted(model.sentence_files)} if model.sentence_files else {}
    hosts.by_leader(write_versioned, folder / DESCRIPTION, "model", content)
    if files is None:
        hosts.by_leader(model.tokenizer.save, folder)
        for name, file in model.sentence_files.items():
            hosts.by_leader(write_whole, folder / _SENTENCE_FILES / name, file)


def _config_class(config: Config) -> dict[str, Any] | None:
    """Recorded only if the model cannot load without it. A subclass that only adds plain fields is rebuilt."""
    fields = {field.name for field in dataclasses.fields(config)}
    added = [name for base in type(config).__mro__ if base not in Config.__mro__ for name in vars(base)]
    has_code = any(name == "__post_init__" or not (name in fields or name.startswith("__")) for name in added)
    survives = all(as_tuples(describe(value := getattr(config, name))) == value for name in fields - _CONFIG_FIELDS)
    return describe(type(config)) if has_code or not survives else None


def _rebuilt_config(fields: dict[str, Any], given: Any) -> Config:
    extra = {name: as_tuples(value) for name, value in fields.items() if name not in _CONFIG_FIELDS}
    kind = given if isinstance(given, type) else type(given)
    if given is None:
        added = [(name, object) for name in extra]
        kind = (
            dataclasses.make_dataclass("Config", added, bases=(Config,), frozen=True, kw_only=True) if added else Config
        )
    # A function or a class is recorded but not stored, so it is taken from the given configuration.
    return kind(
        **fields | {name: getattr(given, name) if isinstance(value, dict) else value for name, value in extra.items()}
    )


def _own_code(folder: Path, role: str, recorded: dict[str, Any] | None, given: Any, strict: bool) -> Any:
    """The class or task that a record names: the built-in one, or else the one that the user gave."""
    wanted = (recorded or {}).get("code")
    if recorded and wanted in _TASKS:
        return _TASKS[wanted](**{key: value for key, value in recorded.items() if key != "code"})
    given = given or _BACKBONES.get(wanted)
    kind = type(given) if isinstance(given, Config) else given
    require(
        wanted == (describe(kind) or {}).get("code"),
        f"The model in {folder} was trained with the {role} {wanted or 'that is built in'}; "
        + (f"pass it: gptbert.load(..., {role}=...), {_ON_THE_COMMAND_LINE}." if wanted else f"leave {role} out."),
    )
    if role == "task" and recorded:
        given = kind = _as_fitted(given, recorded)
    with as_first_release(stored_version(folder / DESCRIPTION) == 1):
        changes = differences(recorded, describe(kind))
    require(
        not (strict and any(each.path[-1] == "source" for each in changes)),
        f"The code of the {role} {wanted} has changed since the model was trained, so its results may be wrong. "
        "Restore it. If the edit changes no result, give --allow-changed-code, or pass allow_changed_code=True.",
    )
    if changes:
        note(f"The {role} {wanted} has changed since the model was trained ({listed(changes)}).")
    return given


def _described(folder: Path, own: dict[str, Any], allow_changed_code: bool) -> tuple[ModelParts, int]:
    """The model without its weights, and the number of weight files, which is 0 until a run ends."""
    description = read_versioned(folder / DESCRIPTION, "model")
    config, recorded, kind = description["config"], description["task"], own["config"]
    strict = description.get("python") == _PYTHON and not allow_changed_code
    config.setdefault("origin", config["name"] if config["name"] in (*PRESETS, "released") else None)  # format 1
    later = {each.name for each in dataclasses.fields(Config) if each.metadata.get("later")}
    if lacking := _CONFIG_FIELDS - config.keys() - later:  # any other field is a subclass's
        raise KeyError(f"its configuration lacks {sorted(lacking)}, and adds {sorted(config.keys() - _CONFIG_FIELDS)}")
    config |= {role: _own_code(folder, role, config[role], own[role], strict) for role in ("block", "backbone")}
    if description.get("config_class"):
        kind = _own_code(folder, "config", description["config_class"], kind, strict)
    missing = recorded["code"] if recorded and recorded["code"] not in _TASKS and own["task"] is None else None
    named = description.get("columns", Columns()._asdict())  # an optional field
    model = ModelParts(
        _rebuilt_config(config, kind),
        {},
        read_saved_tokenizer(folder),
        None if missing else _own_code(folder, "task", recorded, own["task"], strict),
        description["seq_len"] and operator.index(description["seq_len"]),
        columns=Columns(
            tuple(map(str, named["text"])), named["label"] and str(named["label"]), bool(named.get("unordered"))
        ),
        missing_task=missing,
        _run=folder.parent if folder.name == "model" and (folder.parent / "run.json").exists() else None,
        sentence_files=_sentence_files(folder / _SENTENCE_FILES, description.get("sentence_files", ())),
    )
    return model, operator.index(description["weight_files"] or 0)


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
        unset = [
            each.name for each in dataclasses.fields(task) if each.init and is_default(getattr(task, each.name), each)
        ]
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
        if subclass := description.get("config_class"):
            added = {name: value for name, value in config.items() if name not in _CONFIG_FIELDS}
            found["config"] = UserCode(subclass["code"], added)
    return {role: each for role, each in found.items() if each.name not in _TASKS | _BACKBONES}


def run_that_trained(model: ModelParts, run: PathLike) -> RunRecord:
    """For a model card. The weights are compared, so that a card never shows the scores of another model."""
    path = as_folder(run)
    record = read_run(path)
    if record is None or not (path / "model" / DESCRIPTION).exists():
        raise UsageError(f"{run} is not a finished run; give the folder of the run that trained this model.")
    description = read_versioned(path / "model" / DESCRIPTION, "model")
    stored = checksums(load_weights(path / "model", description["weight_files"] or 0, lambda part: part))
    require(
        checksums(model.params).items() <= stored.items()
        and (model.missing_task or not differences(description["task"], describe(model.task))),
        f"This model is not the final model of {run}, so that run's scores do not apply to it; leave run out.",
    )
    return record


def read_saved(
    folder: Path, step: int | None, own: dict[str, Any], allow_changed_code: bool, mesh_for: Callable[[Config], Mesh]
) -> ModelParts:
    with as_described(folder / DESCRIPTION):
        model, files = _described(folder, own, allow_changed_code)
    mesh = mesh_for(model.config)
    if step is None and files:
        params = load_weights(folder, files, lambda part: on_mesh(part, mesh))
    else:
        from gptbert.store.checkpoints import read_params, saved_steps

        require((folder.parent / "run.json").exists(), f"Saving {folder} did not finish; save the model there again.")
        steps = saved_steps(folder.parent / "checkpoints")
        problem = "is not finished; resume its run, or load" if step is None else f"has no step {step}; load"
        require(
            step in steps,
            f"{folder.parent} {problem} one of its checkpoints, {steps}, with step= in Python or --step N.",
            ChangedRunError,
        )
        params = read_params(folder.parent / "checkpoints", step, lambda tree: state_shardings(tree, mesh))  # type: ignore[arg-type]
    if model.missing_task:
        note(
            f"Only the backbone is opened. For its head, pass {model.missing_task}: gptbert.load(..., task=...), "
            f"{_ON_THE_COMMAND_LINE}."
        )
    return dataclasses.replace(model, params=without_task(params) if model.missing_task else params)
