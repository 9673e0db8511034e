"""Exact match and F1 of short answers, by the rules of SQuAD and of CMRC 2018."""

import collections
import difflib
import re
import string
from collections.abc import Sequence

_ASCII_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))
_CMRC_PUNCTUATION = dict.fromkeys(map(ord, "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』"))
_HAN = re.compile("([\u4e00-\u9fa5])")


def is_chinese(texts: Sequence[str]) -> bool:
    sample = "".join(text[:200] for text in texts[:: 1 + len(texts) // 200])
    return len(_HAN.findall(sample)) > 0.2 * len(sample)


def squad(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """The best over the references. Without any, only an empty answer is right."""
    words, accepted = _squad_words(answer), list(filter(None, map(_squad_words, references))) or [[]]
    shared = [sum((collections.Counter(words) & collections.Counter(gold)).values()) for gold in accepted]
    return float(words in accepted), max(_f1(count, words, gold) for count, gold in zip(shared, accepted, strict=True))


def cmrc(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """The overlap is the longest common run of Chinese characters and other words."""
    text, *accepted = (each.lower().strip().translate(_CMRC_PUNCTUATION) for each in (answer, *(references or [""])))
    units, best = _cmrc_units(text), 0.0
    for gold in map(_cmrc_units, accepted):
        run = difflib.SequenceMatcher(None, units, gold, autojunk=False).find_longest_match().size
        best = max(best, _f1(run, units, gold))
    return float(text in accepted), best


def _f1(shared: int, found: list[str], gold: list[str]) -> float:
    return 2 * shared / (len(found) + len(gold)) if found or gold else 1.0


def _squad_words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def _cmrc_units(text: str) -> list[str]:
    from nltk.tokenize import NLTKWordTokenizer

    split = NLTKWordTokenizer().tokenize
    return [unit for run in _HAN.split(text) if run for unit in ([run] if _HAN.match(run) else split(run))]
