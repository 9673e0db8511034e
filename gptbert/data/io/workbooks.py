"""Excel workbooks, whose cells are read as the text that a CSV export would hold."""

import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from xml.parsers import expat

from gptbert.data.io.files import RECORD_LIMIT, ending_of, open_seekable
from gptbert.data.io.headers import (
    TOP_ROWS,
    Cells,
    checked_header,
    find_header,
    header_index,
    is_given_header,
    known_names,
    named_rows,
    no_header,
)
from gptbert.data.io.table_settings import TableSettings
from gptbert.errors import UsageError, require


def read_workbook(
    path: Path, settings: TableSettings, expected: Sequence[str], blank_rows: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, for messages, and its cells by name. A formula gives the value that was saved with it."""
    import openpyxl  # slow to import

    require(ending_of(path) in (".xlsx", ".xlsm"), f"{path} is a kind of workbook that is not read; save it as .xlsx.")
    with open_seekable(path) as file:
        with _parsing(path):
            _refuse_long_rows(path, file)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            sheet, top = _chosen_sheet(path, book.worksheets, settings, expected)
            name = f"{path}, sheet {sheet.title}"
            if settings.columns:
                header, at = list(settings.columns), next(at for at, cells in enumerate(top) if any(cells))
                above = at + 1 if is_given_header(f"{name},", top[at], header, expected) else 0
            else:
                above = find_header(f"{name},", {"": top}, expected)[1] + 1
                header = checked_header(f"{name},", top[above - 1])
            # Cells beside the table are notes, unless the user's list of columns is too short.
            width = None if settings.columns else len(header)
            rows = (
                (f"{name}, row {number},", (cells + [""] * (len(header) - len(cells)))[:width])
                for number, cells in itertools.islice(enumerate(_rows(path, sheet), 1), above, None)
            )
            yield from named_rows(rows, header, blank_rows, "name every column, with _ for one to skip")


def _refuse_long_rows(path: Path, file: Any) -> None:
    """A small file can unpack to a huge cell, which openpyxl would hold in memory several times over."""
    length = 0

    def begin(name: str, attributes: dict[str, str]) -> None:
        nonlocal length
        if name.rpartition(":")[2] in ("row", "si"):  # the second is a text that cells share
            length = 0

    def count(text: str) -> None:
        nonlocal length
        length += len(text)
        _check_length(path, length)

    with zipfile.ZipFile(file) as archive:
        for part in archive.infolist():
            if part.file_size > RECORD_LIMIT and part.filename.endswith(".xml"):
                parser = expat.ParserCreate()
                parser.StartElementHandler, parser.CharacterDataHandler = begin, count
                with archive.open(part) as content:
                    parser.ParseFile(content)


def _check_length(path: Path, length: int) -> None:
    if length > RECORD_LIMIT:
        raise UsageError(f"{path} has a row of over {RECORD_LIMIT:,} characters; shorten its text, or divide it.")


def _chosen_sheet(
    path: Path, sheets: Sequence[Any], settings: TableSettings, expected: Sequence[str]
) -> tuple[Any, list[Cells]]:
    """With its first rows."""
    if settings.sheet is None:
        sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    else:
        titles = ", ".join(sheet.title for sheet in sheets)
        sheets = [sheet for sheet in sheets if sheet.title.casefold() == settings.sheet.casefold()]
        require(sheets, f"{path} has no sheet {settings.sheet!r}; give --sheet one of {titles}.")
    tops = {
        sheet: top for sheet in sheets if any(map(any, top := list(itertools.islice(_rows(path, sheet), TOP_ROWS))))
    }
    require(tops, f"{path} is empty; give some rows.")
    if not settings.columns:
        found = {sheet: header_index(top, expected) for sheet, top in tops.items()}
        known = {sheet: min(2, known_names(tops[sheet][at], expected)) for sheet, at in found.items() if at is not None}
        if not known:
            raise no_header(str(path), {sheet.title: top for sheet, top in tops.items()})
        tops = {sheet: tops[sheet] for sheet in known if known[sheet] == max(known.values())}
    titles = ", ".join(sheet.title for sheet in tops)
    require(len(tops) == 1, f"{path} has a table on each of the sheets {titles}; choose one with --sheet.")
    return next(iter(tops.items()))


def _rows(path: Path, sheet: Any) -> Iterator[Cells]:
    """Without the empty rows at the end, which formatting leaves behind."""
    sheet.reset_dimensions()  # some programs record too few rows
    rows, empty = sheet.iter_rows(values_only=True), 0
    while True:
        with _parsing(path):
            row = next(rows, None)
        if row is None:
            return
        _check_length(path, sum(len(value) for value in row if isinstance(value, str)))
        if any(cells := list(map(_as_text, row))):
            yield from ([] for _ in range(empty))
            yield cells
        empty = 0 if any(cells) else empty + 1


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else unescape(str(value))


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
            yield
    except UsageError:
        raise
    except Exception as error:  # the library passes on whatever its zip and XML parsers raise
        raise UsageError(
            f"Cannot read {path} as a workbook ({error}); check that it is whole and has no password."
        ) from error
