"""The layout with a word in each row, whatever holds the rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gptbert.console import note_once
from gptbert.data.io.records import Record, is_blank
from gptbert.data.io.source import Source
from gptbert.errors import require

TAG_COLUMNS = ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "upos", "pos_tags", "pos")
WORD_COLUMNS = ("word", "token", "form", "words", "tokens", "text", "sentence")
SENTENCE_NUMBERS = tuple(
    f"{stem}{gap}{ending}"
    for stem in ("sentence", "sent")
    for ending in ("id", "#", "idx", "index", "no", "num", "number")
    for gap in ("_", " ", "", "-")
)
SENTENCE_COLUMNS = (*SENTENCE_NUMBERS, "sentence")
DOCUMENT_COLUMNS = ("document", "doc_id", "document_id")
DOCUMENT_START = "-DOCSTART-"

_MANY_WORDS = 1000  # for one sentence


class WordRow(NamedTuple):
    word: str  # empty in a row that only ends a sentence
    tag: str = ""
    where: str = ""
    sentence: str = ""  # its name, where the rows have one; it need be given only in the first
    document: str = ""
    classes: tuple[str, ...] = ()


class Sentence(NamedTuple):
    rows: list[WordRow]
    document: int


def sentences_in(rows: Iterable[WordRow], documents: Iterator[int]) -> Iterator[Sentence]:
    """A new name of a sentence or a document ends one, and so does an empty row, unless the same name follows it.

    Unmarked, all the rows are one document.
    """
    words: list[WordRow] = []
    document, sentence_name, document_name, after_gap = next(documents), "", "", False
    has_breaks = False
    for row in rows:
        if not row.word:
            after_gap = True
            continue
        opens_document = row.word == DOCUMENT_START or row.document not in ("", document_name)
        if words and (opens_document or (row.sentence != sentence_name if row.sentence else after_gap)):
            yield Sentence(words, document)
            words, has_breaks = [], True
        sentence_name, document_name, after_gap = row.sentence or sentence_name, row.document or document_name, False
        if opens_document:
            document = next(documents)
        if row.word != DOCUMENT_START:
            words.append(row)
    if len(words) > _MANY_WORDS and not has_breaks:
        note_once(
            f"{words[0].where} begins one sentence of all {len(words):,} words. An empty row ends a "
            "sentence, or a new value in a column named sentence_id."
        )
    if words:
        yield Sentence(words, document)


def has_word_rows(top: Sequence[Record], source: Source) -> bool:
    """From the first records. Otherwise each holds a sentence, as lists or as words and tags between spaces."""
    top = [record for record in top if not record.is_blank]
    word = top[0].find(*(source.text or WORD_COLUMNS)) if top else None
    if word is None:
        return False
    tag = top[0].find(*([source.label] if source.label else TAG_COLUMNS))
    lists = [name for name in (word, tag, top[0].find("tokens", "words")) if name]
    cells = [record.fields.get(name) for record in top for name in lists]
    if any(hasattr(cell, "__len__") and not isinstance(cell, str | bytes) for cell in cells):
        return False
    if not source.labelled and word.casefold() in ("text", "sentence") and not top[0].find(*SENTENCE_NUMBERS):
        return False
    deciding = tag if source.labelled else word
    return deciding is not None and not any(" " in _cell(record, deciding) for record in top)


def word_rows(records: Iterable[Record], source: Source) -> Iterator[WordRow]:
    names: Any = None
    for record in records:
        if record.is_blank:
            yield WordRow("")
            continue
        if record.fields.keys() != names:
            names, word_column = record.fields.keys(), record.column(*(source.text or WORD_COLUMNS))
            tag_column = record.column(*([source.label] if source.label else TAG_COLUMNS)) if source.labelled else None
            sentence_column = record.find(*(name for name in SENTENCE_COLUMNS if name != word_column.casefold()))
            document_column = record.find(*DOCUMENT_COLUMNS)
        word, tag = _cell(record, word_column), _cell(record, tag_column)
        if not word and isinstance(cell := record.get(word_column), str) and (tag or not source.labelled):
            word = cell[:1]  # a space is a word in text that is tagged by character
        require(
            word or not tag,
            f"{record.where} has a tag and no word; fix it. pandas reads words such as NA and null as missing, "
            "unless keep_default_na is False.",
        )
        require(
            word in ("", DOCUMENT_START) or tag not in ("", "_") or not source.labelled,
            f"{record.where} has no tag in {tag_column!r}; give it one. An unlabelled file is for predict.",
        )
        place = _cell(record, sentence_column), _cell(record, document_column)
        yield WordRow(word, tag, record.where, *place, record.classes.get(tag_column or "", ()))


def _cell(record: Record, column: str | None) -> str:
    if column is None or (cell := record.fields.get(column)) is None:
        return ""
    return (
        record.text(column).strip(" \t\r\n") if isinstance(cell, str | bytes) else "" if is_blank(cell) else str(cell)
    )
