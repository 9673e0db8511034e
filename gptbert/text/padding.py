"""Tokenised texts or pairs as one padded batch, laid out as transformers does it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from gptbert.errors import require
from gptbert.text.usage import Frame, Usage

Padding = Literal[True, "longest", "max_length"]
Truncation = bool | Literal["longest_first", "only_first", "only_second"]


def padded_batch(
    firsts: Sequence[np.ndarray],
    seconds: Sequence[np.ndarray] | None,
    special: Frame,
    usage: Usage,
    pad_id: int,
    padding: Padding,
    truncation: Truncation,
    max_length: int | None,
) -> dict[str, np.ndarray]:
    require(padding in (True, "longest", "max_length"), f"padding is {padding!r}; give 'longest' or 'max_length'.")
    require(
        truncation in (False, True, "longest_first", "only_first", "only_second"),
        f"truncation is {truncation!r}; give True, False, 'longest_first', 'only_first' or 'only_second'.",
    )
    require(
        max_length is not None or not (truncation or padding == "max_length"),
        "Give max_length too, such as model.config.context: a tokenizer does not know its model's limit.",
    )
    require(seconds is not None or truncation != "only_second", "truncation='only_second' needs pairs of texts.")
    middle, rows = () if seconds is None else special.middle, []
    added = len(special.opening) + len(middle) + len(special.closing)
    require(max_length is None or max_length > added, f"max_length is {max_length}; it must be above {added}.")
    for number, first in enumerate(firsts):
        second = first[:0] if seconds is None else seconds[number]
        if max_length is not None and (length := added + len(first) + len(second)) > max_length:
            kept = kept_lengths(len(first), len(second), max_length - added, truncation)
            require(
                kept,
                f"Input {number + 1} has {length} tokens, and truncation={truncation!r} cannot shorten it to "
                f"max_length={max_length}; give truncation=True, or raise max_length.",
            )
            first, second = usage.cut(first, kept[0]), usage.cut(second, kept[1])
        rows.append(([*special.opening, *first, *middle], [*second, *special.closing]))

    longest = max(len(one) + len(other) for one, other in rows)
    ids_BT = np.full((len(rows), max_length if max_length and padding == "max_length" else longest), pad_id, np.int32)
    mask_BT, segments_BT = np.zeros_like(ids_BT), np.zeros_like(ids_BT)
    for row, (one, other) in enumerate(rows):
        end = len(one) + len(other)
        ids_BT[row, :end], mask_BT[row, :end] = one + other, 1
        segments_BT[row, len(one) : end] = 0 if seconds is None else special.second_segment
    return {"input_ids": ids_BT, "attention_mask": mask_BT, "token_type_ids": segments_BT}


def kept_lengths(first: int, second: int, room: int, truncation: Truncation = True) -> tuple[int, ...]:
    """How many tokens of each text remain. It is empty if the rule cannot make them fit."""
    if truncation == "only_first":
        return (room - second, second) if room > second else ()
    if truncation == "only_second":
        return (first, room - first) if room > first else ()
    if not truncation:
        return ()
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
