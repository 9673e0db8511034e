"""The settings of a data set that a run takes from its own record, or a branch from its trunk's."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from gptbert.builtin import OBJECTIVES, usual_objective
from gptbert.data.io.source import named_locations
from gptbert.data.io.table_settings import TABLE_FIELDS
from gptbert.errors import require
from gptbert.nn.config import Config, as_tuples
from gptbert.presets import usual_masking
from gptbert.settings import is_given
from gptbert.store.records import Json, describe, name_of
from gptbert.tasks.base import Objective, Task
from gptbert.train.earlier import Earlier
from gptbert.train.settings import IN_MEMORY, Finetune, Pretrain, given_settings

T = TypeVar("T", bound=Task)

_OF_BOTH = ("seed", "batch_size", "seq_len")
_OF_EXAMPLES = (*_OF_BOTH, "epochs", "by_length")
_OF_CORPORA = (
    *_OF_BOTH, *TABLE_FIELDS, "data", "weights", "encoding", "limit", "text", "documents", "sentences", "segmenter",
    "holdout", "validation", "validation_tokens", "steps", "tokens", "ramp_steps", "ramp_from",
)  # fmt: skip
# Giving the first replaces the others too.
_REPLACES = {
    "data": ("weights",),
    "validation": ("holdout",),
    "holdout": ("validation", "validation_tokens"),
    "steps": ("tokens",),
    "tokens": ("steps",),
    "ramp_steps": ("ramp_from",),
}


def carried(given: Pretrain | Finetune, resolved: Any, given_task: Any, task: Task, commits: Mapping[str, str]) -> Json:
    """What a data set's record keeps for later starts and for branches."""
    names, recorded = _OF_CORPORA if isinstance(given, Pretrain) else _OF_EXAMPLES, given_settings(resolved)
    left = _left_open(given_task) if given_task else [each.name for each in dataclasses.fields(task)]  # type: ignore[arg-type]
    return {
        "settings": {name: recorded[name] for name in names},
        "task": describe(task),
        "defaults": [name for name in names if not is_given(given, name)]
        + [f"task.{name}" for name in left]
        + ["objective"] * (given_task is None),
        "directory": os.getcwd(),
        "commits": dict(commits),  # of the data sets on the Hub, by name
    }


def _inherited(given: Any, earlier: Earlier | None, names: tuple[str, ...]) -> dict[str, Any]:
    stored = earlier.carried.get("settings", {}) if earlier else {}
    replaced = [other for name, others in _REPLACES.items() if is_given(given, name) for other in others]
    stored = {name: stored[name] for name in names if name in stored and name not in replaced}
    return earlier.inherited(given, stored, earlier.carried.get("defaults", ())) if earlier else {}


def for_examples(given: Finetune, earlier: Earlier | None) -> Finetune:
    return dataclasses.replace(given, **_inherited(given, earlier, _OF_EXAMPLES))


def for_corpus(given: Pretrain, earlier: Earlier | None) -> Pretrain:
    require(
        not (earlier and earlier.is_trunk) or "sources" in earlier.spec.data,
        f"{given.branch_from} is not a pretraining run on a corpus, so pretrain cannot branch from it.",
    )
    taken = _inherited(given, earlier, _OF_CORPORA)
    for name in ("data", "validation", "segmenter"):
        if earlier and taken.get(name):
            require(taken[name] != IN_MEMORY, f"{earlier.folder} had its {name} in memory; give {name} again.")
            taken[name] = _found_from_here(taken[name], earlier.carried.get("directory") or os.getcwd(), name)
    if isinstance(taken.get("data"), Mapping) and is_given(given, "weights"):
        taken["data"] = tuple(taken["data"])
    return dataclasses.replace(given, **taken)


def _found_from_here(sources: Any, directory: str, setting: str) -> Any:
    """A relative path means what it meant in the trunk's working directory."""
    if directory == os.getcwd() or not os.path.isdir(directory):
        return sources
    if setting == "validation":
        listed = [sources] if isinstance(sources, str) else sources
        named = sources if isinstance(sources, Mapping) else named_locations(listed)
        return {name: _found_from_here(each, directory, "data") for name, each in named.items()}
    if isinstance(sources, str):
        is_local = "://" not in sources and not sources.startswith("tfds:")
        return os.path.join(directory, os.path.expanduser(sources)) if is_local else sources
    if isinstance(sources, Mapping):
        return {_found_from_here(each, directory, setting): weight for each, weight in sources.items()}
    return tuple(_found_from_here(each, directory, setting) for each in sources)


def objective(given: Pretrain, config: Config, earlier: Earlier | None) -> Objective:
    """As given; or else the run's own, or its trunk's, if it suits the model's attention; or else the model's usual."""
    if given.objective:  # if the run was given none, its fields are a preset's, and not the defaults of the class
        had_one = earlier and "objective" not in earlier.carried.get("defaults", ())
        return with_stored_fields(given.objective, given.objective, earlier if had_one else None)
    stored = earlier.carried.get("task") if earlier and "sources" in earlier.spec.data else None
    suits = earlier and earlier.spec.arch["attention"] == config.attention
    if earlier and stored and suits and (earlier.is_trunk or "objective" in earlier.carried["defaults"]):
        kind = next((each for each in OBJECTIVES.values() if name_of(each) == stored["code"]), None)
        fields = {name: as_tuples(value) for name, value in stored.items() if name != "code"}
        require(
            kind and not any(isinstance(value, dict) for value in fields.values()),
            f"{earlier.folder} was trained with an objective of your own, which is not stored; give it again.",
        )
        return kind(**fields)  # type: ignore[misc]
    kind = usual_objective(config)
    return kind(**{name: as_tuples(each) for name, each in usual_masking(config).items() if hasattr(kind, name)})


def _left_open(task: Any) -> list[str]:
    """gptbert's own fields that are at their defaults. What a user's `fitted` learns is never taken from a record."""
    fields = dataclasses.fields(task) if dataclasses.is_dataclass(task) else ()
    return [each.name for each in fields if "low" in each.metadata and getattr(task, each.name) == each.default]


def with_stored_fields(task: T, given: Task, earlier: Earlier | None) -> T:
    """What the user left open stays as the run chose it. Other labels make it another run, which is refused later."""
    stored = earlier.carried.get("task", {}) if earlier and not earlier.is_trunk else {}
    now = describe(task)
    if not earlier or any(stored.get(name) != now.get(name) for name in ("code", "labels")):
        return task
    names = [name for name in _left_open(given) if f"task.{name}" in earlier.carried["defaults"] and name in stored]
    changed = {name: as_tuples(stored[name]) for name in names if stored[name] != now[name]}
    return dataclasses.replace(task, **changed) if changed else task  # type: ignore[type-var]
