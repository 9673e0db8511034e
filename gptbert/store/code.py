"""What the user's code would do, as plain JSON: its instructions, and everything of the user's that it refers to."""

import argparse
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SPECIAL = ("__call__", "__post_init__", "__getitem__", "__len__")
_BY_REPR = (bytes, range, slice, complex, enum.Enum, np.dtype)
_PLAIN = (bool, int, float, str, tuple, list, dict, set, frozenset, np.ndarray)


def fingerprint(value: Any, package: str = "") -> str:
    """Comments and layout do not count, nor installed code, apart from `package`. Python's minor version does."""
    return hashlib.sha256(json.dumps(_Unfolding(package)(value)).encode()).hexdigest()[:16]


class _Unfolding:
    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[int, Any] = {}  # the objects are held, so that no other takes their ids

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _BY_REPR):
            return repr(value)
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, tuple | set | frozenset):  # equal ones may or may not be one object
            return list(map(self, value if isinstance(value, tuple) else sorted(value, key=fingerprint)))
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if inspect.ismodule(value):
            return value.__name__
        if id(value) in self._seen:
            return list(self._seen).index(id(value))
        self._seen[id(value)] = value
        if isinstance(value, type):
            return [value.__qualname__, *(self(_members(base)) for base in value.__mro__ if self._is_users(base))]
        if callable(value) and inspect.isfunction(function := inspect.unwrap(value)) and not inspect.ismethod(value):
            captured = [function.__defaults__, function.__kwdefaults__, self._referred_to(function)]
            return self([function.__code__, *captured]) if self._is_users(function) else function.__qualname__
        return self._of_object(value)

    def _of_object(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, self(value.co_consts)]
        if isinstance(value, list | dict):
            return list(map(self, value.items() if isinstance(value, dict) else value))
        if hasattr(type(value), "fingerprint"):  # a model or a tokenizer
            return self(value.fingerprint)
        if hasattr(value, "__array__"):
            array, columns = np.asarray(value), list(getattr(value, "columns", ()))
            content = self(array.tolist()) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
            return [array.shape, content, self(columns)]
        for kind, names in _PARTS.items():
            if isinstance(value, kind):
                return self([getattr(value, name) for name in names])
        if dataclasses.is_dataclass(value):
            return self(
                [type(value), {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}]
            )
        # Other libraries' objects may hold locks, handles and caches.
        whole = self._is_users(type(value)) or isinstance(value, argparse.Namespace | types.SimpleNamespace)
        held = getattr(value, "__dict__", {}).items()
        return self(
            [type(value), {name: each for name, each in held if name[0] != "_" and (whole or isinstance(each, _PLAIN))}]
        )

    def _is_users(self, code: Any) -> bool:
        name = code.__name__ if inspect.ismodule(code) else code.__module__ or "builtins"
        if (package := name.partition(".")[0]) in (self._package, "__main__"):
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package != "gptbert" and package not in sys.stdlib_module_names and not file.startswith(_INSTALLED)

    def _referred_to(self, function: Any) -> dict[str, Any]:
        if not self._is_users(function):
            return {}
        names = sorted(set(_names(function.__code__)))
        found = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                found[name] = cell.cell_contents
        waiting = [*found.values(), *map(sys.modules.get, _imports(function.__code__))]
        for module in waiting:
            if inspect.ismodule(module) and self._is_users(module):
                more = {f"{module.__name__}.{name}": vars(module)[name] for name in names if name in vars(module)}
                waiting += [each for name, each in more.items() if name not in found]
                found |= more
        return found


_PARTS: dict[Any, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
}


def _members(cls: type) -> dict[str, Any]:
    special = _SPECIAL if dataclasses.is_dataclass(cls) else (*_SPECIAL, "__init__")
    return {
        name: each
        for name, each in vars(cls).items()
        if name in special or name[0] != "_" or (name[:2] != "__" and (inspect.isfunction(each) or name.isupper()))
    }


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _names(code: types.CodeType) -> Iterator[str]:
    return (name for each in _nested(code) for name in each.co_names)


def _imports(code: types.CodeType) -> list[str]:
    return [
        step.argval for each in _nested(code) for step in dis.get_instructions(each) if step.opname == "IMPORT_NAME"
    ]
