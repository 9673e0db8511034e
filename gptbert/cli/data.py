"""The commands that work on text before training."""

import argparse
import typing
from typing import Any

from gptbert.cli.flags import Action, Flags, add_flags
from gptbert.cli.spellings import hyphenated
from gptbert.cli.training import add_finetuning_flags, add_pretraining_flags, finetuning_settings, pretraining_settings
from gptbert.data.io.table_settings import TABLE_FIELDS
from gptbert.recipes import datasets, pretraining
from gptbert.recipes.corpora import train_tokenizer
from gptbert.recipes.labelled import as_text
from gptbert.text.training import VocabularyKind
from gptbert.train.settings import Pretrain


def inspect(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument(
        "--step", type=int, default=1, help="The step whose batch is shown, counting from 1 as in metrics.jsonl. [1]"
    )
    labelled = any(hyphenated(word) in ("--train", "--train-file") for word in parser.get_default("arguments"))
    parser.description = (
        f"{parser.description} It takes the flags of pretrain. With --train, it takes those of finetune."
    )
    (add_finetuning_flags if labelled else add_pretraining_flags)(parser)

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        step = flags.pop("step")
        rows = datasets.inspect((finetuning_settings if labelled else pretraining_settings)(flags), step)
        return {"step": step, "rows": rows}, "\n\n".join(_shown(index, row) for index, row in enumerate(rows))

    return act


def _shown(index: int, row: dict[str, Any]) -> str:
    if "where" in row:
        return f"{row['where']}:\n{as_text(row)}"
    label = {0: " (B follows A)", 1: " (B does not follow A)"}.get(row.get("label", -1), "")
    if not row["chosen"]:
        return f"Sequence {index}{label}: {row['text']}"
    pairs = enumerate(zip(row["tokens"], row["inputs"], strict=True))
    return f"Sequence {index}{label}: " + " ".join(
        f"«{was}→{now}»" if i in row["chosen"] else was for i, (was, now) in pairs
    )


def prepare(parser: argparse.ArgumentParser) -> Action:
    add_pretraining_flags(parser)

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        found = pretraining.prepare(pretraining_settings(flags))
        train, held = (sum(part["tokens"] for part in found[name]) for name in ("data", "validation"))
        ready = f"Ready: {train:,} training and {held:,} validation tokens; a vocabulary of {found['vocabulary']:,}."
        return found, "\n".join([ready, *(f"The token cache of {name}: {at}" for name, at in found["caches"].items())])

    return act


def tokenizer(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument(
        "--out", required=True, help="The folder for the tokenizer. Pass it to --tokenizer when you train."
    )
    parser.add_argument(
        "--kind", choices=typing.get_args(VocabularyKind), default="bpe", help="The tokenization algorithm. [bpe]"
    )
    parser.add_argument("--vocab-size", type=int, default=8192, metavar="N", help="The maximum vocabulary size. [8192]")
    add_flags(
        parser,
        "the text (in Python, gptbert.train_tokenizer)",
        Pretrain,
        only=["data", "text", "encoding", "documents", "limit", "holdout", "lowercase", "cache", *TABLE_FIELDS],
    )

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        out = flags.pop("out")
        trained = train_tokenizer(**flags)
        trained.save(out)
        return {"out": out, "vocabulary": len(trained)}, f"A vocabulary of {len(trained):,} tokens is in {out}."

    return act
