"""A plain PyTorch loop that fine-tunes a transformers model, on batches of 32 pairs that are grouped by length."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.commands import EPOCHS, LR


def read(file: Path, tokenizer: Any) -> list[dict[str, Any]]:
    rows = [line.split("\t") for line in file.read_text("utf-8-sig").splitlines()[1:]]
    found = tokenizer([row[7] for row in rows], [row[8] for row in rows], truncation=True, max_length=128)
    return [{key: each[i] for key, each in found.items()} | {"labels": float(row[9])} for i, row in enumerate(rows)]


def finetune(name: str, data: Path, form: str, precision: str, seed: int, out: Path) -> float:
    """Returns the Pearson correlation on the dev set."""
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs, collate = read(data / "stsb/train.tsv", tokenizer), transformers.DataCollatorWithPadding(tokenizer)
    dev_pairs: Any = sorted(read(data / "stsb/dev.tsv", tokenizer), key=lambda row: len(row["input_ids"]))
    options = {"num_labels": 1, "attn_implementation": "sdpa"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    train = torch.utils.data.DataLoader(pairs, 32, sampler=LengthGroupedSampler(32, pairs), collate_fn=collate)
    dev = list(torch.utils.data.DataLoader(dev_pairs, 32, collate_fn=collate))
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.01, fused=True)
    steps = EPOCHS * len(train)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    forward = torch.compile(model.train(), dynamic=True) if form == "compiled" else model.train()
    mixed = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
    for _ in range(EPOCHS):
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
    return torch.corrcoef(torch.stack([logits[:, 0], torch.cat([batch["labels"] for batch in dev])]))[0, 1].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for argument, kind in {
        "name": str,
        "data": Path,
        "form": str,
        "--precision": str,
        "--seed": int,
        "--out": Path,
    }.items():
        parser.add_argument(argument, type=kind)
    print(json.dumps({"metrics": {"pearson": finetune(**vars(parser.parse_args()))}}))
