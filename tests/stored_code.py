"""Runs and a sweep with a user's own code, as stored/own-code-N holds them. Their fingerprints cover this file, so
what it does must never change. `python tests/stored_code.py tests/stored/own-code-N` writes such a folder.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import gptbert as gb

GAIN = 0.5
TEXT = [{"text": f"the {animal} ran {n}", "label": animal} for n in range(4) for animal in ("dog", "fox")]
SIZES = {"layers": 1, "width": 4, "heads": 1, "mlp_width": 4, "context": 16}


class Scaled(nn.Module):
    config: gb.Config

    @nn.compact
    def __call__(self, x, context):
        return x + GAIN * gb.nn.Attention(self.config, name="attention")(x, context)


class Every:
    def __init__(self, size):
        self._size = size

    def __call__(self, tokens, words):
        return np.broadcast_to(np.arange(tokens.shape[1]) // self._size, tokens.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Doubled(gb.Classify):
    factor: float = 2.0

    def terms(self, logits, batch):
        losses, real = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]), batch["lengths"] > 0
        return {"label_loss": gb.Term(self.factor * jnp.sum(losses * real), real.sum())}


BASE = gb.Finetune(arch=gb.preset("bert-tiny", **SIZES), tokenizer="bytes", train=TEXT, dev=TEXT, epochs=1)


def pretraining(out, **changes):
    """The first release chose this run's hyperparameters by its name: Muon among them."""
    arch = gb.preset("bert-tiny", name="bert-modern-v2", block=Scaled, vocab_size=259, **SIZES)
    options = {"tokenizer": "bytes", "steps": 4, "holdout": 0, "log_every": 1}
    objective = gb.Masked(unit=Every(2), sentence_task="none")
    return gb.Pretrain(arch=arch, data="text.txt", objective=objective, out=out, **options | changes)


def trial(task, seed, out):
    return gb.finetune(dataclasses.replace(BASE, task=task, seed=seed, out=out))


def sweep():
    return gb.sweep(trial, {"task": {"doubled": Doubled()}}, seeds=1, out="sweep", keep_checkpoints=False)


def stop(model, step):
    raise KeyError


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    Path("text.txt").write_text("the lazy dog walked to the river. " * 20)
    whole = gb.pretrain(pretraining("whole"))
    with contextlib.suppress(KeyError):
        gb.pretrain(pretraining("run", checkpoint_every=2, callback=stop, callback_every=3))
    losses = [json.loads(line)["loss"] for line in Path("whole/metrics.jsonl").read_text().splitlines()]
    Path("expected.json").write_text(json.dumps({"losses": losses, "metrics": sweep().cells[0].metrics}) + "\n")
    for folder in [Path("whole"), *Path().glob("[rs]*/**/tensorboard")]:
        shutil.rmtree(folder)
    for lock in list(Path().rglob(".*")):
        lock.unlink()
    for mark in Path().rglob("commit_success.txt"):  # Orbax writes the folder's path there, and reads only its name
        mark.write_text("")
    for record in Path().rglob("run.json"):  # it names the working directory
        record.write_text(record.read_text().replace(os.getcwd(), "/stored"))
