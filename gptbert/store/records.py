"""Settings as plain JSON, and the differences between two such records."""

import argparse
import dataclasses
import enum
import hashlib
import inspect
import json
import math
import os
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gptbert.errors import require
from gptbert.store.code import is_plain, package_of, source_hash

Json = dict[str, Any]

UNKNOWN = {"recorded": False}  # stands for a value that a record does not have, and so differs from nothing


def describe(value: Any) -> Any:
    """Code is recorded by its name alone, and is never imported back. What it does is compared by other means."""
    if value is None or isinstance(value, bool | int | float | str):
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return {"code": name_of(value)}
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [item if type(item) in (str, int) else describe(item) for item in value]  # a corpus lists many files
    if hasattr(value, "__array__") and getattr(getattr(value, "dtype", None), "kind", "O") in "biuf":
        value = np.asarray(value)
        return describe(value.tolist()) if value.size <= 16 else {"array": _hash(value.tobytes())}
    declared = isinstance(getattr(type(value), "fingerprint", None), property)  # a model, a tokenizer or a user's own
    described = {"code": name_of(type(value))}
    if declared and package_of(value) == "gptbert":
        return described | {"fingerprint": value.fingerprint}
    return (
        described
        | _fields(value)
        | ({"fingerprint": digest(in_full(value.fingerprint, "fingerprint"))} if declared else {})
    )


def _fields(value: Any) -> Json:
    """`load` restores the plain fields of a task or a configuration. Any other value of a user's may be a secret."""
    if not dataclasses.is_dataclass(value):
        return {}
    found = {}
    for field in dataclasses.fields(value):
        if field.repr:
            held = getattr(value, field.name, None)
            if dataclasses.is_dataclass(held) and not isinstance(held, type) and package_of(held) != "gptbert":
                found[field.name] = {"code": name_of(type(held)), "fields": digest(held)}
            elif isinstance(held, list | set | Mapping) and package_of(value) != "gptbert":
                found[field.name] = {"hash": digest(list(held.items()) if isinstance(held, Mapping) else held)}
            else:
                found[field.name] = describe(held)
    return found


def name_of(code: Any) -> str:
    return "gptbert." * (package_of(code) == "gptbert") + getattr(code, "__qualname__", type(code).__qualname__)


def in_full(value: Any, name: str) -> Any:
    """For a value whose every change must be noticed. `describe` would keep only the type of some."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: in_full(each, name) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [in_full(each, name) for each in value]
    if isinstance(value, bytes | enum.Enum):
        return repr(value)
    if inspect.isfunction(value):
        return source_hash(value)
    require(not inspect.isroutine(value), f"{name} holds a method or a built-in function; give plain values.")
    is_only_named = not isinstance(value, type) and describe(value) == {"code": name_of(type(value))}
    if is_only_named and hasattr(value, "__array__"):
        return in_full(np.asarray(value).tolist(), name)
    require(
        not is_only_named or dataclasses.is_dataclass(value),
        f"{name} holds an object of type {type(value).__name__}, whose changes cannot be seen; give plain values.",
    )
    return value


def public_or_hashed(value: Any) -> Any:
    return describe(value) if is_plain(value) and not isinstance(value, str | tuple) else {"hash": digest(value)}


def digest(value: Any) -> str:
    return _hash(json.dumps(describe(value), sort_keys=True).encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class Difference(NamedTuple):
    path: tuple[str, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{'.'.join(self.path)}: {json.dumps(self.old)[:100]} -> {json.dumps(self.new)[:100]}"


def differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> list[Difference]:
    """One for each leaf at which two descriptions differ."""
    if old == UNKNOWN:
        return []
    if not (isinstance(old, dict) and isinstance(new, dict)) or old.get("code") != new.get("code"):
        return [] if old == new else [Difference(path, old, new)]
    # A field that a user adds to a class counts once it changes what the code does.
    is_users = not old.get("code", "gptbert.").startswith("gptbert.")
    keys = sorted(old.keys() & new.keys() if is_users else old.keys() | new.keys())
    return [each for key in keys for each in differences(old.get(key), new.get(key), (*path, key))]


def listed(found: list[Difference]) -> str:
    return "; ".join(map(str, found))
