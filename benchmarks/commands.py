"""Whole commands, from the interpreter's start to a saved model, with empty caches."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks.sides import Inputs, Row, Turns

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _timed(words: list[Any], metric: str, inputs: Inputs, turns: Turns, first_seed: int = 1) -> None:
    for seed in itertools.count(first_seed):
        folder = inputs.scratch / f"{os.getpid()}-{seed}"
        caches = {"GPTBERT_CACHE": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        command = [sys.executable, "-m", *map(str, [*words, "--seed", seed, "--out", folder / "out"])]
        turns.begin()
        printed = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True).stdout
        turns.end(1, json.loads(printed.splitlines()[-1])["metrics"][metric])


def our_mrpc(seed: int, inputs: Inputs, turns: Turns) -> None:
    files = ["--train", inputs.data / "mrpc/train.tsv", "--dev", inputs.data / "mrpc/dev.tsv"]
    recipe = "--optimizer adamw --eps 1e-8 --lr 5e-5 --validate-every 0 --checkpoint-every 0 --json"
    words = ["gptbert", "finetune", "--model", inputs.model(_MINILM), *files, *recipe.split()]
    _timed(words, "accuracy", inputs, turns, seed)


def peer_mrpc(seed: int, order: str, form: str, inputs: Inputs, turns: Turns) -> None:
    words = ["benchmarks.peer_mrpc", inputs.model(_MINILM), inputs.data / "mrpc", order, form]
    _timed(words, "accuracy", inputs, turns, seed)


def mrpc_row(order: str, seed: int, target: float | None) -> Row:
    """Ours always batches by length. The peer does so too, or keeps to its usual random batches."""
    forms = {form: partial(peer_mrpc, seed, order, form) for form in ("eager", "compiled")}
    return Row(
        work=f"MiniLM fine-tuned on MRPC; the peer's batches {order}",
        target=target,
        sides={"ours": partial(our_mrpc, seed), **forms},
        agree=lambda one, other: abs(one - other) < 0.04,  # two standard errors
        unit="s",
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
    work="Tiny Shakespeare to a held-out loss of 1.92",
    target=2,
    sides={"ours": our_shakespeare, **{form: partial(peer_shakespeare, form) for form in ("eager", "compiled")}},
    agree=lambda ours, theirs: ours <= 1.92 and theirs <= 1.94,
    unit="s",
    turns=1,
)
