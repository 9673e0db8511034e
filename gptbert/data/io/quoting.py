"""Dividing lines into cells, with quotation marks that enclose cells or that are text, and telling which they are."""

import csv
import re
from collections import Counter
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
    doubtful: list[Row] = []  # rows with quotation marks that fit the header in both readings
    certain, every_row, spans_lines = quoted_header, True, False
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
            if '"' not in text:
                every_row = False
            elif not plain_fits or _shows_a_writer(row, header):
                certain = True
            elif len(row.lines) > 1:
                spans_lines = True
            elif len(doubtful) < _SAMPLE:
                doubtful.append(row)
    except StrayQuote:
        return False
    if certain or spans_lines:  # `refuse_fused_rows` then stops at a cell that may be several rows
        return True
    if not doubtful or every_row:
        return bool(doubtful)
    # Spreadsheets enclose a cell that holds a comma. No program encloses other cells in only some rows.
    enclosed = [cell[1:-1] for row in doubtful for cell in re.findall(_QUOTED, row.lines[0])]
    if quoted := all(set(cell) & {*",;\r", separator} or cell != cell.strip() for cell in enclosed):
        note_once(f"{path}, line {doubtful[0].number}, has a cell in quotation marks; --quoting none keeps them.")
    return quoted


def _as_plain(row: Row, separator: str, header: Cells) -> list[Cells]:
    return [plain_cells(line, separator, len(header)) for line in row.lines if line.strip()]


def _shows_a_writer(row: Row, header: Cells) -> bool:
    """Text does not double its own quotation marks, nor end its lines in another way than the file does."""
    if len(row.lines) > 1 and (len(header) == 1 or row.lines[0].endswith("\r\n") < row.lines[-1].endswith("\r\n")):
        return True
    return '""' in "".join(row.lines)


def may_be_fused(row: Row, separator: str, header: Cells) -> bool:
    """Two stray quotation marks make one cell of the whole rows between them."""
    if len(row.lines) == 1 or _shows_a_writer(row, header):
        return False
    return all(fits(cells, header) for cells in _as_plain(row, separator, header))


def refuse_fused_rows(path: Path, rows: Iterable[Row], separator: str, header: Cells, encloses: bool) -> None:
    """Stops where the lines of a cell have, in the other columns, what those columns usually hold.

    Where the columns do not tell, it is one cell if the file is known to enclose cells, or encloses others too.
    """
    sample: list[Cells] = []
    suspects: list[Row] = []
    for row in rows:
        if len(sample) < _SAMPLE and "".join(row.cells).strip():
            sample.append(row.cells)
        if not may_be_fused(row, separator, header):
            encloses = encloses or any('"' in line for line in row.lines)
        elif len(suspects) < _SAMPLE:
            suspects.append(row)
    verdicts: list[Counter[bool | None]] = [Counter() for _ in suspects]
    for column in range(len(header)):
        values = {_cell(cells, column).strip() for cells in sample}
        inner = [_inner_cells(row, column, separator, header) for row in suspects]
        counts = Counter(cell for cells in inner for cell in cells)
        usual = {cell: _is_usual(cell, count, values, len(sample)) for cell, count in counts.items()}
        for verdict, cells in zip(verdicts, inner, strict=True):
            verdict.update(usual[cell] for cell in cells)
    for row, verdict in zip(suspects, verdicts, strict=True):
        require(
            verdict[True] <= verdict[False] and (encloses or verdict[False]),
            f"{path}, line {row.number}, opens a quotation that closes on a later line, and each of those lines could "
            "be a row. Give --quoting csv if that is one cell, or --quoting none if each line is a row.",
        )


def _cell(cells: Cells, column: int) -> str:
    return "".join(cells[column : column + 1])


def _inner_cells(row: Row, column: int, separator: str, header: Cells) -> list[str]:
    """What the row's lines have in a column if each is a row, apart from the cell that it has in both readings."""
    own = _cell(row.cells, column)
    if "\n" in own or "\r" in own:
        return []
    lines = Counter(_cell(cells, column).strip('"') for cells in _as_plain(row, separator, header))
    return list((lines - Counter([own])).elements())


def _is_usual(cell: str, count: int, values: set[str], rows: int) -> bool | None:
    """Whether a cell that occurs `count` times belongs in a column with those values. None if nothing tells."""
    are_classes = len(values) <= rows / 2
    if cell.strip() in values:
        return True if cell.strip() else None
    if all(map(_is_number, values)):
        return _is_number(cell.strip()) and not (are_classes and len(cell.strip()) > 1 + max(map(len, values)))
    if not (are_classes and cell.strip()):
        return None if cell.strip() else False
    if (_is_number(cell), " " in cell) not in {(_is_number(value), " " in value) for value in values}:
        return False
    return True if count > 1 else None  # a class may occur only on the lines in doubt


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(?:[.,]\d+)?", cell))
