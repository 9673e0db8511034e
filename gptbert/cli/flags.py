"""Flags made from the fields of a settings class, so that each setting is defined once."""

import argparse
import dataclasses
import itertools
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from gptbert.data.io.table_settings import TABLE_FIELDS, TableSettings
from gptbert.settings import field_types

Flags = dict[str, Any]  # only those that were given
Action = Callable[[Flags], tuple[dict[str, Any], str]]  # returns the result as JSON and as text
FIELD = "python_field"  # the attribute of an argparse action that holds its field's name


def _flagged(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {
        field.metadata["flag"] or field.name: field for field in dataclasses.fields(cls) if field.metadata.get("help")
    }


def spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_options(cls: type, only: Collection[str] | None = None, defaults: bool = True) -> dict[str, dict[str, Any]]:
    """What argparse is told about each flag."""
    found = {}
    for name, field in _flagged(cls).items():
        if only is not None and name not in only:
            continue
        hint = field.metadata["parse"] or field_types(cls)[field.name]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):  # X | None
            hint = typing.get_args(hint)[0]
        options: dict[str, Any] = {"help": field.metadata["help"].replace("%", "%%")}
        if field.default is dataclasses.MISSING:
            options["required"] = True
        elif defaults and field.default not in (None, ()) and hint is not bool:
            options["help"] += (
                f" [{' '.join(map(str, field.default)) if isinstance(field.default, tuple) else field.default}]"
            )
        if name != field.name:
            options["help"] += f" In Python: {cls.__name__}({field.name}=...)."
        if typing.get_origin(hint) is tuple:
            hint, options["nargs"], options["action"] = typing.get_args(hint)[0], "+", "extend"
        if hint is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(hint) is Literal:
            options["choices"] = typing.get_args(hint)
        else:
            options |= {"type": hint, "metavar": {int: "N", float: "X"}.get(hint, "TEXT")}
        found[name] = options
    return found


def add_flags(
    parser: argparse.ArgumentParser, title: str, cls: type, only: Collection[str] | None = None, defaults: bool = True
) -> None:
    group, tables = parser.add_argument_group(title), parser.add_argument_group("format of a table file")
    for name, options in flag_options(cls, only, defaults).items():
        section = tables if issubclass(cls, TableSettings) and name in TABLE_FIELDS else group
        setattr(section.add_argument(spelt(name), **options), FIELD, _flagged(cls)[name].name)


def add_task_flags(
    parser: argparse.ArgumentParser, tasks: Mapping[str, type], default: str | None, only: bool = False
) -> None:
    """Adds --task and the flags of the task that it names. With `only`, just those that may change after training."""
    usual = default or "the task that the model was fine-tuned for"
    parser.add_argument(
        "--task",
        choices=tasks,
        default=default,
        metavar="NAME",
        help=f"One of {', '.join(tasks)}. Use --task NAME --help to see a task's flags. [{usual}]",
    )
    words = [
        part
        for word in parser.get_default("arguments")
        for part in (word.split("=", 1) if word.startswith("--task=") else [word])
    ]
    name = next((after for word, after in reversed(list(itertools.pairwise(words))) if word == "--task"), default)
    if name and name in tasks:
        parser.prog += f" --task {name}"
        add_flags(
            parser,
            f"--task {name} (in Python, {tasks[name].__name__})",
            tasks[name],
            getattr(tasks[name], "adjustable", None) if only else None,
        )


def take(flags: Flags, cls: type) -> dict[str, Any]:
    """Removes the class's flags from `flags`, and returns them under its fields' names."""
    return {field.name: flags.pop(name) for name, field in _flagged(cls).items() if name in flags}
