"""Does fine-tuning end as well as in transformers? MiniLM on WNUT-17, with one recipe and several seeds a side.

    python -m benchmarks.tagging_agreement DATA OUT [--seeds 5]

The peer reads, batches, trains and scores without gptbert. If you run the command again, it resumes.
"""

import argparse
import re
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from seqeval.metrics import f1_score

import gptbert as gb
from benchmarks.models import MINILM

EPOCHS, BATCH_SIZE, LR, WEIGHT_DECAY = 3, 32, 2e-4, 0.01
TRAIN, DEV = "wnut17/wnut17train.conll", "wnut17/emerging.dev.conll"
UNSCORED = -100


def ours(data: Path, seed: int, out: Any) -> float:
    recipe: Any = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "lr": LR, "weight_decay": WEIGHT_DECAY}
    recipe |= {"optimizer": "adamw", "eps": 1e-8, "validate_every": 0, "seed": seed, "out": out, "by_length": True}
    settings = gb.Finetune(model=MINILM, task=gb.Tag(), train=data / TRAIN, dev=data / DEV, **recipe)
    return gb.finetune(settings).metrics["f1"]


def sentences(path: Path) -> list[tuple[list[str], list[str]]]:
    blocks = re.split(r"\n\s*\n", path.read_text("utf-8").strip())
    lines = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    return [([word for word, _ in each], [tag for _, tag in each]) for each in lines]


def encoded(tokenizer: Any, words: list[str], tags: list[str], names: list[str]) -> dict[str, list[int]]:
    """A word's first token has its tag. A word that the tokenizer erases is read as [UNK], so that it is scored."""
    row = tokenizer([word if tokenizer.tokenize(word) else "[UNK]" for word in words], is_split_into_words=True)
    owners = row.word_ids()
    labels = [
        UNSCORED if word in (None, before) else names.index(tags[word])
        for word, before in zip(owners, [None, *owners], strict=False)
    ]
    return {**row, "labels": labels}


def peer(data: Path, seed: int) -> float:
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    train_text, dev_text = sentences(data / TRAIN), sentences(data / DEV)
    names = sorted({tag for _, tags in train_text for tag in tags})
    train, dev = ([encoded(tokenizer, *each, names) for each in part] for part in (train_text, dev_text))
    model = transformers.AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(names)).train()
    groups = [
        {
            "params": [each for each in model.parameters() if (each.ndim > 1) == decayed],
            "weight_decay": WEIGHT_DECAY * decayed,
        }
        for decayed in (True, False)
    ]
    batches = torch.utils.data.DataLoader(train, BATCH_SIZE, shuffle=True, collate_fn=list)
    optimizer, steps = torch.optim.AdamW(groups, LR, fused=True), EPOCHS * len(batches)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(EPOCHS):
        for rows in batches:
            # Batches are random. Each is computed in parts of similar length: the same gradient, with less padding.
            rows.sort(key=lambda row: len(row["labels"]))
            parts = [collate(rows[start : start + 11]) for start in range(0, len(rows), 11)]
            counts = [(part["labels"] != UNSCORED).sum() for part in parts]
            for part, count in zip(parts, counts, strict=True):
                (model(**part).loss * count / sum(counts)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    predicted = []
    with torch.inference_mode():
        for batch in torch.utils.data.DataLoader(dev, BATCH_SIZE, collate_fn=collate):
            for best, labels in zip(model(**batch).logits.argmax(-1), batch["labels"], strict=True):
                predicted.append([names[index] for index in best[labels != UNSCORED]])
    return float(f1_score([tags for _, tags in dev_text], predicted))


def main(data: Path, out: Path, seeds: int) -> None:
    def trial(library: str, seed: int, out: Any) -> dict[str, float]:
        began = time.process_time()
        score = ours(data, seed, out) if library == "gptbert" else peer(data, seed)
        return {"f1": score, "minutes": (time.process_time() - began) / 60}

    grid = {"library": ["gptbert", "transformers"]}
    table = gb.sweep(trial, grid, seeds=seeds, out=out, keep_checkpoints=False, skip_finished=True)
    minutes = sum(cell.metrics["minutes"] for cell in table.cells)
    table = table.show("f1", title="MiniLM on WNUT-17: entity F1 on dev").noting(
        f"gptbert minus transformers: {table.difference('gptbert', 'transformers', 'f1')}.",
        f"The {len(table.cells)} cells took {minutes:.1f} CPU-minutes in all.",
        f"Command: python -m benchmarks.tagging_agreement DATA OUT --seeds {seeds}",
    )
    print(table)
    for ending in ("md", "csv"):
        table.save(out / f"tagging_agreement.{ending}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    main(**vars(parser.parse_args()))
