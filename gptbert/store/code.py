"""What the user's code would do, as a hash: its instructions, and everything that it refers to."""

import contextvars
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import io
import json
import logging
import os
import random
import sys
import sysconfig
import threading
import types
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from gptbert.store.functions import captured_by, globals_in, imports_in, names_in, texts_in, transformation_arguments

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_BY_REPR = (bytes, range, slice, complex, enum.Enum, np.dtype)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), logging.Logger, jax.Device)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
# Put on a class or an instance by Python or by Flax.
_MACHINERY = {
    "_abc_impl",
    "_is_protocol",
    "_state",
    "_id",
    "_parent_ref",
    "_compact_name_scope_methods",
    "scope",
    "parent",
}
_GENERATED = {"__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__annotate_func__"}

_as_first_release = contextvars.ContextVar("as_first_release", default=False)
_being_asked: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("being_asked", default=())


@contextmanager
def as_first_release(wanted: bool = True) -> Iterator[None]:
    """Records of format 1 are compared by the fingerprints of their time, which overlook private attributes."""
    token = _as_first_release.set(wanted)
    try:
        yield
    finally:
        _as_first_release.reset(token)


def is_first_release() -> bool:
    return _as_first_release.get()


def examine(value: Any, package: str = "", unfolding: "Unfolding | None" = None) -> tuple[str, list[str]]:
    """A hash, and the kinds of object in `value` whose state cannot be read.

    Comments and layout do not count, nor installed code, apart from `package`. Python's minor version does.
    """
    from gptbert.store.first_release import FirstReleaseUnfolding  # it builds on this module

    unfolding = unfolding or (FirstReleaseUnfolding if is_first_release() else Unfolding)(package)
    try:
        text = json.dumps(unfolding.whole(value))
    except RecursionError:
        return "", ["a very deep structure"]
    return hashlib.sha256(text.encode()).hexdigest()[:16], sorted(unfolding.unreadable)


def fingerprint(value: Any, package: str = "", unfolding: "Unfolding | None" = None) -> str:
    """What cannot be read in full gets a new fingerprint every time, so that it is never taken as unchanged."""
    found, unreadable = examine(value, package, unfolding)
    return uuid.uuid4().hex[:16] if unreadable else found


def package_of(value: Any) -> str:
    """Where a function, a class or an object's class is defined."""
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    return (owner.__module__ or "builtins").partition(".")[0]


def is_built_in(*values: Any) -> bool:
    return all(isinstance(value, str | None) or package_of(value) == "gptbert" for value in values)


@functools.cache
def library_source() -> str:
    """A hash of gptbert's own files, by which an edited checkout is told from the release."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def is_later_default(owner: Any, field: dataclasses.Field[Any]) -> bool:
    """A field that was added after the first release is left out at its default, so that older records still match."""
    return field.metadata.get("later", False) and is_default(getattr(owner, field.name), field)


def extra_attributes(value: Any) -> dict[str, Any]:
    """What a dataclass instance holds beside its fields, as set in `__post_init__`, apart from cached properties."""
    return {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if name not in value.__dataclass_fields__.keys() | _MACHINERY
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def declares_state(value: Any) -> bool:
    """A model, a tokenizer, or an object whose `fingerprint` property says what of it counts."""
    return hasattr(type(value), "fingerprint") and not callable(type(value).fingerprint)


def declared_state(value: Any) -> dict[str, Any]:
    """With the plain fields of a user's dataclass, since a task is rebuilt from them."""
    if id(value) in _being_asked.get():  # a model's task may refer to that model
        return {}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) and not is_built_in(value) else ()
    held = {each.name: getattr(value, each.name, None) for each in fields}
    token = _being_asked.set((*_being_asked.get(), id(value)))
    try:
        plain = {
            name: each for name, each in held.items() if isinstance(each, int | float | tuple) or is_built_in(each)
        }
        return plain | {"fingerprint": value.fingerprint}
    finally:
        _being_asked.reset(token)


class Unfolding:
    def __init__(self, package: str) -> None:
        self._package = "" if package == "gptbert" else package
        self._seen: dict[int, tuple[int, Any]] = {}  # the objects are held, so that no other takes their ids
        self.unreadable: set[str] = set()
        self.helpers: list[Any] = []  # the user's functions whose traces JAX may keep
        self._names: set[str] = set()  # that occur in the user's code
        self._namespaces: dict[str, Any] = {}

    def whole(self, value: Any) -> Any:
        """A module or Abseil's flags may be passed around, so whatever of them any of the code names counts."""
        parts, done = [self(value)], set[tuple[str, str]]()
        while (
            waiting := {
                (label, name) for label, held in self._namespaces.items() for name in self._names if name in held
            }
            - done
        ):
            parts += [[label, name, self(self._namespaces[label][name])] for label, name in sorted(waiting)]
            done |= waiting
        return parts

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _BY_REPR):
            return repr(value)
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, tuple | set | frozenset):  # equal ones may or may not be one object
            return self._of_items(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if inspect.ismodule(value):
            if self._is_users(value):
                self._namespaces[value.__name__] = {
                    name: each for name, each in vars(value).items() if name[:2] != "__"
                }
            return value.__name__
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, type):
            return [value.__qualname__, *(self(self._members(base)) for base in value.__mro__ if self._is_users(base))]
        if callable(value) and inspect.isfunction(function := inspect.unwrap(value)) and not inspect.ismethod(value):
            return self._of_function(value, function)
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, self(value.co_consts)]
        for kind, names in _PARTS.items():
            if isinstance(value, kind):
                return self([getattr(value, name) for name in names])
        return self._of_object(value)

    def _of_items(self, value: Any) -> Any:
        items = value if isinstance(value, tuple) else sorted(value, key=examine)
        return [self(type(value)), *map(self, items)]

    def _of_function(self, value: Any, function: Any) -> Any:
        """`value` may be `function` inside decorators."""
        parts, is_method = [], value is function and "." in function.__qualname__.rpartition("<locals>.")[2]
        while value is not function:
            own = inspect.isfunction(value) and self._is_users_module(value.__globals__.get("__name__", ""))
            parts += [self._of_source(value)] if own else []
            if self._is_users(function) and (arguments := transformation_arguments(value)):
                parts.append(self(arguments))
            value = value.__wrapped__
        if self._is_users(function):
            self.helpers += [] if is_method else [function]
            return [*parts, self._of_source(function)]
        # An Optax schedule or transformation keeps its hyperparameters in a closure.
        made = "<locals>" in function.__qualname__ and package_of(function) != "flax"
        return [*parts, function.__qualname__, self([captured_by(function), function.__defaults__]) if made else None]

    def _of_source(self, function: Any) -> Any:
        names, texts = set(names_in(function.__code__)), sorted(set(texts_in(function.__code__)))
        self.unreadable |= {"a call of globals()"} if "globals" in names else set()
        environment = (
            [os.environ.get(text) for text in texts if text.isidentifier()] if names & {"environ", "getenv"} else []
        )
        self._names |= names | set(texts if names & {"getattr", "value"} else ())  # FLAGS["name"].value
        read = sorted(set(globals_in(function.__code__)) & function.__globals__.keys())
        imported = [sys.modules.get(name) for name in imports_in(function.__code__)]
        own = [module for module in imported if module and self._is_users(module)]
        referred = [{name: function.__globals__[name] for name in read}, captured_by(function), own]
        attributes = {name: each for name, each in vars(function).items() if name[:2] != "__"}
        return self(
            [function.__code__, function.__defaults__, function.__kwdefaults__, referred, environment, attributes]
        )

    def _of_object(self, value: Any) -> Any:
        if type(value) in (list, dict):
            return list(map(self, value.items() if isinstance(value, dict) else value))
        if declares_state(value):
            return self([type(value), declared_state(value)])
        if isinstance(value, flags.FlagValues):
            self._namespaces[f"flags {len(self._seen)}"] = value.flag_values_dict()
            return "flags"
        if isinstance(value, flags.FlagHolder):
            return self(value.value)
        if hasattr(value, "__array__") and not self._is_users(type(value)):
            return [*self._of_array(value), str(np.asarray(value).dtype)]
        if dataclasses.is_dataclass(value):
            ours, fields = not self._is_users(type(value)), dataclasses.fields(value)
            counted = [each for each in fields if each.name != "parent" and each.metadata.get("affects_results", True)]
            held = {each.name: getattr(value, each.name, None) for each in counted}
            defaults = [
                each.name for each in fields if ours and each.name in held and is_default(held[each.name], each)
            ]
            held = {name: each for name, each in held.items() if name not in defaults}  # so a release can add fields
            return self([type(value), held, {} if ours else extra_attributes(value)])
        return "stateless" if _is_stateless(value) else self._of_pickled(value)

    def _of_array(self, value: Any) -> list[Any]:
        array, columns = np.asarray(value), list(getattr(value, "columns", ()))
        content = self(array.tolist()) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
        return [array.shape, content, self(columns)]

    def _of_pickled(self, value: Any) -> Any:
        """All that pickle would keep of it: private attributes, slots, and the state of objects written in C."""
        if isinstance(value, np.ufunc) or (_is_descriptor(value) and not hasattr(value, "__dict__")):  # written in C
            owner = getattr(value, "__self__", None)
            return [getattr(value, "__name__", ""), None if inspect.ismodule(owner) else self(owner)]
        try:
            reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))(value)  # type: ignore[attr-defined]
        except Exception:  # each class refuses in its own way
            self.unreadable.add(type(value).__name__)
            return None
        if isinstance(reduced, str):
            return reduced
        cached = {
            name for name in dir(type(value)) if isinstance(getattr(type(value), name, None), functools.cached_property)
        }
        arguments, state, items, pairs = (*reduced[1:5], None, None, None)[:4]
        if isinstance(state, dict):
            state = {name: each for name, each in state.items() if name not in cached}
        return self([type(value), arguments, state, list(items or ()), list(pairs or ())])

    def _members(self, cls: type) -> dict[str, Any]:
        generated = _GENERATED if dataclasses.is_dataclass(cls) else {"__annotate_func__"}
        members = {
            name: each
            for name, each in vars(cls).items()
            if name not in _MACHINERY | generated
            and (name[:2] != "__" or (inspect.isfunction(each) and self._is_users(each)))
        }
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            members |= {} if field.default_factory is dataclasses.MISSING else {field.name: field.default_factory}
        return members

    def _is_users(self, code: Any) -> bool:
        return self._is_users_module(code.__name__ if inspect.ismodule(code) else code.__module__ or "builtins")

    def _is_users_module(self, name: str) -> bool:
        if (package := name.partition(".")[0]) in (self._package, "__main__"):
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package != "gptbert" and package not in sys.stdlib_module_names and not file.startswith(_INSTALLED)


PLAIN = (bool, int, float, str, tuple, list, dict, set, frozenset, np.ndarray)
_PARTS: dict[Any, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
}


def _is_stateless(value: Any) -> bool:
    """Or its state is not the script's choice: a log, a progress bar, a library's global random generator."""
    return (
        isinstance(value, _STATELESS)
        or package_of(value) == "tqdm"
        or any(value is each for each in _GLOBAL_GENERATORS)
        or (isinstance(value, io.IOBase) and (value.closed or value.writable()))
    )


def _is_descriptor(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isdatadescriptor(value)


def is_default(value: Any, field: dataclasses.Field[Any]) -> bool:
    return (
        isinstance(value, str | int | float | None) or (isinstance(value, tuple) and not value)
    ) and value == field.default
