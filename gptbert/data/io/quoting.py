"""Dividing lines into cells, with quotation marks that enclose cells or that are text, and telling which they are."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gptbert.console import note_once
from gptbert.data.io.files import RECORD_LIMIT
from gptbert.data.io.headers import Cells, fits
from gptbert.errors import require

NO_SEPARATOR = "\udfff"  # for a table of one column; no decoded text holds a lone surrogate
_QUOTED = r'"(?:[^"]|"")*+"'
_SAMPLE = 1000  # rows from which to learn what a column holds


class Row(NamedTuple):
    number: int  # of its first line
    cells: Cells
    lines: Sequence[str]


class StrayQuote(Exception):
    def __init__(self, number: int, cause: csv.Error) -> None:
        super().__init__(f"line {number}, has a stray quotation mark ({cause})")


def plain_cells(line: str, separator: str, width: int = 0) -> Cells:
    """Between spaces, the last of `width` cells takes the rest of the line."""
    line = line.rstrip("\r\n")
    if separator != " ":
        return line.split(separator)
    return [line] if width == 1 else re.split(" +", line.strip(" "), maxsplit=max(0, width - 1))


def quoted_rows(lines: Iterable[str], separator: str, first: int = 1, skip_spaces: bool = False) -> Iterator[Row]:
    """As the csv module reads them, except that a carriage return inside a line is text even where it is not quoted."""
    taken: list[str] = []

    def shielded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            body = line.rstrip("\r\n")
            yield body.replace("\r", "\0") + line[len(body) :] if "\r" in body else line

    csv.field_size_limit(RECORD_LIMIT)
    try:
        for cells in csv.reader(shielded(), delimiter=separator, strict=True, skipinitialspace=skip_spaces):
            yield Row(first, [cell.replace("\0", "\r") for cell in cells], tuple(taken))
            first += len(taken)
            taken.clear()
    except csv.Error as error:
        raise StrayQuote(first, error) from error


def is_well_quoted(text: str, separator: str) -> bool:
    """As a program writes a row: a cell that holds a quotation mark is enclosed in them, and its own are doubled."""
    if '"' not in text:
        return True
    between = re.escape(separator)
    cell = rf'(?:{_QUOTED}|[^"{between}]*+)'
    return bool(re.fullmatch(rf"{cell}(?:{between}{cell})*+", text.rstrip("\r\n")))


def cells_are_quoted(path: Path, rows: Iterable[Row], separator: str, header: Cells, quoted_header: bool) -> bool:
    """In a data set's TSV a quotation mark is text; pandas and spreadsheets enclose cells. The whole file decides."""
    sample: list[Cells] = []  # rows as they are if cells are quoted
    doubtful: list[Row] = []  # rows with quotation marks that fit the header in both readings
    certain, every_row = quoted_header, True
    try:
        for row in rows:
            text = "".join(row.lines)
            if not text.strip():
                continue
            if not is_well_quoted(text, separator):
                return False
            plain_fits = all(fits(cells, header) for cells in _as_plain(row, separator, header))
            if plain_fits and not fits(row.cells, header):
                return False
            if len(sample) < _SAMPLE:
                sample.append(row.cells)
            if '"' not in text:
                every_row = False
            elif not plain_fits or _shows_a_writer(row, header):
                certain = True
            elif len(doubtful) < _SAMPLE or (len(row.lines) > 1 and len(doubtful[-1].lines) == 1):
                doubtful.append(row)
    except StrayQuote:
        return False
    if certain or not doubtful:
        return certain
    if joined := [row for row in doubtful if len(row.lines) > 1]:
        return _cells_span_lines(path, joined, sample, separator, header)
    # Spreadsheets enclose a cell that holds a comma, and some programs every cell of a column.
    enclosed = [cell[1:-1] for row in doubtful for cell in re.findall(_QUOTED, row.lines[0])]
    quoted = every_row or all(set(cell) & {*",;\r", separator} or cell != cell.strip() for cell in enclosed)
    note_once(
        f"{path}, line {doubtful[0].number}, has a cell in quotation marks, which are "
        + ("dropped; --quoting none keeps them." if quoted else "kept as text; --quoting csv drops them.")
    )
    return quoted


def _as_plain(row: Row, separator: str, header: Cells) -> list[Cells]:
    return [plain_cells(line, separator, len(header)) for line in row.lines if line.strip()]


def _shows_a_writer(row: Row, header: Cells) -> bool:
    """Text does not double its own quotation marks, nor end its lines in another way than the file does."""
    if len(row.lines) > 1 and (len(header) == 1 or row.lines[0].endswith("\r\n") < row.lines[-1].endswith("\r\n")):
        return True
    return '""' in "".join(row.lines)


def _cells_span_lines(path: Path, joined: list[Row], sample: list[Cells], separator: str, header: Cells) -> bool:
    """Either a cell holds line breaks and separators, or two stray marks lie on either side of whole rows.

    In the second case the lines between the marks have, in the other columns, what those columns usually hold.
    """
    like_rows = False
    for column in range(len(header)):
        usual = {"".join(cells[column : column + 1]).strip() for cells in sample}
        found = [
            "".join(cells[column : column + 1]).strip()
            for row in joined
            if "\n" not in "".join(row.cells[column : column + 1])
            for cells in _as_plain(row, separator, header)
        ]
        numeric = all(map(_is_number, usual))
        if ("" in found and "" not in usual) or (numeric and not all(map(_is_number, found))):
            return True
        like_rows |= bool(found) and (numeric or sum(cell in usual - {""} for cell in found) > len(joined))
    where = f"{path}, line {joined[0].number}, opens a quotation that closes on a later line"
    require(like_rows, f"{where}. Give --quoting csv if that is one cell, or --quoting none if each line is a row.")
    note_once(f"Warning: {where}. Each line is read as a row; give --quoting csv if they are one cell.")
    return False


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(?:[.,]\d+)?", cell))
