"""Writes what users store, in today's formats, for test_stored.py: `python tests/freeze.py tests/stored/N`.

Run it once for each new format version. A folder that has been released never changes.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import texts
import tiny

import gptbert as gb
from gptbert.text.tokenizer import with_usage
from gptbert.text.usage import Frame, Usage

QUESTION = {"question": "who walked", "context": "the dog walked", "answers": {"text": ["dog"], "answer_start": [4]}}
TAGS = gb.Tag(head_kind="bilstm", lstm_width=2, head_layers=(0, 1), combine="mix")
# A family, a vocabulary, a task, its examples and an input.
MODELS = {
    "classify": ("gpt", "bpe", gb.Classify(), [("a dog", "dog"), ("the fox", "fox")], "the lazy dog"),
    "regress": ("lstm", "bytes", gb.Regress(), [("a", "b", 1.5), ("c", "d", 0)], ("a dog", "a fox")),
    "span": ("bert", "sentencepiece", gb.Span(overlap=4), [QUESTION], ("who", "the lazy dog")),
    "tag": ("elmo", "wordpiece", TAGS, [(["a", "dog"], ["O", "B-PET"])], "the remarkable dog"),
    "translate": ("cove", "wordpiece", gb.Translate(), [("a dog", "the fox"), ("the river", "a garden")], "a dog"),
}
# From format 3 on: a tokenizer with a usage of its own, and labels that are standardised.
USAGE = Usage(truncation_side="left", frame=Frame((257,), (256, 256), (256,), 0), bos=257, stops=(258,))
AGES = ("bert", "bytes", gb.Regress(), [("a", 30), ("c", 12)], "a dog, and then the fox by the river bank")


def run_settings(out, **changes):
    arch = gb.preset("bert-tiny", layers=1, width=8, heads=2, mlp_width=8, context=16, vocab_size=100)
    shape = {"steps": 4, "batch_size": 4, "seq_len": 16, "dropout": 0.1, "lr": 0.05, "holdout": 0.2}
    return gb.Pretrain(arch=arch, data="text", objective=gb.Masked(unit="word"), out=out, **shape | changes)


def stop(model, step):
    raise KeyError


def freeze(scratch):
    texts.write_documents(Path("text"), 3, 12)
    whole = gb.pretrain(run_settings(scratch / "whole", cache="cache", log_every=1))
    with contextlib.suppress(KeyError):
        gb.pretrain(
            run_settings("run", cache="cache", log_every=1, checkpoint_every=2, callback=stop, callback_every=3)
        )
    expected = {"losses": tiny.losses(whole.out), "metrics": whole.metrics, "predictions": {}}
    shutil.move(next(Path("cache/tokens").iterdir()), "tokens")
    for folder in ("cache", "run/tensorboard"):  # the second's files are named for the machine
        shutil.rmtree(folder)

    for name, (family, kind, task, train, given) in (MODELS | {"ages": AGES}).items():
        size = {"bpe": 300, "sentencepiece": 310, "wordpiece": 100}.get(kind)
        tokenizer = gb.train_tokenizer("text", kind, size, lowercase=False) if size else gb.load_tokenizer(kind)
        tokenizer = with_usage(tokenizer, USAGE) if name == "ages" else tokenizer
        start = tiny.random_model(family, tokenizer, layers=1, width=6 if family == "cove" else 4)
        settings = gb.Finetune(model=start, task=task, train=train, lr=0.1, epochs=20, seq_len=32, out=scratch / name)
        (model := gb.finetune(dataclasses.replace(settings, validate_every=0)).model).save(f"models/{name}")
        expected["predictions"][name] = {"input": given, "output": model.predict([given])[0]}
    gb.sweep(lambda size, seed, out: {"score": size + seed}, {"size": [1, 5]}, seeds=2, out="sweep")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for lock in [*Path().rglob(".*"), Path("tokens/lock")]:
        lock.unlink(missing_ok=True)
    for mark in Path().rglob("commit_success.txt"):  # Orbax writes the folder's path there, and reads only its name
        mark.write_text("")
    for record in Path().rglob("run.json"):  # it names the working directory
        record.write_text(record.read_text().replace(os.getcwd(), "/stored"))


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(sys.argv[1]):
        freeze(Path(scratch))
