"""The `gptbert` command. It imports a command's module only when that command is asked for."""

import argparse
import contextlib
import importlib
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from gptbert import __version__
from gptbert.cli.flags import Action, add_flags, take
from gptbert.cli.spellings import hint_for, respelt, show_aliases
from gptbert.errors import DivergedError, UsageError
from gptbert.store.files import finite_or_none

_CTRL_C, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE

# The module's function of the command's name adds the flags, and returns the function that acts on them.
_COMMANDS = {
    "demo": ("training", "Pretrain and fine-tune a tiny GPT and BERT, offline, in about three minutes."),
    "check": ("checking", "Check that training and inference are correct on these devices, in a few minutes."),
    "pretrain": ("training", "Pretrain on text, continue pretraining a --model, or resume the run in --out."),
    "finetune": ("training", "Fine-tune on labelled examples, or resume the run in --out."),
    "evaluate": ("evaluating", "Evaluate a model on a fine-tuned task, a pretraining objective or a benchmark."),
    "predict": ("evaluating", "Make predictions for texts or a file with a fine-tuned model."),
    "generate": ("using", "Generate text from prompts."),
    "score": ("using", "Compute the log-probability of texts."),
    "fill-mask": ("using", "Predict the token for each [MASK]."),
    "embed": ("using", "Compute embeddings of texts."),
    "export": ("using", "Save a model in the format of transformers, with a model card."),
    "inspect": ("data", "Show the batch of one training step, as the model sees it."),
    "prepare": ("data", "Build the vocabulary and tokenize the data before a pretraining run."),
    "plan": ("planning", "Estimate the memory and the time that a pretraining run needs on TPUs or GPUs."),
    "tokenizer": ("data", "Train a tokenizer."),
    "report": ("reporting", "Plot runs or a sweep on one HTML page."),
}
_NAMES = (
    "Defaults are shown in [brackets]. A flag may be written with hyphens or underscores. "
    "Its name in Python is the same, with underscores, unless its help gives another."
)
_OTHER_DEFAULTS = (
    "Settings that you left out have gptbert's defaults, which differ from those of transformers. "
    "Check --optimizer, --batch-size, --warmup, --weight-decay and --seed."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`.")


@contextlib.contextmanager
def _own_stdout() -> Iterator[None]:
    """A file descriptor that `_all_to_stderr` does not redirect, for the commands that stream their result."""
    if (usual := sys.__stdout__) is None or sys.stdout is not usual:
        yield
        return
    usual.flush()
    with (
        open(os.dup(1), "w", encoding=usual.encoding, errors="backslashreplace") as stream,
        contextlib.redirect_stdout(stream),
    ):
        yield


@contextlib.contextmanager
def _all_to_stderr() -> Iterator[None]:
    """Keeps the output of libraries out of the result. Gloo prints from C++, so the descriptor is redirected too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def build_parser(name: str, arguments: Sequence[str]) -> tuple[argparse.ArgumentParser, Action]:
    """A command's flags, which may depend on its `arguments`, and the function that acts on them."""
    from gptbert.cli.opening import add_opening_flags  # only now, since it imports JAX
    from gptbert.devices.connecting import Connection

    module, summary = _COMMANDS[name]
    parser = _Parser(
        f"gptbert {name}",
        "%(prog)s [options]",
        summary,
        _NAMES,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(arguments=arguments)  # for commands whose flags depend on --task
    parser.add_argument("--json", action="store_true", default=False, help="Print the result as one JSON object.")
    act = getattr(importlib.import_module(f"gptbert.cli.{module}"), name.replace("-", "_"))(parser)
    add_flags(parser, "hosts and devices (in Python, gptbert.connect)", Connection)
    if "--model" in parser._option_string_actions:
        add_opening_flags(parser)
    show_aliases(parser, _flags_of(name, parser))
    return parser, act


def _flags_of(name: str, parser: argparse.ArgumentParser) -> str:
    """The command whose flags this one takes."""
    if name != "inspect":
        return name
    return "finetune" if "--train" in parser._option_string_actions else "pretrain"


def run(argv: Sequence[str]) -> None:
    listing = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in _COMMANDS.items())
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: gptbert COMMAND [--help] ...\n\nPretrain and fine-tune GPT and BERT in JAX.\n\n{listing}")
        return
    if argv[0] == "--version":
        print(f"gptbert {__version__}")
        return
    name, *rest = argv
    if name not in _COMMANDS:
        raise UsageError(f"There is no command {name!r}; choose from {', '.join(_COMMANDS)}.")
    from gptbert.cli.opening import opening  # only now, since these import JAX
    from gptbert.console import note, working
    from gptbert.devices import hosts
    from gptbert.devices.connecting import Connection, connect

    parser, act = build_parser(name, rest)
    arguments, has_aliases = respelt(parser, _flags_of(name, parser), rest)
    namespace, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        parser.error(f"{unknown[0]} is not understood{hint_for(parser, _flags_of(name, parser), unknown[0])}")
    flags = vars(namespace)
    as_json = flags.pop("json")
    del flags["arguments"]
    with _all_to_stderr(), contextlib.ExitStack() as stack:
        if connection := take(flags, Connection):
            connect(**connection)
        stack.enter_context(opening(name, flags))  # after connecting, since the user's code may start JAX
        if has_aliases and name in ("pretrain", "finetune"):
            note(_OTHER_DEFAULTS)
        try:
            with working(f"Running {name}"):
                result, text = act(flags)
        except KeyboardInterrupt:
            if hosts.count() == 1:  # several hosts leave together
                hosts.leave_at_exit(_CTRL_C)
            raise
    print(json.dumps(finite_or_none(result), allow_nan=False) if as_json else text)
    if result.get("passed") is False:
        sys.exit(1)


def _unraisable(problem: Any, usual: Any = sys.unraisablehook) -> None:
    """After one failed read or write, TensorStore's others each print a traceback that hides the message."""
    if str(problem.exc_value) != "Event loop is closed":
        usual(problem)


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not support every character
    sys.unraisablehook = _unraisable
    try:
        with _own_stdout():
            run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        sys.exit(_CLOSED_PIPE)
    except (UsageError, DivergedError, OSError) as error:
        print(f"gptbert: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        print(
            "gptbert: Interrupted. Run the same command to resume training from its last checkpoint.", file=sys.stderr
        )
        sys.exit(_CTRL_C)
