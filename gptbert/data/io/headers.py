"""Finding the header among a table's first rows, and naming the cells below it. Text files and workbooks share this."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gptbert.console import note_once
from gptbert.errors import UsageError, require

TOP_ROWS = 20  # in which a header is looked for

Cells = list[str]


def known_names(cells: Iterable[str], expected: Iterable[str]) -> int:
    """How many of the expected columns a row names."""
    return len({cell.strip().casefold() for cell in cells} & {name.casefold() for name in expected if name})


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_index(rows: Sequence[Cells], expected: Sequence[str]) -> int | None:
    """The row that names most of the expected columns. A row of data that happens to hold such a name is no header."""
    best, most = None, 0
    for index, cells in enumerate(rows):
        known = known_names(cells, expected)
        alike = [_filled(above) == _filled(cells) for above in rows[max(0, index - 2) : index]]
        among_data = known == 1 and alike[-1:] == [True] and (alike == [True, True] or any(map(str.isdecimal, cells)))
        # pandas leaves the name of its index empty.
        under_header = best == 0 and _filled(rows[0][1:]) >= max(1, _filled(cells[1:]))
        if known > most and not among_data and not under_header:
            best, most = index, known
    return best


def find_header(name: str, readings: Mapping[str, Sequence[Cells]], expected: Sequence[str]) -> tuple[str, int]:
    """Of several readings of the first rows, such as one for each separator, the best one and its header's index."""
    found = {key: index for key, rows in readings.items() if (index := header_index(rows, expected)) is not None}
    if not found:
        raise no_header(name, readings)
    key = max(found, key=lambda key: (known_names(readings[key][found[key]], expected), -found[key]))
    if titles := sum(map(bool, map(_filled, readings[key][: found[key]]))):
        note_once(f"The header of {name} is its row {found[key] + 1}; the {titles} row(s) above are taken for titles.")
    return key, found[key]


def no_header(name: str, readings: Mapping[str, Sequence[Cells]]) -> UsageError:
    rows = [(key, cells) for key, own in readings.items() for cells in own if _filled(cells)]
    if not rows:
        return UsageError(f"{name} has no header; name its columns with --columns.")
    divided = [(key, cells) for key, cells in rows if _filled(cells) > 1]
    counts = Counter(key for key, _ in divided)  # a title may hold another separator
    first = max(divided, key=lambda row: counts[row[0]])[1] if divided else rows[0][1]
    return UsageError(
        f"{name} begins with the columns {', '.join(repr(cell.strip()) for cell in first)[:300]}. Name the ones to use "
        "with --text (and --label). If that row is data, put a line of column names above it, or name every column in "
        "order, as in --columns label text. If it is wrongly divided, give --separator, which may be ' '."
    )


def is_given_header(name: str, first: Cells, columns: Sequence[str], expected: Sequence[str]) -> bool:
    """Whether a table whose columns the user named has that header anyway, as a dev set beside a training set may."""
    named = [(cell.strip().casefold(), given.casefold()) for cell, given in zip(first, columns, strict=False) if given]
    if len(first) >= len(columns) > 1 and all(cell == given for cell, given in named):
        return True
    require(
        known_names(first, [*columns, *expected]) < 2,
        f"{name} has a header ({', '.join(first)[:200]}), which would be read as data; leave --columns out.",
    )
    return False


def checked_header(name: str, cells: Cells) -> Cells:
    header = [cell.strip() for cell in cells]
    named = list(filter(None, header))
    require(len(set(named)) == len(named), f"{name} has two columns of one name ({', '.join(named)}); rename one.")
    return header


def least_cells(header: Sequence[str]) -> int:
    return max(index for index, name in enumerate(header) if name) + 1


def fits(cells: Cells, header: Sequence[str]) -> bool:
    """Spreadsheets add empty cells at the end, and may leave out those that have no name."""
    return len(cells) >= least_cells(header) and not "".join(cells[len(header) :]).strip()


def named_rows(
    rows: Iterable[tuple[str, Cells]], header: Cells, blank_rows: bool, remedy: str = "fix the row"
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its cells by name. With `blank_rows`, a row of empty cells is kept."""
    named, least = [name for name in header if name], least_cells(header)
    for where, cells in rows:
        if not "".join(cells).strip():
            if blank_rows and (len(cells) > 1 or least == 1):  # in a wider table, a line with no separator is no row
                yield where, dict.fromkeys(named, "")
        elif [cell.strip() for cell in cells] == header and not (blank_rows and len(named) == 1):
            continue  # files that were joined repeat their header
        elif len(cells) == len(header) or fits(cells, header):
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
        else:
            raise UsageError(f"{where} has {len(cells)} cell(s) where the table has {least} column(s); {remedy}.")
