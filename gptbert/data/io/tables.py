"""TSV, CSV and other delimited text, as programs, spreadsheets and people write it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gptbert.data.io.files import ending_of, format_of, lines_as_written
from gptbert.data.io.headers import TOP_ROWS, Cells, checked_header, find_header, fits, is_given_header, named_rows
from gptbert.data.io.quoting import (
    NO_SEPARATOR,
    Row,
    StrayQuote,
    cells_are_quoted,
    is_well_quoted,
    may_be_fused,
    plain_cells,
    quoted_rows,
    refuse_fused_rows,
)
from gptbert.data.io.table_settings import TableSettings
from gptbert.errors import UsageError, require

_SEPARATORS = "\t,;|"
_ALWAYS_QUOTED = (",", ";", "|")  # text is full of them, so a table needs quoting


class TextTable:
    """`expected` names columns by which the header can be told from a title above it.

    With `tidy`, a cell loses its leading spaces and every kind of line end becomes LF.
    """

    def __init__(
        self, path: Path, encoding: str, settings: TableSettings, expected: Sequence[str], tidy: bool = False
    ) -> None:
        self._path, self._encoding, self._settings, self._tidy = path, encoding, settings, tidy
        first = next(lines_as_written(path, encoding, "\n"), "")
        # Old Mac files end their lines in CR alone. In any other file, a lone CR is part of a cell.
        ends_in_cr = not settings.columns and "\r" in first.rstrip("\r\n")
        self._newline = None if tidy else "" if ends_in_cr or "\n" not in first else "\n"
        self._top = list(itertools.islice(self._lines(), TOP_ROWS))
        require(self._top and (settings.columns or "".join(self._top).strip()), f"{path} is empty; give some rows.")
        if settings.columns:
            self._header = list(settings.columns)
            self._separator = settings.separator or self._fitting_separator()
            at = next((at for at, line in enumerate(self._top) if line.strip()), 0)
            has_header = is_given_header(str(path), self._row_at(at, self._separator)[0], self._header, expected)
            self._above = at + 1 if has_header else 0
        else:
            readings = {
                separator: [self._row_at(at, separator)[0] for at in range(len(self._top))]
                for separator in ([settings.separator] if settings.separator else _SEPARATORS)
            }
            self._separator, at = find_header(str(path), readings, expected)
            cells, lines = self._row_at(at, self._separator)
            self._header, self._above = checked_header(str(path), cells), at + lines
            if len(cells) == 1 and not settings.separator and ending_of(path) == ".csv":
                self._separator = NO_SEPARATOR
        self._header_text = "".join(self._top[at : self._above])

    def _lines(self, skip: int = 0) -> Iterator[str]:
        return itertools.islice(lines_as_written(self._path, self._encoding, self._newline), skip, None)

    def _row_at(self, at: int, separator: str) -> tuple[Cells, int]:
        """The cells of the row that begins on one of the first lines, and the number of its lines."""
        if '"' in self._top[at] and self._settings.quoting != "none" and len(separator) == 1:
            with suppress(StrayQuote):
                row = next(quoted_rows(self._top[at:], separator, skip_spaces=True))
                return row.cells, len(row.lines)
        return plain_cells(self._top[at], separator), 1

    def _fitting_separator(self) -> str:
        """For a table with no header: the one that gives the first rows a cell for each column."""
        header, usual = self._header, {".csv": ",", ".tsv": "\t", ".tab": "\t"}.get(ending_of(self._path))
        if len(header) == 1:
            return "\t" if usual == "\t" else NO_SEPARATOR
        starts = [at for at, line in enumerate(self._top) if line.strip()] or [0]
        counts = {
            separator: sum(fits(self._row_at(at, separator)[0], header) for at in starts)
            for separator in _SEPARATORS
            if fits(self._row_at(starts[0], separator)[0], header)
        }
        if usual in counts and self._top[starts[0]].count('"') % 2:  # a cell of several lines
            return usual
        best = [separator for separator, count in counts.items() if count == max(counts.values())]
        # Prose has commas too, so outside a CSV file they must be in every line.
        if best and (usual or counts[best[0]] == len(starts)) and (len(best) == 1 or (usual or "\t") in best):
            return best[0] if len(best) == 1 else usual or "\t"
        if not counts and usual and len(cells := self._row_at(starts[0], usual)[0]) > 1:
            raise UsageError(
                f"{self._path}, line {starts[0] + 1}, has {len(cells)} cells and --columns names {len(header)}; "
                "name every column, with _ for one to skip, or give another --separator."
            )
        raise UsageError(
            f"{self._path} does not show what divides its {len(header)} columns; give --separator. "
            "With --separator ' ', the last column takes the rest of the line."
        )

    def _is_quoted(self) -> bool:
        separator, quoting = self._separator, self._settings.quoting
        if quoting or separator in _ALWAYS_QUOTED:
            return quoting != "none"
        if len(separator) > 1 or (len(self._header) == 1 and format_of(self._path) != "table"):
            return False
        if not any('"' in line for line in self._lines(self._above)):
            return False
        rows = self._as_quoted()
        if separator == NO_SEPARATOR:  # a CSV file of one column, unless someone typed a text on each line
            with suppress(StrayQuote):
                return all(is_well_quoted("".join(row.lines), separator) for row in rows)
            return False
        return cells_are_quoted(self._path, rows, separator, self._header, '"' in self._header_text)

    def rows(self, blank_rows: bool = False) -> Iterator[tuple[str, dict[str, str]]]:
        """Each row's place, for messages, and its cells by name."""
        quoted, first = self._is_quoted(), self._above + 1
        lines = enumerate(self._lines(self._above), first)
        rows = self._quoted() if quoted else ((n, self._plain(line)) for n, line in lines)
        remedy = "fix the row" + ("" if self._settings.quoting else ", or say with --quoting how cells are quoted")
        placed = ((f"{self._path}, line {number},", cells) for number, cells in rows)
        return named_rows(placed, self._header, blank_rows, remedy)

    def _plain(self, line: str) -> Cells:
        return plain_cells(line, self._separator, len(self._header))

    def _as_quoted(self) -> Iterator[Row]:
        return quoted_rows(
            self._lines(self._above), self._separator, self._above + 1, self._separator in _ALWAYS_QUOTED
        )

    def _quoted(self) -> Iterator[tuple[int, Cells]]:
        separator, width = self._separator, len(self._header)
        typed = separator in _ALWAYS_QUOTED  # people put a space after a comma, and perhaps a quotation mark after that
        padded = self._tidy or f"{separator} " in self._header_text
        spaced, checked = re.compile(rf"(?:^|{re.escape(separator)}) "), bool(self._settings.quoting)
        try:
            for row in self._as_quoted():
                number, cells, lines = row
                if not checked and (checked := may_be_fused(row, separator, self._header)):
                    encloses = typed or '"' in self._header_text
                    refuse_fused_rows(self._path, self._as_quoted(), separator, self._header, encloses)
                if typed and not padded and spaced.search(text := "".join(lines)) and is_well_quoted(text, separator):
                    cells = next(quoted_rows(lines, separator)).cells  # a program wrote it, so its spaces are text
                if separator == " " and len(cells) > width:
                    cells[width - 1 :] = [" ".join(cells[width - 1 :])]
                yield number, cells
        except StrayQuote as error:
            raise UsageError(
                f"{self._path}, {error}; fix the row or, if no cell is enclosed in them, give --quoting none."
            ) from error
