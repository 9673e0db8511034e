"""Whole commands, from the interpreter's start to a saved model, with empty caches."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks.recipes import RECIPES
from benchmarks.sides import FORMS, Inputs, Row, Turns


def _timed(words: list[Any], metric: str, inputs: Inputs, turns: Turns) -> None:
    for seed in itertools.count(1):
        folder = inputs.scratch / f"{os.getpid()}-{seed}"
        caches = {"GPTBERT_CACHE": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        own = ["--precision", inputs.precision, "--seed", seed, "--out", folder / "out"]
        command = [sys.executable, "-m", *map(str, words + own)]
        turns.begin()
        printed = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True).stdout
        turns.end(1, json.loads(printed.splitlines()[-1])["metrics"][metric])


def _our_settings(task: str, inputs: Inputs) -> dict[str, Any]:
    """Like the peer, it validates and saves only at the end."""
    recipe, files = RECIPES[task], {name: inputs.data / task / f"{name}.tsv" for name in ("train", "dev")}
    optimizer = {"optimizer": "adamw", "eps": 1e-8, "lr": recipe.lr, "epochs": recipe.epochs}
    return {"model": inputs.model(recipe.model), **files, **optimizer, "validate_every": 0, "checkpoint_every": 0}


def our_finetuning(task: str, inputs: Inputs, turns: Turns) -> None:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _our_settings(task, inputs).items()]
    flags += ["--by-length"]  # as the peer's batches are
    _timed(["gptbert", "finetune", "--task", RECIPES[task].task, *flags, "--json"], RECIPES[task].metric, inputs, turns)


def peer_finetuning(task: str, form: str, inputs: Inputs, turns: Turns) -> None:
    words = ["benchmarks.peer_finetuning", task, inputs.model(RECIPES[task].model), inputs.data, form]
    _timed(words, RECIPES[task].metric, inputs, turns)


def _download(task: str, inputs: Inputs) -> None:
    """So that neither side's time holds it."""
    import gptbert as gb

    gb.load(inputs.model(RECIPES[task].model))


def _like_scores(one: float, other: float, exact: bool) -> bool:
    return abs(one - other) < 0.04  # two standard errors on MRPC


def finetuning_row(task: str, target: float) -> Row:
    return Row(
        work=f"{RECIPES[task].title}, {RECIPES[task].epochs} epochs, whole command",
        target=target,
        sides={"ours": partial(our_finetuning, task), **{form: partial(peer_finetuning, task, form) for form in FORMS}},
        agree=_like_scores,
        prepare=partial(_download, task),
        unit="s",
        turns=1,
    )


def our_seeds(inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    for seed in itertools.count(1):
        own = {"precision": inputs.precision, "seed": seed, "out": inputs.scratch / f"ours-{seed}", "by_length": True}
        turns.end(
            1, gb.finetune(gb.Finetune(task=gb.Regress(), **_our_settings("stsb", inputs), **own)).metrics["pearson"]
        )


def peer_seeds(form: str, inputs: Inputs, turns: Turns) -> None:
    from benchmarks.peer_finetuning import finetune, read

    name = inputs.model(RECIPES["stsb"].model)
    pairs = read("stsb", name, inputs.data)
    for seed in itertools.count(1):
        turns.end(1, finetune("stsb", name, pairs, form, inputs.precision, seed, inputs.scratch / f"{form}-{seed}"))


LATER_SEEDS = Row(
    work="The same for a second seed, in the same process",
    target=2,
    sides={"ours": our_seeds, **{form: partial(peer_seeds, form) for form in FORMS}},
    agree=_like_scores,
    unit="later s",
    turns=1,
)


def our_shakespeare(inputs: Inputs, turns: Turns) -> None:
    size = "--arch gpt-modern-tiny --layers 4 --width 128 --heads 4 --context 64 --tokenizer bytes"
    recipe = "--holdout 0.1 --steps 280 --batch-size 12 --validate-every 0 --checkpoint-every 0 --json"
    data = inputs.data / "tinyshakespeare/input.txt"
    _timed(["gptbert", "pretrain", "--data", data, *size.split(), *recipe.split()], "loss", inputs, turns)


def peer_shakespeare(form: str, inputs: Inputs, turns: Turns) -> None:
    _timed(["benchmarks.peer_shakespeare", inputs.data / "tinyshakespeare/input.txt", form], "loss", inputs, turns)


SHAKESPEARE = Row(
    work="Tiny Shakespeare to a held-out loss of 1.92, whole command; compares recipes",
    target=3,
    sides={"ours": our_shakespeare, **{form: partial(peer_shakespeare, form) for form in FORMS}},
    agree=lambda ours, theirs, exact: ours <= 1.92 and theirs <= 1.94,
    unit="s",
    turns=1,
)
