"""Every fine-tuning task, with each family, on a few hundred real examples, beside a trivial baseline.

    GPTBERT_DATA=DATA python experiments/every_task.py [NAME ...]

Two CPU cores: about half an hour. The scores are far from what full data gives.
"""

import collections
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import labelled
import sacrebleu
from scales import Scale

import gptbert as gb

DATA = Path(os.environ["GPTBERT_DATA"])
Records = list[dict[str, Any]]

# Without bias correction, BERT's own Adam takes steps several times as large over so short a run, and collapses.
BERT = {"model": "sentence-transformers/all-MiniLM-L6-v2", "optimizer": "adamw", "lr": 2e-4}
GPT = {"model": "distilbert/distilgpt2", "lr": 2e-4, "freeze_layers": 3}
CHINESE = {"model": "google-bert/bert-base-chinese", "optimizer": "adamw", "lr": 2e-4, "freeze_layers": 9}


def commonest(records: Records) -> str:
    return f"commonest label {max(collections.Counter(each['gold'] for each in records).values()) / len(records):.3f}"


def copying(records: Records) -> str:
    sources, references = [each["texts"][0] for each in records], [each["gold"][0] for each in records]
    return f"copying the source {sacrebleu.corpus_bleu(sources, [references]).score / 100:.3f}"


def whole_passage(records: Records) -> str:
    exact = sum(each["texts"][1] in [text for text, _ in each["gold"]] for each in records) / len(records)
    return f"the whole passage, exact match {exact:.3f}"


PIQA = labelled.files(Scale("small", str(DATA), ""), "PIQA")
SETS: dict[str, tuple[Any, Any, Callable[[Records], str]]] = {
    "sst2": (DATA / "sst2/train.tsv", DATA / "sst2/dev.tsv", commonest),
    "stsb": (DATA / "stsb/train.tsv", DATA / "stsb/dev.tsv", lambda _: "a constant 0"),
    "piqa": (PIQA["train"], PIQA["dev"], commonest),
    "squad": (DATA / "squad_v1/train-v1.1.head.json", DATA / "xquad/xquad.en.json", whole_passage),
    "wnut": (DATA / "wnut17/wnut17train.conll", DATA / "wnut17/emerging.dev.conll", lambda _: "no entities 0"),
    "multi30k": (DATA / "multi30k/train.*", DATA / "multi30k/val.*", copying),
    "chnsenticorp": (DATA / "chnsenticorp/train.tsv", DATA / "chnsenticorp/dev.tsv", commonest),
    "daily": (
        DATA / "peoples_daily_ner/example.test",
        DATA / "peoples_daily_ner/example.dev",
        lambda _: "no entities 0",
    ),
    "cmrc": (DATA / "cmrc2018/cmrc2018_trial.json", DATA / "cmrc2018/cmrc2018_dev.json", whole_passage),
}
TRANSLATE = gb.Complete(template="{de} =", target="{en}", metric="bleu", max_new_tokens=24)
# The model, the task, the data, training and dev examples, and the length of a row.
RUNS: dict[str, tuple[dict[str, Any], Any, str, int, int, int]] = {
    "bert-regress": (BERT, gb.Regress(), "stsb", 640, 300, 32),
    "bert-span": (BERT, gb.Span(), "squad", 300, 120, 192),
    "bert-choice": (BERT, gb.Choice(), "piqa", 400, 300, 32),
    "gpt-classify": (GPT, gb.Classify(), "sst2", 640, 200, 32),
    "gpt-regress": (GPT, gb.Regress(lm_weight=0), "stsb", 480, 150, 24),
    "gpt-choice": (GPT, gb.Choice(lm_weight=0), "piqa", 240, 150, 32),
    "gpt-span": (GPT, gb.Span(lm_weight=0), "squad", 160, 60, 192),
    "gpt-tag": (GPT, gb.Tag(lm_weight=0), "wnut", 900, 300, 32),
    "gpt-complete": (GPT, TRANSLATE, "multi30k", 240, 48, 64),
    "chinese-classify": (CHINESE, gb.Classify(), "chnsenticorp", 240, 120, 48),
    "chinese-tag": (CHINESE, gb.Tag(), "daily", 160, 50, 48),
    "chinese-span": (CHINESE, gb.Span(overlap=32, max_answer_tokens=50), "cmrc", 64, 24, 256),
}


def main(names: list[str]) -> None:
    for name in names or RUNS:
        start, task, data, trained, scored, length = RUNS[name]
        train, dev, baseline = SETS[data]
        shape: dict[str, Any] = {
            "limit": trained,
            "seq_len": length,
            "batch_size": 4 if length > 64 else 8,
            "epochs": 1,
            "by_length": False,
        }
        run = gb.finetune(gb.Finetune(task=task, train=train, out=f"runs/every-task/{name}", **start, **shape))
        result = gb.evaluate(gb.Evaluate(model=run.model, data=dev, limit=scored))
        scores = ", ".join(f"{metric} {value:.3f}" for metric, value in result.metrics.items())
        print(f"| {name} | {data}, {trained} / {scored} | {scores} | {baseline(result.records)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
