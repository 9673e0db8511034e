"""The public names, signatures and flags are those of surface.txt.

A line that goes or changes there may break somebody's program, and then needs an upgrade step in CHANGELOG.md.
`python tests/test_surface.py` writes the file again.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import gptbert as gb
from gptbert.cli.main import _COMMANDS, build_parser
from gptbert.presets import PRESETS
from gptbert.prompting.engine import Benchmark
from gptbert.tasks.base import Supervised

PINNED = Path(__file__).with_name("surface.txt")


def parameters(name, function):
    yield f"{name}()"
    for place, each in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        if each.name.startswith("_") or (each.name in ("parent", "name") and ".nn." in name):  # the second, Flax's
            continue
        kind = f"argument {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        plain = isinstance(each.default, str | int | float | tuple | None)
        default = "" if each.default is each.empty else f" = {each.default!r}" if plain else " = ..."
        yield f"{name}({each.name}{default}): {kind}"


def members(name, cls):
    if dataclasses.is_dataclass(cls) or cls in (gb.Trainer, gb.Mixture):
        yield from parameters(name, cls)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gptbert")]
    names = {member for base in ours for member in vars(base) if member[0] != "_" or member == "__call__"}
    if (
        issubclass(cls, Supervised | Benchmark) and cls is not Supervised
    ):  # of these, only the fields and what a head of one's own needs are public
        names &= {"terms", "word_logits", "prediction"} | (
            {"head", "width", "per_token", "decode"} if cls is gb.TaskWithHead else set()
        )
    if cls is gb.nn.Head:
        names &= {"setup", "__call__"}
    for member in sorted(names - set(getattr(cls, "__dataclass_fields__", ())) - {"scope"}):
        value = getattr(cls, member)
        yield from parameters(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def python_names(prefix, module):
    for name in module.__all__:
        value, name = getattr(module, name), f"{prefix}.{name}"
        yield name
        if inspect.ismodule(value):
            yield from python_names(name, value)
        else:
            yield from members(name, value) if inspect.isclass(value) else parameters(name, value)


def flags(command, arguments=()):
    for action in build_parser(command, arguments)[0]._actions:
        yield from re.findall(r"Alias: (--[\w-]+)", action.help or "")
        for flag in action.option_strings or [action.dest]:
            yield from [
                flag + "..." * (action.nargs in ("+", "*")),
                *(f"{flag} {each}" for each in action.choices or ()),
            ]


def commands():
    for command in _COMMANDS:
        common = list(flags(command))
        yield from (f"gptbert {command} {flag}" for flag in common)
        for task in [flag for flag in common if flag.startswith("--task ")]:
            yield from (
                f"gptbert {command} {task} {flag}" for flag in flags(command, task.split()) if flag not in common
            )


def surface():
    """Each function, class or command, with its parts under it."""
    grouped = {}
    for line in [*python_names("gb", gb), *commands(), *(f"presets {name}" for name in PRESETS)]:
        head, part = re.match(r"(gptbert \S+(?: --task \S+(?= ))?|presets|[^(]+)(.*)", line).groups()
        grouped.setdefault(head, set()).add(part.strip())
    return [
        line
        for head, parts in sorted(grouped.items())
        for line in (head, *(f"  {part}" for part in sorted(parts - {"", "()"})))
    ]


def test_the_surface_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
