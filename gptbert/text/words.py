"""Where words begin. They are found in the text itself, so every tokenizer gets the same ones."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np

from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike, as_path

Segmenter = Callable[[str], Iterable[str]]

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U000323af]+"
)

_SPACE, _LETTER, _MARK, _SYMBOL = 1, 2, 3, 4
_KINDS = np.zeros(0x110000, np.uint8)  # filled in as characters are met


def _kinds(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    for code in np.unique(codes[_KINDS[codes] == 0]):
        category = unicodedata.category(chr(code))[0]
        _KINDS[code] = (
            _SPACE if chr(code).isspace() else {"L": _LETTER, "N": _LETTER, "M": _MARK}.get(category, _SYMBOL)
        )
    return _KINDS[codes]


def word_numbers(text: str, segmenter: Segmenter | None = None) -> np.ndarray:
    """For each character, and for the end, the number of its word.

    A word is a run of letters and digits, or one other sign. White space belongs to the word after it.
    `segmenter` splits the runs of scripts that have no spaces; by default it is jieba's dictionary.
    """
    kinds = np.append(_kinds(text), np.uint8(_SPACE))
    before = np.roll(kinds, 1)
    starts = (kinds == _SYMBOL) | (kinds != _SPACE) & (before == _SPACE) | (kinds == _LETTER) & (before == _SYMBOL)
    for run in () if text.isascii() else UNSPACED.finditer(text):
        words = list((segmenter or _jieba)(run[0]))
        require(
            "".join(words) == run[0], f"The segmenter's words must join to its input; for {run[0]} it gave {words}."
        )
        edges = run.start() + np.cumsum([0, *map(len, words)])
        starts[edges] = kinds[edges] != _SPACE
    return np.cumsum(starts, dtype=np.int32) + (kinds == _SPACE)


def word_slices(text: str) -> list[tuple[int, int]]:
    numbers = word_numbers(text)[:-1]
    kept = np.flatnonzero(_kinds(text) != _SPACE)
    edges = np.flatnonzero(np.diff(numbers[kept], prepend=-1, append=-1))
    return list(zip(kept[edges[:-1]].tolist(), (kept[edges[1:] - 1] + 1).tolist(), strict=True)) if len(kept) else []


def word_starts(numbers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Whether each token begins a word. A token that spans two words joins them."""
    first, last = numbers[offsets[:, 0]], numbers[np.maximum(offsets[:, 0], offsets[:, 1] - 1)]
    return first > np.append(-1, last)[:-1]


def _jieba(run: str) -> list[str]:
    import rjieba

    return rjieba.cut(run)


@dataclasses.dataclass(frozen=True)
class WordList:
    """A segmenter that takes the longest listed word at each place, or else one character."""

    words: frozenset[str]

    @classmethod
    def read(cls, path: PathLike) -> "WordList":
        """A word at the start of each line, as in jieba's dictionaries."""
        try:
            text = as_path(path).read_bytes().decode("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Cannot read the word list {path} ({error}); give a UTF-8 file, a word a line."
            ) from error
        words = frozenset(re.findall(r"^[ \t]*([^\s,;]+)", text, re.MULTILINE))
        require(words, f"The word list {path} is empty; give a word a line.")
        return cls(words)

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self.words))

    def __call__(self, run: str) -> Iterable[str]:
        start = 0
        while start < len(run):
            candidates = (run[start : start + size] for size in range(min(self._longest, len(run) - start), 1, -1))
            word = next(filter(self.words.__contains__, candidates), run[start])
            yield word
            start += len(word)
