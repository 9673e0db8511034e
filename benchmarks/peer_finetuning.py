"""A plain PyTorch loop that fine-tunes a transformers model, on batches of 32 pairs that are grouped by length."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.recipes import RECIPES


class Pairs(NamedTuple):
    train: list[dict[str, Any]]
    dev: list[dict[str, Any]]
    collate: Any


def read(task: str, name: str, data: Path) -> Pairs:
    tokenizer, (first, second, label) = transformers.AutoTokenizer.from_pretrained(name), RECIPES[task].columns

    def split(file: str) -> list[dict[str, Any]]:
        rows = [line.split("\t") for line in (data / task / file).read_text("utf-8-sig").splitlines()[1:]]
        found = tokenizer([row[first] for row in rows], [row[second] for row in rows], truncation=True, max_length=128)
        labels = [(float if task == "stsb" else int)(row[label]) for row in rows]
        return [{key: each[i] for key, each in found.items()} | {"labels": labels[i]} for i in range(len(rows))]

    dev = sorted(split("dev.tsv"), key=lambda row: len(row["input_ids"]))
    return Pairs(split("train.tsv"), dev, transformers.DataCollatorWithPadding(tokenizer))


def finetune(task: str, name: str, pairs: Pairs, form: str, precision: str, seed: int, out: Path) -> float:
    """Returns the dev score."""
    torch.manual_seed(seed)
    recipe, options = RECIPES[task], {"num_labels": 1 if task == "stsb" else 2, "attn_implementation": "sdpa"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    sampler = LengthGroupedSampler(32, pairs.train)
    train = torch.utils.data.DataLoader(pairs.train, 32, sampler=sampler, collate_fn=pairs.collate)
    dev = list(torch.utils.data.DataLoader(pairs.dev, 32, collate_fn=pairs.collate))
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=0.01, fused=True)
    steps = recipe.epochs * len(train)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    forward = torch.compile(model.train(), dynamic=True) if form == "compiled" else model.train()
    mixed = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
    for _ in range(recipe.epochs):
        for batch in train:
            with mixed:
                loss = forward(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    with torch.inference_mode(), mixed:
        logits = torch.cat([model(**batch).logits for batch in dev]).float()
    model.save_pretrained(out)
    labels = torch.cat([batch["labels"] for batch in dev])
    if task == "stsb":
        return torch.corrcoef(torch.stack([logits[:, 0], labels]))[0, 1].item()
    return (logits.argmax(-1) == labels).float().mean().item()


def main(task: str, name: str, data: Path, **options: Any) -> None:
    print(json.dumps({"metrics": {RECIPES[task].metric: finetune(task, name, read(task, name, data), **options)}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    arguments = {"task": str, "name": str, "data": Path, "form": str, "--precision": str, "--seed": int, "--out": Path}
    for argument, kind in arguments.items():
        parser.add_argument(argument, type=kind)
    main(**vars(parser.parse_args()))
