"""Words as format 1 found them. Never change what this computes: stored runs hold hashes of its token caches.

It differs from today's definition in that a format character is a word of its own, and in that a script without spaces
is divided before its combining marks too.
"""

import re
import unicodedata

import numpy as np

from gptbert.text.words import Segmenter, jieba, word_lengths

_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U000323af]+"
)
_SPACE, _LETTER, _MARK, _SYMBOL = 1, 2, 3, 4
_KINDS = np.zeros(0x110000, np.uint8)  # filled in as characters are met


def word_numbers(text: str, segmenter: Segmenter | None = None) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    for code in np.unique(codes[_KINDS[codes] == 0]):
        kind = {"L": _LETTER, "N": _LETTER, "M": _MARK}.get(unicodedata.category(chr(code))[0], _SYMBOL)
        _KINDS[code] = _SPACE if chr(code).isspace() else kind
    kinds = np.append(_KINDS[codes], np.uint8(_SPACE))
    before = np.roll(kinds, 1)
    starts = (kinds == _SYMBOL) | (kinds != _SPACE) & (before == _SPACE) | (kinds == _LETTER) & (before == _SYMBOL)
    for run in () if text.isascii() else _UNSPACED.finditer(text):
        edges = run.start() + np.cumsum([0, *word_lengths(run[0], segmenter or jieba)])
        starts[edges] = kinds[edges] != _SPACE
    return np.cumsum(starts, dtype=np.int32) + (kinds == _SPACE)
