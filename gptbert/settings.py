"""Declaring a setting once, for Python and the command line alike."""

import dataclasses
import functools
import inspect
import math
import numbers
import textwrap
import types
import typing
from typing import Any, Literal

from gptbert.errors import UsageError, require, require_unicode


def setting(
    default: Any = dataclasses.MISSING,
    help: str = "",
    *,
    low: float | None = None,
    high: float | None = None,
    flag: str | None = None,
    parse: Any = None,
    python: str = "",
) -> Any:
    """A dataclass field.

    A field with `help` is also a flag. The flag is named `flag` or after the field, and has the type `parse` or the
    field's own. `python` is more text for Python's `help()` alone, and makes no flag.
    `low` and `high` bound numbers, inclusively.
    """
    metadata = {"help": help, "low": low, "high": high, "flag": flag, "parse": parse, "python": python}
    return dataclasses.field(default=default, metadata=metadata)


class Usual:
    """Marks a default, so that it can be told from the same value when a user gives that."""


class _UsualInt(Usual, int): ...


class _UsualFloat(Usual, float): ...


class _UsualText(Usual, str): ...


class _UsualTuple(Usual, tuple[Any, ...]): ...


def usual(value: Any) -> Any:
    """The default of a setting that a stored run or a trunk may replace. It survives `dataclasses.replace`."""
    kind = {int: _UsualInt, float: _UsualFloat, str: _UsualText, tuple: _UsualTuple}.get(type(value))
    return kind(value) if kind else value


def is_given(settings: Any, name: str) -> bool:
    return not isinstance(getattr(settings, name, None), Usual | None)


_FIELDS = "Fields:"


def document_fields(cls: Any) -> None:
    """Adds each field's default and description to a settings class's docstring, so that `help()` shows them."""
    fields = [each for each in dataclasses.fields(cls) if each.init] if dataclasses.is_dataclass(cls) else []
    if not any(map(_description, fields)) or _FIELDS in (text := cls.__doc__ or "").splitlines():
        return
    # `dataclass` gives a class without a docstring its signature as one.
    lines = [] if text.startswith(f"{cls.__name__}(") else [inspect.cleandoc(text), ""]
    lines.append(_FIELDS)
    for field in fields:
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
        lines.append(f"    {field.name}{' (required)' if required else default}")
        lines += textwrap.wrap(_description(field), 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    cls.__doc__ = "\n".join(lines)


def _description(field: dataclasses.Field[Any]) -> str:
    parts = [field.metadata.get("help"), field.metadata.get("python")]
    hints = (field.type, *typing.get_args(field.type))
    if choices := [each for hint in hints if typing.get_origin(hint) is Literal for each in typing.get_args(hint)]:
        parts.append(f"Choices: {', '.join(map(repr, choices))}.")
    if flag := field.metadata.get("flag"):
        parts.append(f"The flag is --{flag.replace('_', '-')}.")
    return " ".join(filter(None, parts))


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def check_fields(settings: Any) -> None:
    """Refuses a value that is not among a field's choices, not of its plain type, or out of its bounds."""
    for field in dataclasses.fields(settings):
        if "low" not in field.metadata:  # not a setting
            continue
        value, hint = getattr(settings, field.name), field_types(type(settings))[field.name]  # type: ignore[arg-type]
        options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        if not any(_fits(value, option) for option in options):
            wanted = " or ".join(dict.fromkeys(map(_wanted, options)))
            raise UsageError(f"{field.name} is {value!r}; it must be {wanted}.")
        if typing.get_origin(options[0]) is tuple and isinstance(value, list | range):
            object.__setattr__(settings, field.name, tuple(value))  # settings are hashed
        if hint == tuple[str, ...]:  # labels, stop strings and the like; a path may hold any bytes
            require_unicode(value)
        low, high = field.metadata["low"], field.metadata["high"]
        for number in value if isinstance(value, tuple | list) else (value,):
            if isinstance(number, numbers.Real):
                require(math.isfinite(number), f"{field.name} is {value}; it must be finite.")
                require(low is None or not number < low, f"{field.name} is {value}; it must be at least {low}.")
                require(high is None or number <= high, f"{field.name} is {value}; it must be at most {high}.")


_PLAIN: dict[Any, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    str: (str, "text"),
    type(None): (type(None), "None"),
}


def _fits(value: Any, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin is Literal:
        return value in typing.get_args(hint)
    if origin is tuple:
        return isinstance(value, tuple | list | range) and all(_fits(item, typing.get_args(hint)[0]) for item in value)
    if hint in _PLAIN:
        return isinstance(value, _PLAIN[hint][0])
    return not isinstance(value, str)  # a user's own object


def _wanted(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(hint)))
    if typing.get_origin(hint) is tuple:
        return f"a tuple, each {_wanted(typing.get_args(hint)[0])}"
    return _PLAIN[hint][1] if hint in _PLAIN else "a Python object"
