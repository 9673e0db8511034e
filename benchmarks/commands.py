"""Whole commands that fine-tune BERT-Tiny on STS-B, from the interpreter's start to a saved model, with empty caches.

Both sides use AdamW, batches of 32 that are grouped by length, 10% warm-up and a linear decay.
"""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks.models import BERT_TINY
from benchmarks.sides import FORMS, Inputs, Row, Turns

EPOCHS, LR = 4, 3e-4

_SWEEP = """
import json, sys
import gptbert as gb

settings, workers, folder = json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[-1]


def trial(lr, seed, out):
    return gb.finetune(gb.Finetune(task=gb.Regress(), by_length=True, seed=seed, out=out, **settings | {"lr": lr}))


table = gb.sweep(trial, {"lr": [1e-4, 3e-4]}, seeds=3, out=folder, workers=workers)
print(json.dumps({"metrics": {"pearson": [cell.metrics["pearson"] for cell in table.cells]}}))
"""


def _timed(words: list[Any], inputs: Inputs, turns: Turns) -> None:
    for seed in itertools.count(1):
        folder = inputs.scratch / f"{os.getpid()}-{seed}"
        caches = {"GPTBERT_CACHE": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        own = ["--precision", inputs.precision, "--seed", seed, "--out", folder / "out"]
        command = [sys.executable, *map(str, words + own)]
        turns.begin()
        printed = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True).stdout
        turns.end(1, json.loads(printed.splitlines()[-1])["metrics"]["pearson"])


def _our_settings(inputs: Inputs) -> dict[str, Any]:
    """Like the peer, it validates and saves only at the end."""
    files = {name: str(inputs.data / f"stsb/{name}.tsv") for name in ("train", "dev")}
    optimizer = {"optimizer": "adamw", "eps": 1e-8, "lr": LR, "epochs": EPOCHS}
    return {"model": inputs.model(BERT_TINY), **files, **optimizer, "validate_every": 0, "checkpoint_every": 0}


def our_finetuning(inputs: Inputs, turns: Turns) -> None:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _our_settings(inputs).items()]
    _timed(["-m", "gptbert", "finetune", "--task", "regress", "--by-length", *flags, "--json"], inputs, turns)


def peer_finetuning(form: str, inputs: Inputs, turns: Turns) -> None:
    _timed(["-m", "benchmarks.peer_finetuning", inputs.model(BERT_TINY), inputs.data, form], inputs, turns)


def our_sweep(workers: int, inputs: Inputs, turns: Turns) -> None:
    _timed(["-c", _SWEEP, json.dumps(_our_settings(inputs) | {"epochs": 2}), workers], inputs, turns)


def _download(inputs: Inputs) -> None:
    """So that neither side's time holds it."""
    import gptbert as gb

    gb.load(inputs.model(BERT_TINY))


FINETUNING = Row(
    work=f"BERT-Tiny on STS-B, {EPOCHS} epochs, whole command",
    target=1.2,
    sides={"ours": our_finetuning, **{form: partial(peer_finetuning, form) for form in FORMS}},
    agree=lambda one, other, exact: abs(one - other) < 0.04,
    prepare=_download,
    unit="s",
    turns=1,
)
SWEEP = Row(
    work="A sweep of six such cells of 2 epochs, with a worker for each core",
    target=1.3,
    sides={"ours": partial(our_sweep, min(6, os.cpu_count() or 1)), "one at a time": partial(our_sweep, 1)},
    agree=lambda one, other, exact: max(abs(a - b) for a, b in zip(one, other, strict=True)) < 1e-3,
    prepare=_download,
    mixed_precision=False,
    unit="s",
    turns=1,
)
