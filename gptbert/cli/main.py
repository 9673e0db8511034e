"""The `gptbert` command. It imports a command's module only when that command is asked for."""

import argparse
import contextlib
import difflib
import importlib
import importlib.metadata
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from gptbert.cli.flags import add_flags, take
from gptbert.errors import DivergedError, UsageError
from gptbert.store.files import finite_or_none

_CTRL_C, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE

# The module's function of the command's name adds the flags, and returns the function that acts on them.
_COMMANDS = {
    "demo": ("training", "Pretrain and fine-tune a tiny GPT and BERT, offline, in about three minutes."),
    "check": ("checking", "Check in a few minutes that training and inference are right on these devices."),
    "pretrain": ("training", "Pretrain on text, or resume the run in --out."),
    "finetune": ("training", "Fine-tune on labelled examples, or resume the run in --out."),
    "evaluate": ("evaluating", "Score a model on a fine-tuned task, a pretraining objective or a prompted benchmark."),
    "predict": ("evaluating", "Apply a fine-tuned model to texts or a file."),
    "generate": ("using", "Continue prompts."),
    "score": ("using", "Give the log-probability of texts."),
    "fill-mask": ("using", "Guess the token behind each [MASK]."),
    "embed": ("using", "Turn texts into vectors."),
    "export": ("using", "Write a model as transformers reads it."),
    "inspect": ("data", "Show one step's batch of a run, as the model sees it."),
    "prepare": ("data", "Build a pretraining run's vocabulary and token cache beforehand."),
    "plan": ("planning", "Say whether a pretraining run fits its devices, a TPU or a GPU, and what it costs."),
    "tokenizer": ("data", "Train a vocabulary."),
    "report": ("reporting", "Draw runs or a sweep as one HTML page."),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`.")


@contextlib.contextmanager
def _own_stdout() -> Iterator[None]:
    """A descriptor that `_all_to_stderr` leaves alone, for the commands that print their result as it comes."""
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
    """Whatever a library prints is not the result. Gloo prints from C++."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _add_trust_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("released models")
    group.add_argument("--allow-pickle", action="store_true", help="Read pytorch_model.bin's tensors, with PyTorch.")
    group.add_argument(
        "--ignore-option", action="append", metavar="NAME", help="An option in config.json that changes no result."
    )


def run(argv: Sequence[str]) -> None:
    listing = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in _COMMANDS.items())
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: gptbert COMMAND [--help] ...\n\nPretrain and fine-tune GPT and BERT in JAX.\n\n{listing}")
        return
    if argv[0] == "--version":
        print(f"gptbert {importlib.metadata.version('gptbert')}")
        return
    name, *rest = argv
    if name not in _COMMANDS:
        raise UsageError(f"There is no command {name!r}; choose from {', '.join(_COMMANDS)}.")
    from gptbert.console import working
    from gptbert.devices import hosts  # only now, since it imports JAX
    from gptbert.devices.connecting import Connection, connect
    from gptbert.hub.trust import trusting

    module, summary = _COMMANDS[name]
    parser = _Parser(
        f"gptbert {name}", "%(prog)s [options]", summary, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(arguments=rest)  # for commands whose flags depend on --task
    parser.add_argument("--json", action="store_true", default=False, help="Print the result as one JSON object.")
    act = getattr(importlib.import_module(f"gptbert.cli.{module}"), name.replace("-", "_"))(parser)
    add_flags(parser, "hosts and devices", Connection)
    if "--model" in parser._option_string_actions:
        _add_trust_flags(parser)
    namespace, unknown = parser.parse_known_intermixed_args(rest)
    if unknown:
        close = difflib.get_close_matches(unknown[0].split("=")[0], parser._option_string_actions, 1, 0.75)
        parser.error(f"{unknown[0]} is not understood" + (f" (did you mean {close[0]}?)" if close else ""))
    flags = vars(namespace)
    as_json = flags.pop("json")
    del flags["arguments"]
    with _all_to_stderr(), trusting(flags.pop("allow_pickle", False), flags.pop("ignore_option", ())):
        if connection := take(flags, Connection):
            connect(**connection)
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
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not know every script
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
        print("gptbert: Interrupted. Training goes on from its last checkpoint with the same command.", file=sys.stderr)
        sys.exit(_CTRL_C)
