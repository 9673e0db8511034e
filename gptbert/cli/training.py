"""The commands that train."""

import argparse
import dataclasses
import statistics
from pathlib import Path
from typing import Any

from gptbert import saved
from gptbert.builtin import OBJECTIVES, TASKS
from gptbert.cli.flags import Action, Flags, add_flags, add_task_flags, flag_options, spelt, take
from gptbert.cli.opening import with_opened_model
from gptbert.cli.printing import score_lines, visible
from gptbert.errors import require
from gptbert.model import as_model
from gptbert.nn.config import Config
from gptbert.presets import PRESETS, preset, usual_masking
from gptbert.recipes import finetuning, inheriting, pretraining
from gptbert.runs.folder import RunFolder
from gptbert.tasks.parts import CHANGEABLE
from gptbert.train.earlier import Earlier, earlier_run, trunk_folder
from gptbert.train.result import Result
from gptbert.train.settings import Finetune, Pretrain
from gptbert.train.start import as_begun


def add_pretraining_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the run (in Python, gptbert.Pretrain)", Pretrain)
    parser.add_argument(
        "--objective",
        choices=OBJECTIVES,
        help="The pretraining objective. [masked language modelling (MLM) for BERT, causal for GPT]",
    )
    for name, objective in OBJECTIVES.items():
        own = [flag for flag in flag_options(objective) if spelt(flag) not in parser._option_string_actions]
        add_flags(parser, f"--objective {name} (in Python, {objective.__name__})", objective, own)
    _add_architecture_flags(parser)


def pretraining_settings(flags: Flags) -> Pretrain:
    settings, named = _with_architecture(flags, Pretrain), flags.pop("objective", None)
    if flags or named:
        usual = _usual_objective(settings)
        if flags.get("sentence_task", "none") != "none":  # pairs are not packed, whatever the preset does
            flags.setdefault("isolate_documents", False)
        name = named or next(name for name, cls in OBJECTIVES.items() if cls is type(usual))
        base: Any = usual if type(usual) is OBJECTIVES[name] else OBJECTIVES[name]()
        settings["objective"] = dataclasses.replace(base, **take(flags, OBJECTIVES[name]))
        require(not flags, f"{', '.join(map(spelt, flags))}: no effect with the {name} objective; leave it out.")
    return Pretrain(**settings)


def _usual_objective(settings: dict[str, Any]) -> Any:
    """The one that the objective's flags change: the trunk's, or else the model's."""
    given, trunk = Pretrain(**settings), _trunk(settings)
    config = settings.get("arch") or (_config_of(trunk) if trunk else as_model(settings["model"]).config)
    earlier = Earlier(trunk, RunFolder(trunk).spec(), 0, is_trunk=True) if trunk else None
    usual: Any = inheriting.objective(given, config, earlier)
    if not trunk and "arch" in settings and (own := earlier_run(given)) and as_begun(config, own) != config:
        # The preset has changed since the run began, so its masking is not the run's either.
        names = usual_masking(config).keys() & own.spec.task.keys() & vars(usual).keys()
        return dataclasses.replace(usual, **{name: own.spec.task[name] for name in names})
    return usual


def _trunk(settings: dict[str, Any]) -> Path | None:
    return trunk_folder(settings["branch_from"], settings.get("out")) if "branch_from" in settings else None


def _config_of(run: Path) -> Config:
    return saved.without_weights(run / "model", dict.fromkeys(("config", "block", "backbone", "task"))).config


def _add_architecture_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(
        parser, "changes to --arch or --model (in Python, gptbert.preset or Model.with_config)", Config, defaults=False
    )
    parser.epilog = f"Presets for --arch: {', '.join(PRESETS)}. {parser.epilog or ''}"


def _with_architecture(flags: Flags, cls: type) -> dict[str, Any]:
    settings, changes = take(flags, cls), take(flags, Config)
    if "arch" in settings:
        return settings | {"arch": preset(settings["arch"], **changes)}
    if changes and (trunk := _trunk(settings)):
        config, began = _config_of(trunk), RunFolder(trunk).record()["attempts"][-1]["settings"]
        require(
            (began.get("branch_from") or settings.get("model") in (None, began.get("model")))
            and changes.get("vocab_size") in (None, config.vocab_size),
            "A branch goes on with its trunk's weights and vocabulary; leave --model and --vocab-size out.",
        )
        return settings | {"model": None, "arch": dataclasses.replace(config, **changes)}
    fixed = [name for name in changes if name not in CHANGEABLE or "model" not in settings]
    require(not fixed, f"{', '.join(map(spelt, fixed))}: only an --arch can change this; a --model keeps its weights.")
    return with_opened_model(settings, **changes)


def _report(result: Result) -> tuple[dict[str, Any], str]:
    lines = score_lines(result)
    if result.skipped_steps:
        lines.append(f"Steps skipped because the loss or the gradients were not finite: {result.skipped_steps}")
    return result.summary(), "\n".join([*lines, f"The model of step {result.model_step} is in {result.out}."])


def pretrain(parser: argparse.ArgumentParser) -> Action:
    add_pretraining_flags(parser)
    return lambda flags: _report(pretraining.pretrain(pretraining_settings(flags)))


def add_finetuning_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the run (in Python, gptbert.Finetune)", Finetune)
    add_task_flags(parser, TASKS, "classify")
    _add_architecture_flags(parser)


def finetuning_settings(flags: Flags) -> Finetune:
    task = TASKS[flags["task"]]
    return Finetune(task=task(**take(flags, task)), **_with_architecture(flags, Finetune))


def finetune(parser: argparse.ArgumentParser) -> Action:
    add_finetuning_flags(parser)
    return lambda flags: _report(finetuning.finetune(finetuning_settings(flags)))


def _spread(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"


def demo(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("--out", default="runs/demo", help="The folder for the runs. [runs/demo]")
    parser.add_argument("--data", help="Train on your own text instead of Python's documentation.")
    parser.add_argument("--effort", type=float, help="Multiply the number of training steps by this factor. [1]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        from gptbert.demo.tour import run_demo

        found = run_demo(**flags)
        guesses = ", ".join(f"{visible(guess['token'])} ({guess['probability']:.0%})" for guess in found["filled"])
        lines = [
            f"GPT continues   {found['prompt']} |{found['continuation']}",
            f"BERT fills      {found['masked']} -> {guesses}",
            f"\nIs a snippet written forward or backward? Accuracy on {found['count']} held-out snippets, 3 seeds:",
            f"{'':6}{'pretrained':>16}{'not pretrained':>18}",
            *(
                f"{name.upper():6}{_spread(row['pretrained']):>16}{_spread(row['fresh']):>18}"
                for name, row in found["accuracy_by_seed"].items()
            ),
            f"The majority-class baseline is {found['majority']:.3f}.",
            f"The runs are in {found['out']}, and their curves are in {found['report']}.",
        ]
        return found, "\n".join(lines)

    return act
