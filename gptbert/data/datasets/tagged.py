"""Sentences with a tag for each word: a word in each row, or a sentence in each."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.data.datasets.conll import ColumnFile
from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.datasets.line_files import aligned_records, paired
from gptbert.data.datasets.word_rows import (
    DOCUMENT_COLUMNS,
    TAG_COLUMNS,
    WORD_COLUMNS,
    WordRow,
    has_word_rows,
    sentences_in,
    word_rows,
)
from gptbert.data.io.files import format_of, read_lines
from gptbert.data.io.records import Record
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.text.words import UNSPACED

_WORDS = ("tokens", "words", "text", "sentence")
_TOP_ROWS = 200  # from which the layout is told


def read_tagged(source: Source) -> list[Example]:
    require(len(source.text) <= 1, "text must name one column, that of the words.")
    documents, expected = itertools.count(), [*source.text, source.label or "", *WORD_COLUMNS, *TAG_COLUMNS]

    def of_words(rows: Iterator[WordRow]) -> Iterator[Example]:
        for own, document in sentences_in(rows, documents):
            tags = [row.tag for row in own] if source.labelled else None
            yield sentence([row.word for row in own], tags, own[0].where, document=document, classes=own[0].classes)

    def of_records(records: Iterator[Record]) -> Iterator[Example]:
        top = list(itertools.islice(records, _TOP_ROWS))
        records, are_tuples = itertools.chain(top, records), not source.locations and isinstance(source.items[0], tuple)
        if not are_tuples and has_word_rows(top, source):
            return of_words(word_rows(records, source))
        return _of_sentence_rows(records, source, documents)

    def of_file(path: Path, tags: Path | None) -> Iterator[Example]:
        if tags and source.labelled:
            return _of_sentence_rows(aligned_records(source, path, tags, ["text"]), source, documents)
        if format_of(path) not in ("table", "text"):
            return of_records(source.records_of(path, expected, blank_rows=True))
        columns = ColumnFile(path, source)
        if columns.has_sentence_rows:
            return _of_sentence_rows(source.records_of(path, expected), source, documents)
        if not source.labelled and columns.is_raw_text:
            lines = enumerate(read_lines(path, source.encoding), 1)
            return (Example((line.rstrip("\n"),), None, f"{path}, line {n},") for n, line in lines)
        return of_words(columns.word_rows())

    if source.is_files:
        parts: Iterator[Iterator[Example]]
        parts = itertools.starmap(of_file, paired(source, source.files(any_format=True), expected))
    else:
        parts = map(of_records, source.parts(expected, ["tokens", "tags"][: 1 + source.labelled], blank_rows=True))
    return source.take(itertools.chain.from_iterable(parts))


def sentence(words: Sequence[str], tags: Sequence[Any] | None, where: str, **more: Any) -> Example:
    """The words become one text, with spaces between them unless they are the characters of an unspaced script."""
    gap = "" if all(len(word) == 1 for word in words) and UNSPACED.search("".join(words)) else " "
    starts = itertools.accumulate((len(word + gap) for word in words), initial=0)
    slices = tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))
    return Example((gap.join(words),), None if tags is None else tuple(tags), where, words=slices, **more)


def _of_sentence_rows(records: Iterator[Record], source: Source, documents: Iterator[int]) -> Iterator[Example]:
    current, document = None, 0
    for record in records:
        if source.labelled and record.is_blank:
            continue
        column, marker = record.column(*(source.text or _WORDS)), record.find(*DOCUMENT_COLUMNS)
        if marker is None or record.get(marker) != current:
            current, document = marker and record.get(marker), next(documents)
        words = record.texts(column)
        more: dict[str, Any] = {"document": document, "id": id_of(record)}
        if not source.labelled:
            record.refuse_written_list(column)
            raw = not isinstance(record.get(column), list | tuple | np.ndarray)
            yield (
                Example((words[0],), None, record.where, **more) if raw else sentence(words, None, record.where, **more)
            )  # type: ignore[arg-type]
            continue
        label = record.column(*([source.label] if source.label else TAG_COLUMNS))
        tags = record.get(label)
        record.refuse_written_list(label)
        tags = tags.split() if isinstance(tags, str) else tags
        if isinstance(record.get(column), str):  # words between spaces, or else a tag for each character
            words = max(words[0].split(), list(words[0]), key=lambda units: len(units) == np.size(tags))
        require(
            hasattr(tags, "__len__") and len(tags) == len(words) > 0 and all(tag not in (None, "") for tag in tags),
            f"{record.where} has {len(words)} word(s) in {column!r}, and not a tag for each in {label!r}; fix it.",
        )
        tags = [(tag.decode() if isinstance(tag, bytes) else str(tag)).strip() for tag in tags]
        yield sentence(words, tags, record.where, classes=record.classes.get(label, ()), **more)
