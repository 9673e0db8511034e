"""What a user may say about how a table is written. Runs, evaluations and sources all have these fields."""

import dataclasses
from typing import Any, Literal

from gptbert.errors import require
from gptbert.settings import check_fields, setting, usual

_SPELT_SEPARATORS = {"\\t": "\t", "tab": "\t", "space": " "}  # a shell makes these hard to type
_UNNAMED = "_"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSettings:
    columns: tuple[str, ...] = setting(
        usual(()), "Names for the columns of a table that has no header, in order; _ skips a column."
    )
    separator: str | None = setting(
        None, r"Between cells, such as ';' or '\t'. With ' ', the last column takes the rest of the line."
    )
    quoting: Literal["csv", "none"] | None = setting(
        None, "csv: quotation marks enclose cells, as pandas writes them. none: they are text."
    )
    sheet: str | None = setting(None, "The sheet of a workbook; by default the one that has the columns.")


TABLE_FIELDS = tuple(field.name for field in dataclasses.fields(TableSettings))


def table_options(settings: TableSettings) -> dict[str, Any]:
    """Those that were given, as keyword arguments."""
    return {name: value for name in TABLE_FIELDS if (value := getattr(settings, name)) not in (None, ())}


def checked_table(**options: Any) -> TableSettings:
    """With the separator as it is in the file, and an empty name for each column to skip."""
    check_fields(table := TableSettings(**options))
    separator = _SPELT_SEPARATORS.get(table.separator or "", table.separator)
    require(
        separator is None or (separator and not set(separator) & set('"\r\n\0')),
        f"separator is {separator!r}; give what stands between two cells, such as ',' or '\\t'.",
    )
    require(
        table.quoting != "csv" or len(separator or "") < 2,
        "Quoted cells need a separator of one character; leave quoting out.",
    )
    columns = tuple("" if name.strip() == _UNNAMED else name.strip() for name in table.columns)
    named = [name.casefold() for name in columns if name]
    require(
        not columns or 0 < len(named) == len(set(named)),
        f"columns is {' '.join(table.columns)}; name at least one column, and none twice.",
    )
    require(
        len(columns) != 1 or not set(columns[0]) & set(",;\t"),
        f"columns is the one name {''.join(columns)!r}; give each name on its own, as in --columns label text.",
    )
    return dataclasses.replace(table, columns=columns, separator=separator)
