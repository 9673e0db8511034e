"""A WordPiece vocabulary's bytes, for a model that reads characters. The ids above 255 are ELMo's."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

SENTENCE_START, SENTENCE_END, WORD_START, WORD_END, PAD = range(256, 261)
_MOST_BYTES = 48


@dataclasses.dataclass(frozen=True)
class Spellings:
    fingerprint: str
    bytes_VL: np.ndarray = dataclasses.field(compare=False, repr=False)
    continues_V: np.ndarray = dataclasses.field(compare=False, repr=False)  # the word before it
    is_mark_V: np.ndarray = dataclasses.field(compare=False, repr=False)  # a special token, which nothing continues

    @classmethod
    def of(cls, fingerprint: str, tokens: Sequence[str], is_mark_V: np.ndarray, opening: int, closing: int) -> Self:
        continues_V = np.array([token.startswith("##") and len(token) > 2 for token in tokens])
        spelt = [token[2 * joins :].encode()[:_MOST_BYTES] for token, joins in zip(tokens, continues_V, strict=True)]
        bytes_VL = np.full((len(tokens), max(map(len, spelt))), PAD, np.int16)
        for row, own in zip(bytes_VL, spelt, strict=True):
            row[: len(own)] = list(own)
        bytes_VL[[opening, closing]] = PAD
        bytes_VL[[opening, closing], 0] = SENTENCE_START, SENTENCE_END
        return cls(fingerprint, bytes_VL, continues_V, is_mark_V)


@functools.cache
def blank() -> Spellings:
    """Enough to give parameters their shapes and first values, which no spelling changes."""
    return Spellings("", np.zeros((1, 1), np.int16), np.zeros(1, bool), np.zeros(1, bool))
