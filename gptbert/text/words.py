"""Where words begin. They are found in the text itself, so every tokenizer gets the same ones."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable

import numpy as np

from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike, as_path
from gptbert.text.characters import LETTER, SPACE, Characters

Segmenter = Callable[[str], Iterable[str]]

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, the Tai scripts, kana and Chinese characters.
SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"
KANA = "\u3041-\u30fa\u30fc-\u30ff\uff66-\uff9f"
_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
UNSPACED = re.compile(f"[{SOUTHEAST_ASIAN}{KANA}{_HAN}]+")

_ZERO_WIDTH_SPACE = 0x200B
# A run of katakana, or a Chinese character with the sign that repeats it.
_JAPANESE_WORD = re.compile(
    f"([\u30a1-\u30fa\uff66-\uff9d][\u3099\u309a\u30a1-\u30fa\u30fc-\u30fe\uff66-\uff9f]*|[{_HAN}]\u3005)"
)


def word_numbers(text: str, segmenter: Segmenter | None = None) -> np.ndarray:
    """For each code point, and for the end, the number of its word.

    A word is a run of letters and digits, or one punctuation mark or symbol. Combining marks and invisible format
    characters never divide one. White space belongs to the word after it.
    `segmenter` splits the runs of scripts that have no spaces; by default it is jieba's dictionary.
    """
    characters = Characters(text)
    starts = np.append(_starts(characters, text, segmenter), False)
    numbers = np.cumsum(starts, dtype=np.int32) + np.append(characters.is_space, True)
    if len(characters.visible) == len(text):
        return numbers
    # An invisible character goes with what is before it, or at the start of the text with the first word.
    return np.append(np.int32(1), numbers)[np.cumsum(np.append(characters.is_visible, True))]


def word_slices(text: str, segmenter: Segmenter | None = None) -> list[tuple[int, int]]:
    characters = Characters(text)
    return list(map(tuple, characters.bounds(_starts(characters, text, segmenter)).tolist()))


def _starts(characters: Characters, text: str, segmenter: Segmenter | None) -> np.ndarray:
    """For each visible code point, whether it begins a word."""
    at, is_base = characters.visible, ~characters.continues
    kinds, starts = characters.kinds[is_base], np.zeros(len(at), bool)
    starts[is_base] = (kinds != SPACE) & ((kinds != LETTER) | (np.append(np.uint8(SPACE), kinds)[:-1] != LETTER))
    if text.isascii():
        return starts
    visible = characters.visible_text()
    edges: list[int] = []
    # Where words are not spaced, a zero-width space is how a writer divides them.
    breaks = np.searchsorted(at, np.flatnonzero(characters.codes == _ZERO_WIDTH_SPACE)).tolist()
    for first, stop in itertools.pairwise([0, *breaks, len(at)]):
        for run in UNSPACED.finditer(visible, first, stop):
            edges += itertools.accumulate(word_lengths(run[0], segmenter or _usual_words), initial=run.start())
    if not edges:
        return starts
    # An edge before a combining mark moves to the end of its character.
    bases = np.append(np.flatnonzero(is_base), len(at))
    moved = bases[np.searchsorted(bases, edges)]
    starts[moved[moved < len(at)]] = True
    return starts & ~characters.is_space


def word_lengths(run: str, segmenter: Segmenter) -> Iterable[int]:
    words = list(segmenter(run))
    if "".join(words) != run:
        raise UsageError(f"The segmenter's words must join to its input; for {run} it gave {words}.")
    return map(len, words)


def word_starts(numbers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Whether each token begins a word. A token that spans two words joins them."""
    first, last = numbers[offsets[:, 0]], numbers[np.maximum(offsets[:, 0], offsets[:, 1] - 1)]
    return first > np.append(np.int32(-1), last)[:-1]


def _usual_words(run: str) -> Iterable[str]:
    """Chinese by the dictionary, katakana in runs, and the rest by character."""
    for number, part in enumerate(_JAPANESE_WORD.split(run)):
        yield from [part] if number % 2 else jieba(part)


def jieba(run: str) -> list[str]:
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
