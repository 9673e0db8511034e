"""Reading a Python function: the names in its instructions, and the values in its closure."""

import dis
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# What decides the result of `vmap`, `grad`, `custom_vjp` and their like, beside the function inside.
_OF_TRANSFORMATIONS = ("in_axes", "out_axes", "argnums", "has_aux", "nondiff_argnums", "fwd", "bwd", "jvp", "jvps")


def transformation_arguments(wrapper: Any) -> dict[str, Any]:
    """JAX keeps them as attributes, or in nested closures."""
    if not inspect.isfunction(wrapper):
        held = vars(wrapper) if type(wrapper).__module__.startswith("jax.") else {}
    else:
        held, waiting = {}, [wrapper]
        for each in waiting:
            if inspect.isfunction(each) and each.__globals__.get("__name__", "").startswith("jax."):
                held |= (captured := captured_by(each))
                waiting += [
                    inner
                    for inner in captured.values()
                    if not any(inner is seen for seen in (vars(wrapper)["__wrapped__"], *waiting))
                ]
    return {name: held[name] for name in _OF_TRANSFORMATIONS if name in held}


def captured_by(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def names_in(code: types.CodeType) -> Iterator[str]:
    return (name for each in _nested(code) for name in each.co_names)


def texts_in(code: types.CodeType) -> Iterator[str]:
    return (constant for each in _nested(code) for constant in each.co_consts if isinstance(constant, str))


def globals_in(code: types.CodeType) -> list[str]:
    return _arguments_of(code, "LOAD_GLOBAL", "LOAD_NAME")


def imports_in(code: types.CodeType) -> list[str]:
    return _arguments_of(code, "IMPORT_NAME")


def _arguments_of(code: types.CodeType, *operations: str) -> list[str]:
    return [step.argval for each in _nested(code) for step in dis.get_instructions(each) if step.opname in operations]
