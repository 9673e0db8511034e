"""How each family lays out one text or a pair."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.tasks.base import Layout, Row
from gptbert.tasks.objectives.pairs import fit_pair
from gptbert.text.padding import kept_lengths
from gptbert.text.tokenizer import Tokenizer, document_opening, gpt1_frame, prompt_opening, with_usage
from gptbert.text.usage import Frame


def with_format_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """GPT-1 marks its inputs with three tokens that pretraining never saw."""
    if config.family == "gpt":
        return tokenizer.with_specials(start="[START]", delimiter="[DELIMITER]", extract="[EXTRACT]")
    return tokenizer


def with_known_special_tokens(tokenizer: Tokenizer, config: Config, closed: bool) -> Tokenizer:
    """A frozen GPT cannot learn new tokens: those around a document open and divide, and the last token is read."""
    if config.family == "gpt" and "end" in tokenizer.specials:
        start, end = tokenizer.tokens([document_opening(tokenizer)[0], tokenizer.specials["end"]])
        return tokenizer.with_specials(start=start, delimiter=end, **{"extract": end} if closed else {})
    return tokenizer


def frame_of(tokenizer: Tokenizer, config: Config) -> Frame:
    """GPT-1's tokens after fine-tuning a GPT; or else those that a released model declares; or else BERT's."""
    if config.family == "gpt":
        tuned = gpt1_frame(tokenizer)
        return tuned if tuned != Frame() else tokenizer.usage.frame or Frame()
    if tokenizer.usage.frame:
        return tokenizer.usage.frame
    end = tokenizer.special("end")
    return Frame((tokenizer.special("cls"),), (end,) * config.pair_separators, (end,))


def for_encoder(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """The tokenizer of a model of `config`, with one special token on each side of a text, as masked LM has them."""
    frame = tokenizer.usage.frame
    if config.family == "bert" and frame and len(frame.opening) == len(frame.closing) == 1:
        return tokenizer
    first = [*tokenizer.tokens(prompt_opening(tokenizer)), "[CLS]"][0]  # a decoder may lean on its own first token
    tokenizer = tokenizer.with_specials(cls=first, end="[SEP]")
    if config.family == "bert" and not frame:
        return tokenizer
    cls, end = tokenizer.special("cls"), tokenizer.special("end")
    return _framed(tokenizer, Frame((cls,), (end,), (end,), int(config.segments > 1)))


def for_decoder(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    """The tokenizer of a model of `config`, with no special tokens around a text."""
    if config.family == "gpt":
        return tokenizer
    # An opening stays if it was a decoder's own, or if the encoder has learned to predict a text's first token from it.
    opening = frame_of(tokenizer, config).opening
    return _framed(
        tokenizer, Frame(opening if config.masks_from_previous or tokenizer.tokens(opening) != ["[CLS]"] else ())
    )


def _framed(tokenizer: Tokenizer, frame: Frame) -> Tokenizer:
    """What was declared for the other format, such as padding on the left, no longer holds."""
    usage = dataclasses.replace(tokenizer.usage, frame=frame, bos=None, stops=(), options={})
    return with_usage(tokenizer, usage, without_roles=("start", "delimiter", "extract"))


class Format:
    """Texts as rows, within the special tokens of `frame_of`."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._frame = layout, frame_of(layout.tokenizer, layout.config)
        self.opening, self.middle, self.closing = self._frame[:3]
        self._marks = [np.array(part, np.int32) for part in self._frame[:3]]

    def room(self, texts: int) -> int:
        """Tokens left for that many texts."""
        room = self._layout.seq_len - len(self.opening + self.middle * (texts - 1) + self.closing)
        require(room >= texts, f"seq_len {self._layout.seq_len} leaves no room for text; raise it.")
        return room

    def row(self, first: Any, second: Any = None) -> Row:
        """If the texts do not fit, the longer is cut, on the tokenizer's truncation side."""
        (opening, middle, closing), room = self._marks, self.room(1 if second is None else 2)
        usage, kept = self._layout.tokenizer.usage, len(first)
        if second is None:
            truncated, parts = kept > room, [opening, usage.cut(first, room), closing]
        else:
            truncated, other = len(first) + len(second) > room, len(second)
            if truncated and usage.recorded:
                kept, other = kept_lengths(kept, other, room)
            elif truncated:  # a model of that age was trained with the odd token always in the first text
                kept, other = map(int, fit_pair(np.array(kept), np.array(other), room))
            parts = [opening, usage.cut(first, kept), middle, usage.cut(second, other), closing]
        tokens = np.concatenate(parts, dtype=np.int32, casting="unsafe")  # an empty list is of floats
        if not len(tokens):  # an empty text, for a model that adds no special tokens
            specials = self._layout.tokenizer.specials
            tokens = np.array([specials.get("end", specials.get("unk", 0))], np.int32)
        arrays = {"tokens": tokens, "lengths": np.int32(len(tokens))}
        if self._layout.config.segments > 1:
            arrays["segments"] = segments_T = np.zeros(len(tokens), np.int32)
            segments_T[len(opening) + kept + len(middle) :] = 0 if second is None else self._frame.second_segment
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
