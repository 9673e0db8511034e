"""The flags that say how --model is opened: which checkpoint, with whose code, and what the user vouches for."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from gptbert import saved
from gptbert.cli import user_code
from gptbert.cli.flags import Flags, flag_options, spelt
from gptbert.errors import require
from gptbert.hub.trust import trusting
from gptbert.model import Model, load
from gptbert.nn.config import Config
from gptbert.store.files import as_path
from gptbert.store.released import at_revision
from gptbert.tasks.parts import CHANGEABLE


class _Opening(NamedTuple):
    step: int | None = None
    code: dict[str, Any] = {}  # noqa: RUF012 - never changed
    changes: dict[str, Any] = {}  # noqa: RUF012 - never changed


_NO_FLAGS = _Opening()
_opening = ContextVar("opening", default=_NO_FLAGS)


def add_opening_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("opening --model (in Python, gptbert.load)")
    group.add_argument(
        *["--step"] * ("--step" not in parser._option_string_actions),  # in `inspect`, --step chooses the batch
        "--model-step",
        dest="model_step",
        type=int,
        metavar="N",
        help="Open the run's checkpoint of this step instead of its final model. In Python: step.",
    )
    group.add_argument(
        "--revision",
        metavar="NAME",
        help="A branch, tag or commit of a model on the hub; or give --model NAME@REVISION.",
    )
    group.add_argument(
        "--code",
        metavar="FILE",
        help="Import this Python file, which defines your own classes that the model was trained with. "
        "In Python: block, backbone, task and config.",
    )
    group.add_argument(
        "--allow-changed-code",
        action="store_true",
        help="Accept a --code file that was edited after training, if you know that the results stay the same.",
    )
    group.add_argument(
        "--allow-pickle",
        action="store_true",
        help="Read the tensors in pytorch_model.bin, with PyTorch. In Python: set GPTBERT_ALLOW_PICKLE=1.",
    )
    group.add_argument(
        "--ignore-option",
        action="append",
        metavar="NAME",
        help="Ignore an unknown option in config.json, or a layer, that changes no result. In Python: ignore.",
    )
    if "--arch" not in parser._option_string_actions:  # the commands that train have all of Config's flags
        group = parser.add_argument_group("changes to --model (in Python, Model.with_config)")
        for name, options in flag_options(Config, CHANGEABLE, defaults=False).items():
            # In `score` and `embed`, --context and --attention mean something else.
            flag = spelt(f"model_{name}" if spelt(name) in parser._option_string_actions else name)
            group.add_argument(flag, dest=f"model_{name}", **options)


@contextmanager
def opening(command: str, flags: Flags) -> Iterator[None]:
    """Removes those flags from `flags`, and applies them to the model that the command opens."""
    if revision := flags.pop("revision", None):
        require(flags.get("model"), "--revision chooses a version of --model; give one, or leave --revision out.")
        flags["model"] = at_revision(flags["model"], revision)
    step, file, name = flags.pop("model_step", None), flags.pop("code", None), flags.get("model")
    require(
        not flags.get("branch_from") or step in (None, flags.get("branch_step")),
        "--step chooses a checkpoint of --model; a branch starts from that of --branch-step.",
    )
    require(  # one missing letter must not silently give the default number of steps
        step is None or command != "pretrain" or flags.keys() & {"steps", "tokens"},
        "--step chooses a checkpoint of --model, and --steps the length of training; give --steps or --tokens.",
    )
    require(name or step is None, "--step chooses a checkpoint of --model; give --model RUN, or leave --step out.")
    require(name or file is None, "--code opens a --model that was trained with your code; give one, or leave it out.")
    require(
        step is None or (as_path(str(name)) / "run.json").exists(),
        f"{name} is not a run's folder, so it has no checkpoints; give the run's folder, or leave --step out.",
    )
    allowed = {"allow_changed_code": True} if flags.pop("allow_changed_code", False) else {}
    require(file or not allowed, "--allow-changed-code has no effect without --code; leave it out.")
    changes = {each: flags.pop(f"model_{each}") for each in CHANGEABLE if f"model_{each}" in flags}
    with ExitStack() as stack:
        stack.enter_context(trusting(flags.pop("allow_pickle", False), flags.pop("ignore_option", ())))
        code = {}
        if file is not None:
            wanted = saved.user_code_of(as_path(str(name)))
            require(wanted, f"{name} is not a run or a saved model that needs code of your own; leave --code out.")
            code = user_code.load_arguments(stack.enter_context(user_code.imported(file)), wanted)
        stack.callback(_opening.reset, _opening.set(_Opening(step, code | allowed, changes)))
        yield


def chosen_step() -> int | None:
    return _opening.get().step


def own_code() -> dict[str, Any]:
    return _opening.get().code


def chosen_changes() -> dict[str, Any]:
    return _opening.get().changes


def open_model(name: str, **computing: Any) -> Model:
    step, code, changes = _opening.get()
    return load(name, step=step, **code, **computing).with_config(**changes)


def with_opened_model(settings: dict[str, Any], mesh: str | None = None, **changes: Any) -> dict[str, Any]:
    """Settings can only name a final model that needs no code and no changes, so any other model is opened here."""
    if _opening.get() == _NO_FLAGS and not changes:
        return settings
    name, step = settings["model"], chosen_step()

    class Opened(Model):
        def __str__(self) -> str:  # a new run records this as the model that it started from
            return name if step is None else f"{name.rstrip('/')} (step {step})"

    return settings | {"model": Opened(**vars(open_model(name, mesh=mesh).with_config(**changes)))}
