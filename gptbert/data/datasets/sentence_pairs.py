"""Minimal pairs: an acceptable sentence and an unacceptable one, as in BLiMP's files or a table of your own."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from gptbert.data.io.records import Record, is_blank
from gptbert.data.io.source import Source
from gptbert.errors import require

_GOOD = ("sentence_good", "good", "acceptable", "grammatical")
_BAD = ("sentence_bad", "bad", "unacceptable", "ungrammatical")
_PARADIGM = ("paradigm", "UID")
_PHENOMENON = ("phenomenon", "linguistics_term")


class MinimalPair(NamedTuple):
    good: str
    bad: str
    paradigm: str  # empty if the data names none, and likewise the phenomenon
    phenomenon: str
    where: str


def read_minimal_pairs(source: Source, skip: int = 0) -> list[MinimalPair]:
    """`skip` and the source's limit count within each paradigm, so that a part of BLiMP still has all 67."""
    require(len(source.text) in (0, 2), "text must name two columns: the acceptable sentence, then the other.")
    require(source.label is None, "Minimal pairs have no label; leave label out.")
    seen: collections.Counter[str] = collections.Counter()
    pairs = []
    for pair in _pairs(source):
        seen[pair.paradigm] += 1
        if skip < seen[pair.paradigm] and (source.limit is None or seen[pair.paradigm] <= skip + source.limit):
            pairs.append(pair)
    require(seen, f"{source.name} holds no pairs; give a header and some rows.")
    paradigm, fewest = seen.most_common()[-1]
    require(fewest > skip, f"skip is {skip}, but {paradigm or source.name} has only {fewest} pair(s); lower it.")
    for field in ("paradigm", "phenomenon"):
        unnamed = [pair for pair in pairs if not getattr(pair, field)]
        if 0 < len(unnamed) < len(pairs):
            require(False, f"{unnamed[0].where} has no {field}, unlike other pairs; give one to all or to none.")
    return pairs


def _pairs(source: Source) -> Iterator[MinimalPair]:
    good, bad = [(name,) for name in source.text] or (_GOOD, _BAD)
    for record in source.records([*good, *bad, *_PARADIGM, *_PHENOMENON], (good[0], bad[0])):
        sentences = [_cell(record, record.column(*names)) for names in (good, bad)]
        require(all(sentences), f"{record.where} has an empty sentence; fix it.")
        paradigm, phenomenon = (_cell(record, record.find(*names)) for names in (_PARADIGM, _PHENOMENON))
        yield MinimalPair(sentences[0], sentences[1], paradigm, phenomenon, record.where)


def _cell(record: Record, column: str | None) -> str:
    return "" if column is None or is_blank(record.get(column)) else record.text(column).strip()
