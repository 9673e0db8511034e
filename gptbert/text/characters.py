"""Characters as a reader sees them: a base with its combining marks, in the manner of Unicode's grapheme clusters."""

import re
import unicodedata

import numpy as np

from gptbert.errors import require_unicode

SPACE, LETTER, SYMBOL, MARK, INVISIBLE = range(1, 6)

_ZERO_WIDTH_JOINER = "\u200d"
_STACKERS = "\u1039\u17d2\u1a60"  # Myanmar, Khmer and Tai Tham write the consonant after these below the one before
_JOINERS = re.compile(f"[{_ZERO_WIDTH_JOINER}{_STACKERS}]")
# These extend a character too, though their category is another: the vowel "am" of Thai and Lao, Hangul's vowel and
# final jamo, half-width voicing marks, skin tones, and the tags of flags.
_OTHER_MARKS = re.compile("[\u0e33\u0eb3\u1160-\u11ff\uff9e\uff9f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
_KINDS = np.zeros(0x110000, np.uint8)  # filled in as characters are met


def code_points(text: str) -> np.ndarray:
    require_unicode([text])
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def kinds_of(codes: np.ndarray) -> np.ndarray:
    for code in np.unique(codes[_KINDS[codes] == 0]):
        _KINDS[code] = _kind(chr(code))
    return _KINDS[codes]


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if category[0] == "M" or _OTHER_MARKS.match(character):
        return MARK
    if category == "Cf":  # soft hyphens, joiners, marks of direction
        return INVISIBLE
    return SPACE if character.isspace() else LETTER if category[0] in "LN" else SYMBOL


class Characters:
    """Where the characters of a text lie. White space and invisible format characters are none themselves."""

    def __init__(self, text: str) -> None:
        self.codes = code_points(text)
        kinds = kinds_of(self.codes)
        self.is_visible = kinds != INVISIBLE
        # These have an entry for each visible code point.
        self.visible, self.kinds = np.flatnonzero(self.is_visible), kinds[self.is_visible]
        self.is_space = self.kinds == SPACE
        self.continues = (self.kinds == MARK) & ~np.append(True, self.is_space)[:-1]  # the character before it
        if _JOINERS.search(text):
            before = np.append(np.uint32(0), self.codes)[self.visible]
            bases = np.maximum.accumulate(np.where(self.continues, 0, np.arange(len(before))))
            after_symbol = np.append(False, self.kinds[bases] == SYMBOL)[:-1]
            self.continues |= (before == ord(_ZERO_WIDTH_JOINER)) & after_symbol & (self.kinds == SYMBOL)  # emoji
            self.continues |= np.isin(before, code_points(_STACKERS)) & (self.kinds == LETTER)

    def visible_text(self) -> str:
        return self.codes[self.is_visible].tobytes().decode("utf-32-le")

    def bounds(self, starts: np.ndarray) -> np.ndarray:
        """As [N, 2], the slices of the units that begin where `starts` is true, without white space."""
        at, firsts = self.visible[~self.is_space], np.flatnonzero(starts[~self.is_space])
        return np.column_stack([at[firsts], at[np.append(firsts, len(at))[1:] - 1] + 1])


def character_slices(text: str) -> list[tuple[int, int]]:
    characters = Characters(text)
    return list(map(tuple, characters.bounds(~characters.continues).tolist()))


def widened(offsets_N2: np.ndarray, text: str) -> np.ndarray:
    """Slices that cut no character in two. A vocabulary may erase a combining mark, or make a token of it."""
    if text.isascii():
        return offsets_N2
    characters, places = Characters(text), np.arange(len(text) + 1)
    firsts, stops = characters.bounds(~characters.continues).T
    change = np.zeros(len(places), int)
    change[firsts + 1] += 1
    change[stops] -= 1
    inside = np.cumsum(change) > 0
    back = np.maximum.accumulate(np.where(inside, 0, places))
    forth = np.minimum.accumulate(np.where(inside, len(text), places)[::-1])[::-1]
    return np.column_stack([back[offsets_N2[:, 0]], forth[offsets_N2[:, 1]]])


def comparable(text: str) -> str:
    """One spelling for texts that look alike: composed (NFC), and without invisible format characters."""
    return text if text.isascii() else unicodedata.normalize("NFC", Characters(text).visible_text())
