"""Files with a word on each line: CoNLL's columns, CoNLL-U, and the same from a spreadsheet."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gptbert.data.io.files import ending_of, read_lines
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require
from gptbert.text.words import UNSPACED

TAG_COLUMNS = ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "upos", "pos_tags", "pos")
_WORD_COLUMNS = ("word", "token", "form", "words", "tokens", "text", "sentence")
_SENTENCE_COLUMNS = ("sentence_id", "sent_id", "sentence #", "sentence")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NOT_A_WORD = r"#|\d+[-.]\d+\t"  # where words are numbered: a comment, a range of words, an empty node
_BLANK = " \t\r\n"  # not every space: an ideographic one can be a word

Sentence = tuple[list[str], list[str] | None, str, int]  # words, tags, where it begins, and its document


class ColumnFile:
    """What the first lines of a file say of its layout."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source = path, source
        self._top = [line.strip("\r\n") for line in itertools.islice(read_lines(path, source.encoding), 200)]
        self._universal = any(re.match(r"1\t(?:[^\t]+\t){8}[^\t]+$", line) for line in self._top)
        self._separator = max(",;\t", key="".join(self._top).count) if ending_of(path) == ".csv" else None
        self._words = [*map(str.casefold, source.text), *_WORD_COLUMNS]
        self._tags = [source.label.casefold()] if source.label else list(TAG_COLUMNS)
        split = [(number, self._cells(line)) for number, line in enumerate(self._top, 1)]
        rows = [(number, cells) for number, cells in split if cells and cells[0] != "-DOCSTART-"]
        headers = [(number, cells) for number, cells in rows[:3] if self._is_header(cells, number == rows[0][0])]
        self._above, header = (0, _CONLLU) if self._universal else headers[0] if headers else (0, [])
        self._header = [name.casefold() for name in header]
        self._rows = [cells for number, cells in rows if number > self._above]

    def _is_header(self, cells: list[str], first: bool) -> bool:
        names = set(map(str.casefold, cells))
        if not names & set(self._words) or any(map(str.isdecimal, names)):
            return False
        if self._source.labelled:
            return bool(names & {*self._tags, *TAG_COLUMNS})
        is_prose = self._separator is None and "\t" not in "".join(self._top) and names - {*self._words, *TAG_COLUMNS}
        return first and not is_prose

    def _cells(self, line: str) -> list[str]:
        separator = self._separator
        if not line.strip(_BLANK + (separator or "")):
            return []
        if separator is None:
            line = line.rstrip(_BLANK)
            return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line.lstrip(" "))
        # Not the csv module: a lone quotation mark is a common word.
        cells = re.findall(
            rf'(?:^|{separator}) *("(?:[^"]|"")*"(?= *{separator}| *$)|[^{separator}]*)',
            line.rstrip(_BLANK + separator),
        )
        return [cell[1:-1].replace('""', '"') if re.fullmatch('".*"', cell) else cell.strip(_BLANK) for cell in cells]

    @property
    def has_sentence_rows(self) -> bool:
        """A table with a whole sentence in each row."""
        if not self._header or self._universal:
            return False
        at = self._column(self._tags, self._source.label) if self._source.labelled else self._column(self._words, None)
        of_texts = not self._source.labelled and self._header[at] in ("text", "sentence")
        return of_texts or any(" " in "".join(row[at : at + 1]) for row in self._rows)

    @property
    def is_raw_text(self) -> bool:
        """Plain text is prose, unless its lines end in tags or are single words in sentences."""
        if ending_of(self._path) not in (".txt", ".text", ".md", "") or self._header:
            return False
        if all(len(row) == 1 for row in self._rows):
            return "" not in self._top or any(len(row[0]) > 4 and UNSPACED.search(row[0]) for row in self._rows)
        return len(set(map(len, self._rows))) > 1 or not all(
            re.fullmatch(r"[BIMELSU]-.+|[A-Z]+|\W+", row[-1]) for row in self._rows
        )

    def _column(self, names: Sequence[str], given: str | None) -> int:
        if given and given.isdecimal() and int(given) > 0:
            return int(given) - 1
        found = [name for name in ([given.casefold()] if given else names) if name in self._header]
        named = f", or one of {', '.join(self._header)}" if self._header else ""
        require(found, f"{self._path} has no column {given or names[0]!r}; give a number from 1{named}.")
        return self._header.index(found[0])

    def sentences(self, documents: Iterator[int]) -> Iterator[Sentence]:
        """A blank line, or a new value in a column of sentence numbers, ends one. Unmarked, a file is one document."""
        source, header, text = self._source, self._header, next(iter(self._source.text), None)
        plain = [row for row in self._rows if row[0][:1] != "#"]
        numbered = bool(plain) and all(len(row) > 2 and row[0].isdecimal() for row in plain)
        word_at = self._column(self._words, text) if header or text else int(numbered)
        tag_at = self._column(self._tags, source.label) if source.labelled and (header or source.label) else -1
        id_at = next(
            (header.index(name) for name in _SENTENCE_COLUMNS if name in header and name != header[word_at]), None
        )
        document, width, where, current = next(documents), len(header), "", ""
        rows: list[list[str]] = []
        for number, line in enumerate(itertools.chain(read_lines(self._path, source.encoding), [""]), 1):
            cells = [] if number <= self._above else self._cells(line.rstrip("\r\n"))
            if self._separator and not any("".join(cells[at:][:1]) for at in (word_at, tag_at)):
                cells = []  # a spreadsheet's empty row
            opens_document = line.lstrip('"').startswith("# newdoc" if self._universal else "-DOCSTART-")
            name = "".join(cells[id_at : id_at + 1]) if id_at is not None else ""
            if rows and (not cells or opens_document or name not in ("", current)):
                tags = [row[tag_at] for row in rows] if source.labelled else None
                yield [row[word_at] for row in rows], tags, where, document
                rows = []
            current = name or current
            if opens_document:
                document = next(documents)
            elif cells and not ((numbered or self._universal) and re.match(_NOT_A_WORD, line)):
                width, where = width or len(cells), where if rows else f"{self._path}, line {number},"
                short = len(cells) != width or max(word_at, tag_at, source.labelled) >= width
                if short or not cells[word_at] or (source.labelled and cells[tag_at] in ("", "_")):
                    raise UsageError(
                        f"{self._path}, line {number}, is {line.strip()!r:.60}; each line needs a word and its tag, in "
                        f"the {max(width, 2)} columns that the file begins with. An unlabelled file is for predict."
                    )
                rows.append(cells)
