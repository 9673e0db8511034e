"""Telling a user's code from gptbert's, and hashes of source text."""

import ast
import dataclasses
import dis
import functools
import hashlib
import inspect
import textwrap
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

_LIBRARIES = ("gptbert", "flax", "builtins", "abc", "typing")  # whose upgrade is no change to a user's class


def package_of(value: Any) -> str:
    """Where a function, a class or an object's class is defined."""
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    return (owner.__module__ or "builtins").partition(".")[0]


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, str | int | float | None)


def is_built_in(*values: Any) -> bool:
    """Whether they hold only plain values and gptbert's own code, in their fields too."""

    def holds_no_code(value: Any) -> bool:
        if isinstance(value, tuple | list | Mapping):
            return is_built_in(*(value.values() if isinstance(value, Mapping) else value))
        if isinstance(value, type) or not dataclasses.is_dataclass(value):
            return is_plain(value) or package_of(value) == "gptbert"
        held = (getattr(value, each.name) for each in dataclasses.fields(value) if each.compare)
        return package_of(value) == "gptbert" and is_built_in(*held)

    return all(map(holds_no_code, values))


def forget_traces(*values: Any) -> None:
    """JAX keeps a function's trace, with the values that its globals had then. A user may have changed those since."""
    if not is_built_in(*values):
        jax.clear_caches()


@functools.cache
def library_source() -> str:
    """A hash of gptbert's own files, by which an edit or an upgrade is noticed."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def source_hash(code: Any) -> str:
    """Of a function, or of the methods that a user wrote for an object, and of the plain values that they name.

    Comments, docstrings and layout do not count.
    """
    if not inspect.isroutine(code):
        classes = [each for each in type(code).__mro__ if package_of(each) not in _LIBRARIES]
        members = [(name, each) for cls in classes for name, each in vars(cls).items() if name[:2] != "__"]
        members += [("__call__", vars(cls)["__call__"]) for cls in classes if "__call__" in vars(cls)]
    else:
        members = [("", getattr(code, "__func__", code))]
    members = [(name, _undecorated(each)) for name, each in members]
    found = [(name, _text_of(each)) for name, each in members if inspect.isfunction(each) or is_plain(each)]
    found = [(name, text) for name, text in found if text not in ("None", "()")]  # Flax adds such attributes
    return hashlib.sha256(ascii(sorted(found)).encode()).hexdigest()[:16]


def _undecorated(member: Any) -> Any:
    """The function in a property, a static or class method, or a wrapper such as `jax.jit`."""
    return inspect.unwrap(getattr(member, "fget", getattr(member, "func", member)))


def _globals_read(code: types.CodeType) -> list[str]:
    """In its lambdas and comprehensions too."""
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _globals_read(each)]
    return inner + [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]


@functools.cache
def _source(code: types.CodeType, identity: int) -> str:
    """Read once: the file may be edited while this code still runs. Equal code objects can have different sources."""
    return textwrap.dedent(inspect.getsource(code))


def _text_of(function: Any) -> str:
    if is_plain(function):
        return repr(function)
    read = {name: function.__globals__.get(name, function) for name in _globals_read(function.__code__)}
    read |= inspect.getclosurevars(function).nonlocals
    read |= {f"{name}=": each.default for name, each in inspect.signature(function).parameters.items()}
    named = sorted((name, each) for name, each in read.items() if is_plain(each))
    try:
        tree = ast.parse(_source(function.__code__, id(function.__code__)))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        constants = [each for each in function.__code__.co_consts if is_plain(each) and each != function.__doc__]
        return repr([function.__code__.co_code, function.__code__.co_names, constants, named])
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return repr([ast.unparse(tree).replace('"', "'"), named])  # Python 3.12 chooses other quotes for f-strings
