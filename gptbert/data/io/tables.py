"""TSV and CSV files with a header, as data sets and spreadsheets write them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gptbert.console import note
from gptbert.data.io.files import RECORD_LIMIT, read_lines
from gptbert.errors import UsageError, require

_SEPARATORS = "\t,;|"
# CoLA and the STS benchmark come with no header. Some rows of the latter name their sources in two more cells.
_HEADERLESS = {
    r"[a-z][\w-]{1,6}\t[01]\t[*?]*\t[^\t]+$": ["source", "label", "mark", "sentence"],
    r"main-\w+\t[^\t]+\t[^\t]+\t\d+\t\d": [
        "genre",
        "file",
        "year",
        "number",
        "score",
        "sentence1",
        "sentence2",
        "",
        "",
    ],
}
_LINES_ABOVE_HEADER = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def read_table(path: Path, encoding: str, expected: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells. Titles above the header and empty rows are passed over."""
    top = list(itertools.islice(read_lines(path, encoding), _LINES_ABOVE_HEADER))
    require("".join(top).strip(), f"{path} is empty; give a header and some rows.")
    names = {name.casefold() for name in expected if name}
    above, separator, header = _without_header(top) or _find_header(path, top, names)
    named = [name for name in header if name]
    require(len(set(named)) == len(named), f"{path} has two columns of one name ({', '.join(named)}); rename one.")
    quoted = separator != "\t" or _tabs_are_quoted(itertools.islice(read_lines(path, encoding), max(above, 0), None))
    csv.field_size_limit(RECORD_LIMIT)
    lines = itertools.islice(read_lines(path, encoding), above + 1, None)
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=separator != "\t",
    )
    width, line = max(index for index, name in enumerate(header) if name) + 1, above + 2
    warned = False
    try:
        for cells in reader:
            if "".join(cells).strip() and [cell.strip() for cell in cells] != header:
                if len(cells) < width or "".join(cells[len(header) :]).strip():
                    raise UsageError(
                        f"{path}, line {line}, has {len(cells)} cell(s) where the header has {width}; fix the row."
                    )
                if not warned and (warned := _looks_fused(cells, separator, len(header))):
                    note(f"Warning: {path}, line {line}, opens a quotation that runs over what may be whole rows.")
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = above + 2 + reader.line_num
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}, has a stray quotation mark ({error}); fix the row.") from error


def _looks_fused(cells: list[str], separator: str, width: int) -> bool:
    """Two stray quotation marks in a CSV make one cell of the rows between them."""
    lines = separator.join(cells).split("\n")
    return len(lines) > 1 and width > 1 and all(line.count(separator) == width - 1 for line in lines)


def _without_header(top: list[str]) -> tuple[int, str, list[str]] | None:
    for pattern, header in _HEADERLESS.items():
        if all(re.match(pattern, line.replace('"', "").rstrip()) for line in top if line.strip()):
            return -1, "\t", header
    return None


def _find_header(path: Path, top: list[str], expected: set[str]) -> tuple[int, str, list[str]]:
    """The split of a line that names most of the expected columns; the earliest, if several do."""
    splits = [
        (
            above,
            separator,
            [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))],
        )
        for above, line in enumerate(top)
        for separator in _SEPARATORS
        if line.strip() and len(line) < 10_000
    ]
    require(splits, f"{path} has no header; put a line of column names first.")

    def known(cells: list[str]) -> int:
        return len(expected & {cell.casefold() for cell in cells})

    best = max(splits, key=lambda split: known(split[2]))
    if not known(best[2]):
        divided = [(separator, cells) for _, separator, cells in splits if sum(map(bool, cells)) > 1]
        lines = Counter(separator for separator, _ in divided)  # a title may hold another separator
        first = max(divided, key=lambda split: lines[split[0]])[1] if divided else splits[0][2]
        raise UsageError(
            f"{path} begins with the columns {', '.join(map(repr, first))[:300]}. Name the ones to use with --text "
            "(and --label), or, if that line is data, put a line of column names above it."
        )
    return best


def _tabs_are_quoted(lines: Iterable[str]) -> bool:
    """In a data set's TSV a quotation mark is text. A spreadsheet quotes every cell that holds one, and doubles it."""
    pending, found = "", False
    for line in lines:
        if not pending and '"' not in line:
            continue
        pending += line
        if pending.count('"') % 2 and len(pending) < 100_000:  # perhaps a line break inside a cell
            continue
        if not re.fullmatch(rf'(?:(?:{_QUOTED.pattern}|[^"\t\n]*+)(?:\t|\n?\Z))*+', pending):
            return False
        if "\n" in pending.rstrip("\n") and any("\n" in cell and "\t" in cell for cell in _QUOTED.findall(pending)):
            return False  # two stray marks that would fuse rows
        pending, found = "", True
    return found and not pending
