"""Sentences with a tag for each word: CoNLL columns, CoNLL-U, or records that hold lists."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.data.datasets.conll import TAG_COLUMNS, ColumnFile
from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.io.files import format_of, read_lines
from gptbert.data.io.records import Record, read_records
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.text.words import UNSPACED

_WORDS = ("tokens", "words", "text", "sentence")


def read_tagged(source: Source) -> list[Example]:
    require(len(source.text) <= 1, "text must name one column, that of the words.")
    documents, expected = itertools.count(), [*source.text, source.label or "", *_WORDS, *TAG_COLUMNS]

    def of_file(path: Path) -> Iterator[Example]:
        columns = None if format_of(path) in ("json", "parquet") else ColumnFile(path, source)
        if columns is None or columns.has_sentence_rows:
            return _of_records(read_records(path, source.encoding, expected), source, documents)
        if not source.labelled and columns.is_raw_text:
            lines = enumerate(read_lines(path, source.encoding), 1)
            return (Example((line.rstrip("\n"),), None, f"{path}, line {n},") for n, line in lines if line.strip())
        return (sentence(*parts, document=document) for *parts, document in columns.sentences(documents))  # type: ignore[arg-type]

    if not source.is_files:
        records = source.records(expected, ["tokens", "tags"][: 1 + source.labelled])
        return source.take(_of_records(records, source, documents))
    return source.take(itertools.chain.from_iterable(map(of_file, source.files(any_format=True))))


def sentence(words: Sequence[str], tags: Sequence[Any] | None, where: str, **more: Any) -> Example:
    """The words become one text, with spaces between them unless they are the characters of an unspaced script."""
    gap = "" if all(len(word) == 1 for word in words) and UNSPACED.search("".join(words)) else " "
    starts = itertools.accumulate((len(word + gap) for word in words), initial=0)
    slices = tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))
    return Example((gap.join(words),), None if tags is None else tuple(tags), where, words=slices, **more)


def _of_records(records: Iterator[Record], source: Source, documents: Iterator[int]) -> Iterator[Example]:
    current, document = None, 0
    for record in records:
        column, marker = record.column(*(source.text or _WORDS)), record.find("document", "doc_id", "document_id")
        if marker is None or record.get(marker) != current:
            current, document = marker and record.get(marker), next(documents)
        words = record.texts(column)
        more: dict[str, Any] = {"document": document, "id": id_of(record)}
        if not source.labelled:
            raw = isinstance(record.get(column), str | bytes)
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
