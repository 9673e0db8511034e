"""How each family lays out one text or a pair for fine-tuning, and how such rows become a batch."""

from collections.abc import Sequence

import numpy as np

from gptbert.data.examples import Example
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.tasks.pairs import fit_pair
from gptbert.tasks.protocol import Batch, Layout, Row
from gptbert.text.tokenizer import Tokenizer


def with_format_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """GPT-1 marks its inputs with three tokens that pretraining never saw."""
    if config.family == "gpt":
        return tokenizer.with_specials(start="[START]", delimiter="[DELIMITER]", extract="[EXTRACT]")
    return tokenizer


def format_texts(examples: Sequence[Example], layout: Layout) -> list[Row]:
    """[CLS] a [SEP] b [SEP] for BERT; [START] a [DELIMITER] b [EXTRACT] for GPT. The longer text loses its end."""
    roles = ("start", "delimiter", "extract") if layout.config.family == "gpt" else ("cls", "end", "end")
    opening, middle, closing = ([layout.tokenizer.special(role)] for role in roles)
    encoded = iter(layout.tokenizer.encode_batch([text.strip() for example in examples for text in example.texts]))
    rows = []
    for example in examples:
        texts, budget = [next(encoded) for _ in example.texts], layout.seq_len - 1 - len(example.texts)
        require(len(texts) in (1, 2), f"{example.where} has {len(texts)} texts; give one, or a pair.")
        require(budget >= len(texts), f"seq_len {layout.seq_len} leaves no room for text; raise it.")
        if len(texts) == 1:
            parts, first = [opening, texts[0][:budget], closing], budget
        else:
            first, second = map(int, fit_pair(np.array(len(texts[0])), np.array(len(texts[1])), budget))
            parts = [opening, texts[0][:first], middle, texts[1][:second], closing]
        tokens = np.concatenate(parts, dtype=np.int32)  # type: ignore[arg-type]
        arrays = {"tokens": tokens, "lengths": np.int32(len(tokens))}
        if layout.config.segments > 1:
            arrays["segments"] = (np.arange(len(tokens)) > first + 1).astype(np.int32)
        rows.append(Row(arrays, truncated=sum(map(len, texts)) > budget))
    return rows


def padded_length(length: int, limit: int) -> int:
    """32, 48, 64, 96, 128 and so on: little padding, and few shapes to compile."""
    power = max(32, 1 << (length - 1).bit_length())
    return min(limit, power * 3 // 4 if 32 < length <= power * 3 // 4 else power)


def collate(rows: Sequence[Row], limit: int) -> Batch:
    length = padded_length(max(row.arrays["tokens"].shape[-1] for row in rows), limit)
    batch = {}
    for name, first in rows[0].arrays.items():
        if np.ndim(first) == 0:
            batch[name] = np.array([row.arrays[name] for row in rows])
            continue
        batch[name] = np.zeros((len(rows), *first.shape[:-1], length), first.dtype)
        for padded, row in zip(batch[name], rows, strict=True):
            padded[..., : row.arrays[name].shape[-1]] = row.arrays[name]
    return batch


def fill_rows(batch: Batch, rows: int) -> Batch:
    """Adds rows of zeros, which count for nothing."""
    return {
        name: np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)) if len(array) < rows else array
        for name, array in batch.items()
    }
