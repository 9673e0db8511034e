"""Describing settings as JSON, the user's own classes and functions included, so that a change is noticed."""

import dataclasses
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gptbert.store.code import fingerprint

_LIBRARIES = ("gptbert", "optax", "jax", "flax", "numpy", "builtins")  # recorded by version, not by source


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
        return _describe_code(value) | inner({"captured": captured, "defaults": value.__defaults__})
    if dataclasses.is_dataclass(value):
        counted = [field for field in dataclasses.fields(value) if field.metadata.get("described", True)]
        fields = {field.name: getattr(value, field.name) for field in counted}
    else:  # other objects may hold locks, handles and caches: only their plain public attributes count
        plain = (bool, int, float, str, tuple, list, dict, set, frozenset, np.ndarray)
        attributes = getattr(value, "__dict__", {}).items()
        fields = {name: item for name, item in attributes if name[0] != "_" and isinstance(item, plain)}
    return _describe_code(type(value)) | inner(fields)


def _describe_code(code: Any) -> dict[str, str]:
    package = code.__module__.split(".")[0]
    if package in _LIBRARIES:
        return {"code": f"{package}.{code.__qualname__}"}
    return {"code": code.__qualname__, "source": fingerprint(code, package)}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(describe(value), sort_keys=True).encode()).hexdigest()[:16]


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """One line for each leaf at which two descriptions differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = sorted(old.keys() | new.keys())
        return [line for key in keys for line in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]
    return [] if old == new else [f"{name}: {json.dumps(old)[:100]} -> {json.dumps(new)[:100]}"]
