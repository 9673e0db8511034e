"""Text files with a word on each line: CoNLL's columns, CoNLL-U, and the same from a spreadsheet."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gptbert.data.datasets.word_rows import (
    DOCUMENT_COLUMNS,
    DOCUMENT_START,
    SENTENCE_COLUMNS,
    SENTENCE_NUMBERS,
    TAG_COLUMNS,
    WORD_COLUMNS,
    WordRow,
)
from gptbert.data.io.files import ending_of, format_of, read_lines
from gptbert.data.io.headers import is_given_header
from gptbert.data.io.quoting import is_well_quoted
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require
from gptbert.text.words import UNSPACED

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NOT_A_WORD = r"#|\d+[-.]\d+\t"  # where words are numbered: a comment, a range of words, an empty node
_BLANK = " \t\r\n"  # not every space: an ideographic one can be a word
_USUAL_TAG = re.compile(r"[BIMELSU]-.+|[A-Z]+|\W+")
_HASH_SIGNS = re.compile(r"#+ ")
_METADATA = re.compile(r"# +[\w.-]+ *=")  # as in "# sent_id = 1"
_NEW_DOCUMENT = re.compile(r"# ?(?:newdoc|begin document)")


class ColumnFile:
    """What the first lines of a file say of its layout."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source = path, source
        self._top = [line.strip("\r\n") for line in itertools.islice(read_lines(path, source.encoding), 200)]
        self._universal = any(re.match(r"1\t(?:[^\t]+\t){8}[^\t]+$", line) for line in self._top)
        self._separator = max(",;\t", key="".join(self._top).count) if ending_of(path) == ".csv" else None
        self._separator = source.separator or self._separator or ("\t" if self._has_quoted_tabs() else None)
        self._words = [*map(str.casefold, source.text), *WORD_COLUMNS]
        self._tags = [source.label.casefold()] if source.label else list(TAG_COLUMNS)
        split = [(number, self._cells(line)) for number, line in enumerate(self._top, 1) if not _HASH_SIGNS.match(line)]
        rows = [(number, cells) for number, cells in split if cells and cells[0] != DOCUMENT_START]
        self._above, header = self._find_header(rows[:3])
        self._header = [name.casefold() for name in header]
        self._rows = [cells for number, cells in rows if number > self._above]
        self._plain_rows = [row for row in self._rows if row[0][:1] != "#"]

    def _has_quoted_tabs(self) -> bool:
        """pandas writes the word " as four quotation marks, and R encloses every word."""
        if self._source.quoting or format_of(self._path) != "table" or self._universal:
            return self._source.quoting == "csv"
        found = False
        for line in read_lines(self._path, self._source.encoding):
            if not is_well_quoted(line, "\t"):
                return False
            found = found or bool(re.search(r'"[^"\t]*""', line))
        return found or all('"' in line and "\t" in line for line in self._top if line.strip())

    def _find_header(self, rows: list[tuple[int, list[str]]]) -> tuple[int, Sequence[str]]:
        """The number of its line, and its names."""
        if columns := self._source.columns:
            has_header = rows and is_given_header(str(self._path), rows[0][1], columns, ())
            return rows[0][0] if has_header else 0, columns
        if self._universal:
            return 0, _CONLLU
        return next(((n, cells) for n, cells in rows if self._is_header(cells, n == rows[0][0])), (0, []))

    def _is_header(self, cells: list[str], first: bool) -> bool:
        names = set(map(str.casefold, cells))
        if not names & set(self._words) or any(map(str.isdecimal, names)):
            return False
        if self._source.labelled:
            return bool(names & {*self._tags, *TAG_COLUMNS})
        if len(cells) == 1 and format_of(self._path) != "table" and not self._source.text:
            return False  # any word may be the first input
        is_prose = self._separator is None and "\t" not in "".join(self._top) and names - {*self._words, *TAG_COLUMNS}
        return first and not is_prose

    def _cells(self, line: str) -> list[str]:
        """A word that is a space stays one, where the other cells show that it is there."""
        separator = self._separator
        if not line.strip(_BLANK + (separator or "")):
            return []
        if separator == " " or (separator is None and "\t" not in line.rstrip(_BLANK)):
            return re.split(" +", line.strip(_BLANK))
        line = line.rstrip(_BLANK + (separator or ""))
        if separator is None or len(separator) > 1 or self._source.quoting == "none":
            return [cell.strip(" ") or cell[:1] for cell in line.split(separator or "\t")]
        # Not the csv module: a lone quotation mark is a common word.
        between = re.escape(separator)
        cells = re.findall(rf'{between}( *"(?:[^"]|"")*"(?= *{between}| *$)|[^{between}]*)', f"{separator}{line}")
        cells = [cell.strip(_BLANK) or cell[:1] for cell in cells]
        return [cell[1:-1].replace('""', '"') if re.fullmatch('".*"', cell) else cell for cell in cells]

    @property
    def has_sentence_rows(self) -> bool:
        """A table with a whole sentence in each row."""
        if not self._header or self._universal:
            return False
        at = self._column(self._tags, self._source.label) if self._source.labelled else self._word_column()
        of_texts = self._header[at] in ("text", "sentence") and not {*self._header} & {*SENTENCE_NUMBERS}
        if self._source.separator == " " and at == len(self._header) - 1 and not self._source.labelled:
            return of_texts or any(len(row) > len(self._header) for row in self._rows)
        return of_texts or any(" " in "".join(row[at : at + 1]).strip() for row in self._rows)

    @property
    def is_raw_text(self) -> bool:
        """Plain text is prose, unless its lines end in tags or are single words in sentences."""
        if ending_of(self._path) not in (".txt", ".text", ".md", "") or self._header or self._source.separator:
            return False
        if all(len(row) == 1 for row in self._rows):
            has_sentences = "" in self._top and any(map(all, itertools.pairwise(self._top)))
            return not has_sentences or any(len(row[0]) > 4 and UNSPACED.search(row[0]) for row in self._rows)
        return len(set(map(len, self._rows))) > 1 or not all(_USUAL_TAG.fullmatch(row[-1]) for row in self._rows)

    def _word_column(self) -> int:
        return self._column(self._words, next(iter(self._source.text), None))

    def _column(self, names: Sequence[str], given: str | None) -> int:
        if given and given.isdecimal() and int(given) > 0:
            return int(given) - 1
        found = [name for name in ([given.casefold()] if given else names) if name in self._header]
        named = f", or one of {', '.join(self._header)}" if self._header else ""
        require(found, f"{self._path} has no column {given or names[0]!r}; give a number from 1{named}.")
        return self._header.index(found[0])

    def _is_comment(self, line: str, cells: list[str], width: int, tag_at: int, inside: bool) -> bool:
        """`#` and `#hashtag` are words too. A comment lacks the columns of a word, or what stands there is no tag."""
        if line[0] != "#":
            return False
        if _METADATA.match(line):
            return True
        if len(cells) != (width := width or len(cells)):
            return not inside or (line[1:2] == " " and len(cells) > 1)
        tags = {row[tag_at] for row in self._plain_rows if len(row) == width > tag_at}
        if width <= max(1, tag_at) or (tag := cells[tag_at]) in tags:
            return False
        if " " in cells[0] or (" " in tag.strip() and not any(" " in each for each in tags)):  # a title, and its text
            return True
        if inside or not tags or _USUAL_TAG.fullmatch(tag):
            return False
        return "=" in tag or (not cells[0].strip("#") and all(map(_USUAL_TAG.fullmatch, tags)))

    def word_rows(self) -> Iterator[WordRow]:
        source, header, plain = self._source, self._header, self._plain_rows
        numbered = self._universal or (bool(plain) and all(len(row) > 2 and row[0].isdecimal() for row in plain))
        word_at = self._word_column() if header or source.text else int(numbered)
        tag_at = self._column(self._tags, source.label) if source.labelled and (header or source.label) else -1
        name_at = [
            next((header.index(name) for name in names if name in header and header.index(name) != word_at), None)
            for names in (SENTENCE_COLUMNS, DOCUMENT_COLUMNS)
        ]
        width, inside = len(header) or len((plain or [[]])[0]), False
        # Spreadsheets leave out empty cells at a row's end.
        least = max(word_at, tag_at) + 1 if header and self._separator else width
        for number, line in enumerate(read_lines(self._path, source.encoding), 1):
            cells, where = [] if number <= self._above else self._cells(line), f"{self._path}, line {number},"
            if self._separator and not any("".join(cells[at:][:1]).strip(" ") for at in (word_at, tag_at)):
                cells = cells if header and not source.labelled and cells[word_at:][:1] == [" "] else []
            if line.lstrip('"').startswith(DOCUMENT_START) or _NEW_DOCUMENT.match(line):
                yield WordRow(DOCUMENT_START)
            elif not cells:
                yield WordRow("")
            elif (numbered and re.match(_NOT_A_WORD, line)) or self._is_comment(line, cells, width, tag_at, inside):
                continue
            else:
                width = width or len(cells)
                if not header and word_at == 0 and width > 1:
                    cells = self._with_blank_word(line, cells, width)
                short = not least <= len(cells) <= width or max(word_at, tag_at, source.labelled) >= width
                if short or not cells[word_at] or (source.labelled and cells[tag_at].strip() in ("", "_")):
                    raise UsageError(
                        f"{where} is {line.rstrip()!r:.60}; each line needs a word and its tag, in the "
                        f"{max(width, 2)} columns that the file begins with. An unlabelled file is for predict."
                    )
                names = ["" if at is None else "".join(cells[at : at + 1]).strip() for at in name_at]
                yield WordRow(cells[word_at], cells[tag_at] if source.labelled else "", where, names[0], names[1])
            inside = bool(cells) and cells[0] != DOCUMENT_START and not _NEW_DOCUMENT.match(line)

    def _with_blank_word(self, line: str, cells: list[str], width: int) -> list[str]:
        """Text that is tagged by character has spaces as words, and an editor may have trimmed one."""
        if len(cells) == width - 1 and line[0] == " " and _USUAL_TAG.fullmatch(cells[-1]):
            return [" ", *cells]
        return [cells[0] or " ", *cells[1:]]
