"""Other spellings of a flag: with underscores, under its name in transformers, or under its Python field's name."""

import argparse
import difflib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from gptbert.cli.flags import FIELD, spelt
from gptbert.cli.transformers_flags import ALIASES, DIFFERENCES, Alias
from gptbert.errors import require

# As transformers' HfArgumentParser reads them.
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1"], "true") | dict.fromkeys(
    ["false", "f", "no", "n", "0"], "false"
)


class Respelt(NamedTuple):
    arguments: list[str]
    has_aliases: bool


def hyphenated(word: str) -> str:
    """The flag in a word such as --max_steps=5."""
    return word.partition("=")[0].replace("_", "-")


_ADVICE = {hyphenated(flag): each.advice for each in DIFFERENCES for flag in each.theirs.split()}


def _aliases(parser: argparse.ArgumentParser, command: str) -> dict[str, Alias]:
    return {
        hyphenated(each.theirs): each
        for each in ALIASES
        if each.ours in parser._option_string_actions and command in (each.commands or (command,))
    }


def show_aliases(parser: argparse.ArgumentParser, command: str) -> None:
    """Adds each alias to the help of our flag."""
    for flag, alias in _aliases(parser, command).items():
        action = parser._option_string_actions[alias.ours]
        action.help = f"{action.help or ''} Alias: {flag}.".lstrip()


def respelt(parser: argparse.ArgumentParser, command: str, arguments: Sequence[str]) -> Respelt:
    """The arguments with our own flags. Every flag that means something else here is reported in one message."""
    own, aliases, waiting = parser._option_string_actions, _aliases(parser, command), deque(arguments)
    result: list[str] = []
    problems: list[str] = []
    names: dict[str, dict[str, None]] = {}  # for each setting, the names under which it was given
    while waiting and waiting[0] != "--":
        word = waiting.popleft()
        flag, (typed, equals, value) = hyphenated(word), word.partition("=")
        if not word.startswith("--"):
            result.append(word)
        elif flag in own:
            names.setdefault(own[flag].dest, {})[spelt(own[flag].dest)] = None
            result.append(flag + equals + value)
        elif (alias := aliases.get(flag)) and (ours := _translated(alias, value if equals else None, waiting)):
            names.setdefault(own[alias.ours].dest, {})[flag] = None
            result += ours
        elif flag in _ADVICE:
            problems.append(f"{typed} has no exact equivalent here. {_ADVICE[flag]}")
        else:
            result.append(word)
    problems += [
        f"{' and '.join(each)} are the same setting; give only one." for each in names.values() if len(each) > 1
    ]
    require(not problems, "\n  ".join(problems))
    return Respelt([*result, *waiting], any(name in aliases for each in names.values() for name in each))


def _translated(alias: Alias, value: str | None, waiting: deque[str]) -> list[str]:
    """Our arguments, or none if this value means something else. A value that is translated leaves `waiting`."""
    follows = value is None and bool(waiting) and not waiting[0].startswith("--")
    given = waiting[0] if follows else value
    if alias.translations:
        if follows:
            waiting.popleft()
        if alias.kind == "switch":
            given = "true" if given is None else _BOOLEANS.get(given.lower())
            require(given, f"{alias.theirs} takes True, False or no value.")
        return alias.translations.get(given or "", "").split()
    if alias.kind == "count" and given is not None:
        try:
            number = float(given)
        except ValueError:  # argparse reports it
            return [f"{alias.ours}={given}"]
        if follows:
            waiting.popleft()
        return [f"{alias.ours}={int(number)}"] if number >= 1 and number.is_integer() else []
    return [alias.ours if value is None else f"{alias.ours}={value}"]


def hint_for(parser: argparse.ArgumentParser, command: str, unknown: str) -> str:
    """What to add to the message about a flag that the command does not have."""
    flag, own = hyphenated(unknown), parser._option_string_actions
    if fields := [each for each in parser._actions if spelt(getattr(each, FIELD, "")) == flag]:
        return f" (the flag for that Python field is {fields[0].option_strings[0]})"
    if elsewhere := [each.ours for each in ALIASES if hyphenated(each.theirs) == flag]:
        return f" (it stands for {' or '.join(elsewhere)} in other commands)"
    close = difflib.get_close_matches(flag, [*own, *_aliases(parser, command)], 1, 0.75)
    return f" (did you mean {close[0]}?)" if close else ""
