"""The commands that train."""

import argparse
from typing import Any

from gptbert.cli.flags import Action, Flags, add_flags, spelt, take
from gptbert.errors import require
from gptbert.model import load
from gptbert.nn.config import Config
from gptbert.nn.presets import PRESETS, preset
from gptbert.tasks.causal import Causal
from gptbert.tasks.classify import Classify
from gptbert.tasks.masked import Masked
from gptbert.training import finetuning, pretraining
from gptbert.training.job import Result
from gptbert.training.logs import finite_or_none
from gptbert.training.settings import Finetune, Pretrain

_OBJECTIVES: dict[str, type] = {"causal": Causal, "masked": Masked}
_TASKS: dict[str, type] = {"classify": Classify}


def add_pretraining_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the run", Pretrain)
    parser.add_argument("--objective", choices=_OBJECTIVES, help="By default masked for BERT and causal for GPT.")
    for name, objective in _OBJECTIVES.items():
        add_flags(parser, f"--objective {name}", objective)
    _add_architecture_flags(parser)


def pretraining_settings(flags: Flags) -> Pretrain:
    settings, named = _with_architecture(flags, Pretrain), flags.pop("objective", None)
    if flags or named:
        name = named or ("masked" if _attention(settings) == "bidirectional" else "causal")
        settings["objective"] = _OBJECTIVES[name](**take(flags, _OBJECTIVES[name]))
        require(not flags, f"{', '.join(map(spelt, flags))}: no effect with the {name} objective; leave it out.")
    return Pretrain(**settings)


def _attention(settings: dict[str, Any]) -> str | None:
    if "model" in settings:
        return load(settings["model"]).config.attention
    return settings["arch"].attention if "arch" in settings else None


def _add_architecture_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "changes to --arch", Config, defaults=False)
    parser.epilog = f"Architectures: {', '.join(PRESETS)}."


def _with_architecture(flags: Flags, cls: type) -> dict[str, Any]:
    settings, changes = take(flags, cls), take(flags, Config)
    require("arch" in settings or not changes, f"{', '.join(map(spelt, changes))}: only an --arch can be changed.")
    return settings | ({"arch": preset(settings["arch"], **changes)} if "arch" in settings else {})


def _report(result: Result) -> tuple[dict[str, Any], str]:
    lines = [f"{name}: {value:.4f}" for name, value in result.metrics.items()] + [f"({result.protocol})"]
    if result.skipped_steps:
        lines.append(f"Steps skipped as not finite: {result.skipped_steps}")
    return finite_or_none(result.summary()), "\n".join([*lines, f"The model of step {result.step} is in {result.out}."])


def pretrain(parser: argparse.ArgumentParser) -> Action:
    add_pretraining_flags(parser)
    return lambda flags: _report(pretraining.pretrain(pretraining_settings(flags)))


def finetune(parser: argparse.ArgumentParser) -> Action:
    add_flags(parser, "the run", Finetune)
    parser.add_argument("--task", choices=_TASKS, default="classify", help="[classify]")
    for name, task in _TASKS.items():
        add_flags(parser, f"--task {name}", task)
    _add_architecture_flags(parser)

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        task = _TASKS[flags["task"]]
        return _report(
            finetuning.finetune(Finetune(task=task(**take(flags, task)), **_with_architecture(flags, Finetune)))
        )

    return act


def demo(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("--out", default="runs/demo", help="Where the runs are left. [runs/demo]")
    parser.add_argument("--data", help="Your own text, in place of Python's documentation.")
    parser.add_argument("--effort", type=float, help="Multiplies the number of steps. [1]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        from gptbert.demo.tour import run_demo

        found = run_demo(**flags)
        guesses = ", ".join(f"{guess['token']} ({guess['probability']:.0%})" for guess in found["filled"])
        lines = [
            f"GPT continues   {found['prompt']} |{found['continuation']}",
            f"BERT fills      {found['masked']} -> {guesses}",
            f"\nWhich of {len(found['labels'])} sources is a text from? Accuracy on {found['count']} held-out texts:",
            f"{'':6}{'pretrained':>12}{'not pretrained':>16}",
            *(
                f"{name.upper():6}{row['pretrained']:>12.3f}{row['fresh']:>16.3f}"
                for name, row in found["accuracy"].items()
            ),
            f"Always naming the commonest source gives {found['majority']:.3f}. The runs are in {found['out']}.",
        ]
        return found, "\n".join(lines)

    return act
