"""MRPC in transformers: 3 epochs of 32 pairs, each batch padded to its longest."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler


def read(path: Path, tokenizer: Any) -> list[dict[str, Any]]:
    rows = [line.split("\t") for line in path.read_text("utf-8-sig").splitlines()[1:]]
    return [{**tokenizer(*row[3:5], truncation=True, max_length=128), "labels": int(row[0])} for row in rows]


def main(name: str, data: Path, order: str, form: str, seed: int, out: str) -> None:
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="sdpa")
    collate = transformers.DataCollatorWithPadding(tokenizer)
    rows = read(data / "train.tsv", tokenizer)
    sampler = LengthGroupedSampler(32, rows) if order == "grouped" else torch.utils.data.RandomSampler(rows)
    train = torch.utils.data.DataLoader(rows, 32, sampler=sampler, collate_fn=collate)
    dev = torch.utils.data.DataLoader(read(data / "dev.tsv", tokenizer), 32, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0.01, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3 * len(train) // 10, 3 * len(train))
    forward = torch.compile(model.train(), dynamic=True) if form == "compiled" else model.train()
    for _ in range(3):
        for batch in train:
            forward(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    with torch.no_grad():
        right = torch.cat([model.eval()(**batch).logits.argmax(-1) == batch["labels"] for batch in dev])
    model.save_pretrained(out)
    print(json.dumps({"metrics": {"accuracy": right.float().mean().item()}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for argument, kind in {"name": str, "data": Path, "order": str, "form": str, "--seed": int, "--out": str}.items():
        parser.add_argument(argument, type=kind)
    main(**vars(parser.parse_args()))
