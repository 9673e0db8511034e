"""How each family lays out one text or a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.tasks.base import Layout, Row
from gptbert.tasks.objectives.pairs import fit_pair
from gptbert.text.tokenizer import Tokenizer


def with_format_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """GPT-1 marks its inputs with three tokens that pretraining never saw."""
    if config.family == "gpt":
        return tokenizer.with_specials(start="[START]", delimiter="[DELIMITER]", extract="[EXTRACT]")
    return tokenizer


def with_known_special_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """A frozen GPT cannot learn new tokens: its end token opens and divides, and the text's last token is read."""
    if config.family == "gpt" and "end" in tokenizer.specials:
        (end,) = tokenizer.tokens([tokenizer.specials["end"]])
        return tokenizer.with_specials(start=end, delimiter=end)
    return tokenizer


class Format:
    """[CLS] a [SEP] b [SEP] for BERT; [START] a [DELIMITER] b [EXTRACT] for GPT, less any marks that it lacks."""

    def __init__(self, layout: Layout) -> None:
        config, tokenizer, self._layout = layout.config, layout.tokenizer, layout
        roles: list[list[str]] = [["cls"], ["end"] * config.pair_separators, ["end"]]
        if config.family == "gpt":
            roles = [[role] * (role in tokenizer.specials) for role in ("start", "delimiter", "extract")]
        self.opening, self.middle, self.closing = ([tokenizer.special(role) for role in part] for part in roles)
        self._marks = [np.array(part, np.int32) for part in (self.opening, self.middle, self.closing)]

    def room(self, texts: int) -> int:
        """Tokens left for that many texts."""
        room = self._layout.seq_len - len(self.opening + self.middle * (texts - 1) + self.closing)
        require(room >= texts, f"seq_len {self._layout.seq_len} leaves no room for text; raise it.")
        return room

    def row(self, first: Any, second: Any = None) -> Row:
        """If the texts do not fit, the longer loses its end."""
        (opening, middle, closing), room = self._marks, self.room(1 if second is None else 2)
        if second is None:
            kept, parts = len(first), [opening, first[:room], closing]
            truncated = kept > room
        else:
            truncated, kept, other = len(first) + len(second) > room, len(first), len(second)
            if truncated:
                kept, other = map(int, fit_pair(np.array(kept), np.array(other), room))
            parts = [opening, first[:kept], middle, second[:other], closing]
        tokens = np.concatenate(parts, dtype=np.int32, casting="unsafe")  # an empty list is of floats
        if not len(tokens):  # an empty text, for a model that adds no special tokens
            specials = self._layout.tokenizer.specials
            tokens = np.array([specials.get("end", specials.get("unk", 0))], np.int32)
        arrays = {"tokens": tokens, "lengths": np.int32(len(tokens))}
        if self._layout.config.segments > 1:
            arrays["segments"] = segments_T = np.zeros(len(tokens), np.int32)
            segments_T[len(opening) + kept + len(middle) :] = second is not None
        return Row(arrays, truncated=truncated)


def stacked(sequences: Sequence[Row], count: int) -> Row:
    """Several sequences as one row of [count, T], filled up with empty ones."""
    lengths_S = np.array([row.arrays["lengths"] for row in sequences] + [0] * (count - len(sequences)), np.int32)
    arrays: dict[str, Any] = {}
    for name in [name for name in sequences[0].arrays if name != "lengths"]:
        arrays[name] = np.zeros((count, lengths_S.max()), np.int32)
        for padded, row in zip(arrays[name], sequences, strict=False):
            padded[: len(row.arrays[name])] = row.arrays[name]
    arrays["lengths"] = lengths_S.sum(dtype=np.int32)
    return Row(arrays, truncated=any(row.truncated for row in sequences), fixed={"sequence_lengths": lengths_S})
