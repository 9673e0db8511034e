"""Whether a finished cell would come out the same today: its function, what that refers to, and the files it read."""

import dataclasses
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from gptbert.data.files import find_files, size_and_version
from gptbert.errors import UsageError
from gptbert.store.files import as_path
from gptbert.store.records import describe, digest, instructions
from gptbert.store.witness import Witness
from gptbert.tasks.parts import ModelParts
from gptbert.text.tokenizer import Tokenizer

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_fingerprint(value: Any) -> str:
    """It follows the user's functions into their globals, closures and helpers. Comments and layout do not count."""
    return digest(_unfolded(value, {}))


def _unfolded(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, ModelParts):
        return describe([value.config, value.params, value.task, value.seq_len, value.tokenizer.fingerprint])
    if isinstance(value, Tokenizer):
        return value.fingerprint
    if inspect.ismodule(value):
        return value.__name__
    if isinstance(value, str | int | float | None) or hasattr(value, "__array__"):
        return describe(value)
    if not isinstance(value, tuple):  # equal tuples may or may not be one object
        if id(value) in seen:
            return "seen"
        seen[id(value)] = value  # held, so that no other object takes its id
    inner = functools.partial(_unfolded, seen=seen)
    if isinstance(value, dict):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return inner([value.__func__, value.__self__])
    if callable(value) and inspect.isfunction(function := inspect.unwrap(value)) and _is_users(function):
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [instructions(function.__code__), inner(defaults), inner(_referred_to(function))]
    kind = value if isinstance(value, type) else type(value)
    members = {name: each for name, each in vars(kind).items() if name[:2] != "__" or name == "__call__"}
    own = inner(members) if _is_users(kind) and inspect.isclass(kind) else None
    if dataclasses.is_dataclass(value) and value is not kind:
        return [
            kind.__qualname__,
            own,
            inner({each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}),
        ]
    if isinstance(value, property | functools.cached_property):
        return inner(value.fget if isinstance(value, property) else value.func)
    return [own, None if isinstance(value, Mapping) and kind.__module__ == "os" else describe(value)]


def _is_users(code: Any) -> bool:
    name = code.__name__ if inspect.ismodule(code) else code.__module__ or "builtins"
    if name.partition(".")[0] in ("gptbert", *sys.stdlib_module_names):
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_INSTALLED)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names(constant)


def _referred_to(function: Any) -> dict[str, Any]:
    names = sorted(set(_names(function.__code__)))
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    for module in [each for each in found.values() if inspect.ismodule(each) and _is_users(each)]:
        found |= {f"{module.__name__}.{name}": vars(module)[name] for name in names if name in vars(module)}
    return found


def file_fingerprints(witness: Witness) -> dict[str, dict[str, str | None]]:
    return {
        "files": {name: _of_file(name) for name in sorted(witness.files)},
        "sources": {name: _of_source(name) for name in sorted(witness.sources)},
    }


def changed_files(recorded: Mapping[str, Mapping[str, str | None]]) -> list[str]:
    """What is gone does not count: a result outlives the data and the models behind it."""
    now = file_fingerprints(Witness(set(recorded["files"]), set(recorded["sources"])))
    return [name for kind in now for name, found in now[kind].items() if found not in (None, recorded[kind][name])]


def _of_file(name: str) -> str | None:
    return digest(size_and_version(path)) if (path := as_path(name)).is_file() else None


def _of_source(name: str) -> str | None:
    try:
        return digest([(str(file), size_and_version(file)) for file in find_files(name, any_format=True)])
    except UsageError:
        return None
