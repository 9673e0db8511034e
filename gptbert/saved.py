"""A model in gptbert's own format."""

import dataclasses
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from gptbert.console import note
from gptbert.data.source import Columns
from gptbert.devices import hosts
from gptbert.devices.sharding import on_mesh, state_shardings
from gptbert.errors import ChangedRunError, require
from gptbert.nn.config import Config
from gptbert.nn.presets import PRESETS
from gptbert.nn.recurrent import BACKBONES
from gptbert.store.code import as_first_release
from gptbert.store.files import (
    PathLike,
    as_described,
    as_folder,
    read_versioned,
    stored_version,
    write_versioned,
    write_whole,
)
from gptbert.store.records import describe, differences, listed
from gptbert.store.weights import load_weights, weight_files
from gptbert.tasks.builtin import TASKS
from gptbert.tasks.parts import ModelParts
from gptbert.text.tokenizer import read_saved_tokenizer

DESCRIPTION = "model.json"
_BACKBONES = {describe(backbone)["code"]: backbone for backbone in BACKBONES}
_TASKS = {describe(task)["code"]: task for task in TASKS.values()}


def save(model: ModelParts, folder: PathLike) -> None:
    path = as_folder(folder)
    require(
        hosts.by_leader(lambda: (path / DESCRIPTION).exists() or not any(path.glob("[!.]*"))),
        f"{folder} holds something other than a model; give an empty or a new folder.",
    )
    hosts.by_leader(save_description, model, path)  # until the weights are whole, the folder says that it has none
    written = [hosts.by_leader(write_whole, *file) for file in weight_files(model.params, path)]
    hosts.by_leader(save_description, model, path, len(written))


def save_description(model: ModelParts, folder: Path, files: int | None = None) -> None:
    config = {name: describe(value) for name, value in vars(model.config).items()}
    content = {"config": config, "task": describe(model.task), "seq_len": model.seq_len, "weight_files": files}
    write_versioned(folder / DESCRIPTION, "model", content | {"columns": model.columns._asdict()})
    if files is None:
        model.tokenizer.save(folder)


def _described(folder: Path, own: dict[str, Any]) -> tuple[Config, Any, int | None, Columns, int]:
    """The configuration, the task, its length and columns, and the number of weight files: none, until a run ends."""
    description = read_versioned(folder / DESCRIPTION, "model")
    config, task = description["config"], description["task"]
    config.setdefault("origin", config["name"] if config["name"] in (*PRESETS, "released") else None)  # format 1
    for role, recorded in {"block": config["block"], "backbone": config["backbone"], "task": task}.items():
        if role == "task" and recorded and recorded["code"] in _TASKS:
            own[role] = _TASKS[recorded["code"]](**{key: value for key, value in recorded.items() if key != "code"})
            continue
        wanted = (recorded or {}).get("code")
        own[role] = own[role] or _BACKBONES.get(wanted)
        given = (describe(own[role]) or {}).get("code")
        require(
            wanted == given,
            f"The model in {folder} was trained with the {role} {wanted or 'that is built in'}; "
            + (f"pass it: gptbert.load(..., {role}=...)." if wanted else f"leave {role} out."),
        )
        if role == "task" and given:
            own[role] = _as_fitted(own[role], recorded)
        with as_first_release(stored_version(folder / DESCRIPTION) == 1):
            changes = differences(recorded, describe(own[role]))
        if changes:
            note(f"The {role} {wanted} has changed since the model was trained ({listed(changes)}).")
    config = Config(**config | {"block": own["block"], "backbone": own["backbone"]})
    seq_len = description["seq_len"] and operator.index(description["seq_len"])
    named = description.get("columns", Columns()._asdict())  # an optional field
    columns = Columns(tuple(map(str, named["text"])), named["label"] and str(named["label"]))
    return config, own["task"], seq_len, columns, operator.index(description["weight_files"] or 0)


def _as_fitted(task: Any, recorded: dict[str, Any]) -> Any:
    """A user's subclass gets back what its built-in task learned, such as the order of the labels."""
    require(not isinstance(task, type), f"task must be an instance: give {recorded['code']}().")
    base = next((kind for kind in TASKS.values() if isinstance(task, kind)), None)
    inherited = {field.name: recorded[field.name] for field in dataclasses.fields(base)} if base else {}
    return dataclasses.replace(task, **inherited) if inherited else task


def read_saved(folder: Path, step: int | None, own: dict[str, Any], mesh_for: Callable[[Config], Mesh]) -> ModelParts:
    with as_described(folder / DESCRIPTION):
        config, task, seq_len, columns, files = _described(folder, own)
    mesh = mesh_for(config)
    if step is None and files:
        params = load_weights(folder, files, lambda part: on_mesh(part, mesh))
    else:
        from gptbert.store.checkpoints import read_params, saved_steps

        steps = saved_steps(folder.parent / "checkpoints")
        problem = "is not finished; resume its run, or load" if step is None else f"has no step {step}; load"
        require(
            step in steps, f"{folder.parent} {problem} one of its checkpoints, {steps}, with step=.", ChangedRunError
        )
        params = read_params(folder.parent / "checkpoints", step, lambda tree: state_shardings(tree, mesh))  # type: ignore[arg-type]
    return ModelParts(config, params, read_saved_tokenizer(folder), task, seq_len, columns=columns)
