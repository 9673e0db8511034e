"""Sentences with a tag for each word: CoNLL columns, CoNLL-U, or records that hold lists."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gptbert.data.examples import Example, id_of
from gptbert.data.files import ending_of, format_of, read_lines
from gptbert.data.records import Record, read_records
from gptbert.data.source import Source
from gptbert.errors import UsageError, require
from gptbert.text.words import UNSPACED

_WORDS, _TAGS = ("tokens", "words", "text"), ("ner_tags", "ner", "tags", "labels", "upos", "pos_tags")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_HEADER = re.compile(r"(?:word|token)s?[\t ,;].*(?:tag|label|ner)s?", re.IGNORECASE)
_BLANK = " \t\r\n"  # not every space: an ideographic one can be a word


def read_tagged(source: Source) -> list[Example]:
    require(len(source.text) <= 1, "text must name one column, that of the words.")
    documents, expected = itertools.count(), [*source.text, source.label or "", *_WORDS, *_TAGS]

    def of_file(path: Path) -> Iterator[Example]:
        top = [line.strip(_BLANK) for line in itertools.islice(read_lines(path, source.encoding), 200)]
        names = set(re.split(r"[\t,;]", next(filter(None, top), "").casefold()))
        if format_of(path) in ("json", "parquet") or (not source.labelled and names & {"text", *source.text}):
            return _of_records(read_records(path, source.encoding, expected), source, documents)
        if (
            not source.labelled
            and ending_of(path) == ".txt"
            and len({len(_cells(line, None)) for line in top if line}) > 1
        ):
            lines = enumerate(read_lines(path, source.encoding), 1)
            return (Example((line.rstrip("\n"),), None, f"{path}, line {n},") for n, line in lines if line.strip())
        return _of_columns(path, source, top, documents)

    if not source.is_files:
        return source.take(
            _of_records(source.records(expected, ["tokens", "tags"][: 1 + source.labelled]), source, documents)
        )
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
        words, more = record.texts(column), {"document": document, "id": id_of(record)}
        if not source.labelled:
            raw = isinstance(record.get(column), str | bytes)
            yield (
                Example((words[0],), None, record.where, **more) if raw else sentence(words, None, record.where, **more)
            )  # type: ignore[arg-type]
            continue
        label = record.column(*([source.label] if source.label else _TAGS))
        tags = record.get(label)
        if isinstance(tags, str) and isinstance(record.get(column), str):
            words, tags = words[0].split(), tags.split()
        require(
            hasattr(tags, "__len__") and len(tags) == len(words) > 0 and all(tag not in (None, "") for tag in tags),
            f"{record.where} has {len(words)} word(s) in {column!r}, and not a tag for each in {label!r}; mend it.",
        )
        tags = [(tag.decode() if isinstance(tag, bytes) else str(tag)).strip() for tag in tags]
        yield sentence(words, tags, record.where, classes=record.classes.get(label, ()), **more)


def _cells(line: str, separator: str | None) -> list[str]:
    if separator in (",", ";"):  # the word itself may be that sign, in a spreadsheet's quotation marks
        word, *rest = re.findall(rf'(?:^|{separator})("(?:[^"]|"")+"(?={separator})|[^{separator}]*)', line)
        cells = [word[1:-1].replace('""', '"') if re.fullmatch('".+"', word) else word, *rest]
        return [cell.strip(_BLANK).strip('"') if index else cell.strip(_BLANK) for index, cell in enumerate(cells)]
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)


def _of_columns(path: Path, source: Source, top: list[str], documents: Iterator[int]) -> Iterator[Example]:
    """A word on each line and a blank line after each sentence. A file with no marks of documents is one."""
    universal = any(re.match(r"1\t(?:[^\t]+\t){8}[^\t]+$", line) for line in top)
    separator = max(",;", key="".join(top).count) if ending_of(path) == ".csv" else None
    first = next(filter(None, top), "")
    header = _CONLLU if universal else _cells(first.casefold(), separator) if _HEADER.fullmatch(first) else []
    word_at = _column(source.text[0], header, path) if source.text else int(universal)
    tag_at = _column(source.label, header, path) if source.label else 3 if universal else -1
    document, width, rows, where = next(documents), len(header), [], ""
    for number, line in enumerate(itertools.chain(read_lines(path, source.encoding), [""]), 1):
        line = line.strip(_BLANK) if line.strip(_BLANK + (separator or "")) else ""
        opens_document = line.startswith("# newdoc" if universal else "-DOCSTART-")
        if rows and (not line or opens_document):
            tags = [row[tag_at] for row in rows] if source.labelled else None
            yield sentence([row[word_at] for row in rows], tags, where, document=document)
            rows = []
        if opens_document:
            document = next(documents)
        elif line and not (re.match(r"#|\d+[-.]\d+\t", line) if universal else header and line == first):
            cells = _cells(line, separator)
            width, where = width or len(cells), where if rows else f"{path}, line {number},"
            if (
                len(cells) != width
                or max(word_at, tag_at, source.labelled) >= width
                or (source.labelled and cells[tag_at] in ("", "_"))
            ):
                raise UsageError(
                    f"{path}, line {number}, is {line!r:.60}; each line needs a word and its tag, in the "
                    f"{max(width, 2)} columns that the file begins with. An unlabelled file is for predict."
                )
            rows.append(cells)


def _column(name: str, header: list[str], path: Path) -> int:
    if name.casefold() in header:
        return header.index(name.casefold())
    named = f", or one of {', '.join(header)}" if header else ""
    require(name.isdecimal() and int(name) > 0, f"{path} has no column {name!r}; give a number from 1{named}.")
    return int(name) - 1
