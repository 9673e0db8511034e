"""The demo's task: is a snippet of eight words written forward or backward? Any text gives its own labels.

Both classes have the same words, so a model must know word order. A few hundred examples cannot teach that,
and pretraining does.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from gptbert.errors import require
from gptbert.text.words import word_slices

_WORDS, _TRAIN, _DEV = 8, 256, 512
_SHORTEST_SET = 8

Labelled = list[dict[str, str]]  # `text` and `label`


class Split(NamedTuple):
    train: Labelled
    dev: Labelled
    held_out: set[str]  # the passages of the dev snippets, which must be left out of pretraining


def split(passages: Sequence[str]) -> Split:
    """At most one snippet from each passage. No dev snippet occurs in any other passage."""
    distinct = list(dict.fromkeys(passages))
    random.Random(0).shuffle(distinct)
    everything = "\n".join(distinct)
    found: list[tuple[str, list[str]]] = []
    for passage in distinct:
        if (words := _plainest_words(passage)) and len(found) < 4 * (_TRAIN + _DEV):
            found.append((passage, words))
    found.sort(key=lambda each: _irregular(each[1]))
    found = [each for each in found if everything.count("".join(each[1]).strip()) == 1][: _TRAIN + _DEV]
    random.Random(0).shuffle(found)
    held = min(_DEV, len(found) * 2 // 3, len(distinct) // 4)
    require(held >= _SHORTEST_SET, "There is too little text for the demo; give at least 20 kB.")
    dev, train = found[:held], found[held:][:_TRAIN]
    return Split(_labelled([each[1] for each in train]), _labelled([each[1] for each in dev]), set(dict(dev)))


def _plainest_words(passage: str) -> list[str]:
    """Each word keeps the space before it, if it has one, so that languages without spaces get none."""
    words = [" " * (passage[start - 1 : start] == " ") + passage[start:end] for start, end in word_slices(passage)][1:]
    return min((words[start : start + _WORDS] for start in range(len(words) - _WORDS + 1)), key=_irregular, default=[])


def _irregular(words: list[str]) -> int:
    """Capitals and punctuation would show the direction to a model that knows no grammar."""
    return sum(not word.strip().isalpha() or word != word.lower() for word in words)


def _labelled(snippets: list[list[str]]) -> Labelled:
    return [
        {"text": "".join(words[::-1] if number % 2 else words).strip(), "label": ("forward", "backward")[number % 2]}
        for number, words in enumerate(snippets)
    ]
