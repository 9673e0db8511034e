"""Describing settings as JSON, the user's own classes and functions included, so that a change is noticed."""

import dataclasses
import functools
import hashlib
import inspect
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gptbert.store.code import (
    PLAIN,
    declared_state,
    declares_state,
    examine,
    extra_attributes,
    is_first_release,
    is_later_default,
    package_of,
)

_LIBRARIES = ("gptbert", "optax", "jax", "flax", "numpy", "builtins")  # recorded by version, not by source
_UNREADABLE = "unreadable"


def describe(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """Plain JSON for `value`. Code is recorded by qualified name and its `fingerprint`, and never imported back."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return _describe_code(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.tolist() if array.size <= 16 else {"array": hashlib.sha256(array.tobytes()).hexdigest()[:16]}
    if id(value) in _within:
        return "itself"
    inner = functools.partial(describe, _within=(*_within, id(value)))
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, functools.partial):
        return inner({"function": value.func, "arguments": value.args, **value.keywords})
    if inspect.ismethod(value):
        return inner({"method": value.__func__, "of": value.__self__})
    if inspect.isfunction(value):
        # An Optax transformation keeps its hyperparameters in closures.
        captured = inspect.getclosurevars(value).nonlocals
        held = {"captured": captured, "defaults": value.__defaults__}
        return _describe_code(value) | (inner(held) if is_first_release() or package_of(value) in _LIBRARIES else {})
    if declares_state(value) and not is_first_release():
        return _describe_code(type(value)) | inner(declared_state(value))
    if dataclasses.is_dataclass(value):
        counted = [field for field in dataclasses.fields(value) if field.metadata.get("described", True)]
        fields = {field.name: getattr(value, field.name) for field in counted if not is_later_default(value, field)}
        rest: Any = package_of(value) not in _LIBRARIES and extra_attributes(value)
    else:  # the plain public attributes are shown, and the hash covers all
        attributes = getattr(value, "__dict__", {}).items()
        fields, rest = {name: item for name, item in attributes if name[0] != "_" and isinstance(item, PLAIN)}, [value]
    state = _hashed("state", rest, "") if rest and not is_first_release() else {}
    return _describe_code(type(value)) | inner(fields) | state


def _describe_code(code: Any) -> dict[str, Any]:
    if (package := package_of(code)) in _LIBRARIES:
        return {"code": f"{package}.{code.__qualname__}"}
    return {"code": code.__qualname__} | _hashed("source", code, package)


def _hashed(name: str, value: Any, package: str) -> dict[str, Any]:
    found, unreadable = examine(value, package)
    return {name: found} | ({_UNREADABLE: unreadable} if unreadable else {})


def digest(value: Any) -> str:
    """A new one every time, if `value` cannot be read in full."""
    if any(unreadable_parts(description := describe(value))):
        return uuid.uuid4().hex[:16]
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:16]


class Difference(NamedTuple):
    path: tuple[str, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        if self.path[-1:] == (_UNREADABLE,):
            return (
                f"{'.'.join(self.path[:-1])}: may have changed, since it holds what cannot be compared "
                f"({', '.join(self.new or self.old)}); a `fingerprint` property on its holder can say what counts"
            )
        return f"{'.'.join(self.path)}: {json.dumps(self.old)[:100]} -> {json.dumps(self.new)[:100]}"


def differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> list[Difference]:
    """One for each leaf at which two descriptions differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = sorted(old.keys() | new.keys())
        return [each for key in keys for each in differences(old.get(key), new.get(key), (*path, key))]
    return [] if old == new else [Difference(path, old, new)]


def unreadable_parts(description: Any, path: tuple[str, ...] = ()) -> Iterator[Difference]:
    """Where two equal descriptions could still stand for different things."""
    if isinstance(description, dict):
        if "code" in description and _UNREADABLE in description:
            yield Difference((*path, _UNREADABLE), None, description[_UNREADABLE])
        for key, item in description.items():
            yield from unreadable_parts(item, (*path, key))
    elif isinstance(description, list):
        for item in description:
            yield from unreadable_parts(item, path) if isinstance(item, dict | list) else ()


def listed(found: list[Difference]) -> str:
    return "; ".join(map(str, found))
