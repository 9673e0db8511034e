"""Runs an experiment's script as it is written, with tiny models, a few steps and a part of its grid."""

import dataclasses
import math
import runpy
import sys
from pathlib import Path

import gptbert as gb

FOLDER = Path(__file__).parent.parent / "experiments"
STEPS = 4  # of a run that is no branch

pretrain, finetune, evaluate, load, sweep = gb.pretrain, gb.finetune, gb.evaluate, gb.load, gb.sweep


def tiny_start(settings):
    """The preset keeps all but its sizes. A released vocabulary becomes bytes."""
    if settings.arch is None:
        return {}
    config = gb.preset(settings.arch) if isinstance(settings.arch, str) else settings.arch
    own = {"lstm": {"cells": 24}, "elmo": {"cells": 12, "filters": (4, 4, 4), "word_bytes": 12}, "cove": {"width": 24}}
    sizes = {"layers": 2, "width": 16, "context": 128} | own.get(config.name.split("-")[0], {"heads": 2})
    if isinstance(settings.tokenizer, gb.Tokenizer):
        return {"arch": dataclasses.replace(config, **sizes, vocab_size=len(settings.tokenizer))}
    if settings.tokenizer == "wordpiece" or settings.branch_from or getattr(settings, "word_vectors", None):
        return {"arch": dataclasses.replace(config, **sizes, vocab_size=300)}
    return {"arch": dataclasses.replace(config, **sizes, vocab_size=259), "tokenizer": "bytes", "lowercase": None}


def shrink(monkeypatch, every_value=False):
    """A sweep gets one cell for each seed, or with `every_value` enough cells to use each value of each axis."""
    units, ends = {}, {}  # of each run: how many of its steps become one, and the step at which it now ends

    def few_steps(settings):
        out, trunk = (
            str(Path(settings.out).absolute()),
            settings.branch_from and str(Path(settings.branch_from).absolute()),
        )
        unit = units[out] = units[trunk] if trunk else settings.steps / STEPS
        ends[out] = max(math.ceil(settings.steps / unit), ends.get(trunk, 0) + 1)
        changes = {"steps": ends[out], "batch_size": 4, "seq_len": 32, "validation_tokens": 64}
        changes |= {"keep_steps": tuple(sorted({math.ceil(step / unit) for step in settings.keep_steps}))}
        for name in ("warmup", "decay_steps", "cooldown", "ramp_steps"):
            changes |= {name: math.ceil(value / unit)} if (value := getattr(settings, name)) else {}
        changes |= {"ramp_from": 1} if settings.ramp_from else {}
        changes |= {"holdout": 0.1} if settings.holdout else {}
        return pretrain(dataclasses.replace(settings, **changes | tiny_start(settings)))

    def few_examples(settings):
        changes = {"limit": 24, "batch_size": 8, "epochs": 1, "seq_len": 128 if type(settings.task) is gb.Span else 32}
        changes |= {"dev_limit": 8} if settings.dev else {}
        changes |= {"transfer_layers": 1} if settings.transfer_layers else {}
        return finetune(dataclasses.replace(settings, **changes | tiny_start(settings)))

    def at_a_kept_step(name, step=None):
        return load(name, step=step and math.ceil(step / units[str(Path(name).absolute())]))

    def diagonal(trial, grid, workers=1, **options):
        axes = {
            name: values if isinstance(values, dict) else {each: each for each in values}
            for name, values in grid.items()
        }
        turns = range(max(map(len, axes.values()), default=1)) if every_value else [-1]
        parts = ({name: dict([list(own.items())[turn % len(own)]]) for name, own in axes.items()} for turn in turns)
        return gb.Table(cells=tuple(cell for part in parts for cell in sweep(trial, part, **options).cells))

    monkeypatch.setattr(gb, "pretrain", few_steps)
    monkeypatch.setattr(gb, "finetune", few_examples)
    monkeypatch.setattr(gb, "evaluate", lambda settings: evaluate(dataclasses.replace(settings, limit=2)))
    monkeypatch.setattr(gb, "load", at_a_kept_step)
    monkeypatch.setattr(gb, "sweep", diagonal)


def run(monkeypatch, name, *flags):
    script = FOLDER / f"{name}.py"
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), *map(str, flags)])
    runpy.run_path(str(script), run_name="__main__")
