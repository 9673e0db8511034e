"""Records with named columns, from every kind of file: JSON, Parquet, tables and workbooks."""

import itertools
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet

from gptbert.data.io.files import format_of, open_seekable, read_lines, read_text
from gptbert.data.io.table_settings import TableSettings
from gptbert.data.io.tables import TextTable
from gptbert.data.io.workbooks import read_workbook
from gptbert.errors import UsageError, require
from gptbert.store.files import parse_json


class Record(NamedTuple):
    where: str  # for messages: a file and a line
    fields: dict[str, Any]
    classes: Mapping[str, tuple[str, ...]] = {}  # for columns whose source declares them
    missing_text: str | None = None  # what a null cell stands for, where it is allowed

    def get(self, column: str) -> Any:
        if column not in self.fields:
            raise UsageError(f"{self.where} has no column {column!r}; it has {', '.join(self.fields)}.")
        return self.fields[column]

    def find(self, *names: str) -> str | None:
        """The first of these columns that the record has, in any letter case."""
        return next(filter(None, (find_column(name, self.fields) for name in names)), None)

    def column(self, *names: str) -> str:
        if column := self.find(*names):
            return column
        raise UsageError(
            f"{self.where} has no column {' or '.join(map(repr, names))}; it has {', '.join(self.fields)}."
        )

    def texts(self, column: str) -> list[str]:
        """A cell that holds a list of texts, or one."""
        value = self.get(column)
        items = value if isinstance(value, list | tuple | np.ndarray) else [value]
        return [self._replace(fields={column: item}).text(column) for item in items]

    def refuse_written_list(self, column: str, json_too: bool = False) -> None:
        """pandas saves a list or a dictionary in a table's cell as Python would print it."""
        cell, written = self.get(column), r"\[\]|\[['{].*['}]\]|\{'\w+': .*\}" + r'|\[".*"\]' * json_too
        require(
            not (isinstance(cell, str) and re.fullmatch(written, cell.strip(), re.DOTALL)),
            f"{self.where} has a list written out as text in {column!r}; save the data as JSON Lines or Parquet.",
        )

    @property
    def is_blank(self) -> bool:
        return all(map(is_blank, self.fields.values()))

    def text(self, column: str) -> str:
        value = self.get(column)
        if not isinstance(value, str | bytes):
            if is_blank(value) and self.missing_text is not None:
                return self.missing_text
            if isinstance(value, numbers.Real) and not is_blank(value):  # such as 1984, which a table holds as text
                return str(value)
        try:
            return (value if isinstance(value, bytes) else value.encode()).decode()
        except (AttributeError, UnicodeError) as error:
            raise UsageError(
                f"{self.where} has {value!r:.40} in {column!r}, not valid text; fix the record."
            ) from error


def is_blank(cell: Any) -> bool:
    """Each container has its own empty cell: no text, null, or pandas' NaN."""
    if isinstance(cell, str | bytes):
        return not cell.strip()
    return cell is None or (isinstance(cell, float | np.floating) and bool(np.isnan(cell)))


def read_records(
    path: Path,
    encoding: str,
    expected: Sequence[str],
    table: TableSettings,
    *,
    blank_rows: bool = False,
    tidy: bool = False,
) -> Iterator[Record]:
    """`expected` names columns by which a table's header can be told from a title above it.

    A table's rows of empty cells are left out, unless `blank_rows`. For `tidy`, see `TextTable`.
    """
    kind = format_of(path)
    if kind == "parquet":
        return _read_parquet(path)
    if kind == "json":
        return read_json_records(path, encoding)
    if kind == "workbook":
        return itertools.starmap(Record, read_workbook(path, table, expected, blank_rows))
    return itertools.starmap(Record, TextTable(path, encoding, table, expected, tidy).rows(blank_rows))


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, whatever its case."""
    matches = [column for column in columns if column.casefold() == name.casefold()]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def read_json_records(path: Path, encoding: str) -> Iterator[Record]:
    """An object on each line; or one list or object over the whole file."""
    lines = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if not line.isspace())
    for index, (number, line) in enumerate(lines):
        where = f"{path}, line {number},"
        try:
            content = parse_json(line)
        except ValueError as error:
            if index:
                raise UsageError(f"{where} is not JSON ({error}); give one object on each line.") from error
            yield from _records_in(_whole_json(path, encoding, where), f"{path},")
            return
        yield from _records_in(content, where)


def _whole_json(path: Path, encoding: str, first_line: str) -> Any:
    text = read_text(path, encoding)
    try:
        return parse_json(text)
    except ValueError as error:
        raise UsageError(f"{first_line} is not JSON, and nor is the whole file ({error}); fix it.") from error


def _records_in(content: Any, where: str) -> Iterator[Record]:
    if isinstance(content, dict) and content.keys() <= {"data", "version"} and isinstance(content.get("data"), list):
        content = content["data"]
    elif isinstance(content, dict) and _is_by_column(content):
        content = [{name: cells[row] for name, cells in content.items()} for row in next(iter(content.values()))]
    for number, fields in enumerate(content if isinstance(content, list) else [content], 1):
        place = f"{where} item {number}," if isinstance(content, list) else where
        require(isinstance(fields, dict), f"{place} is not a JSON object; give objects with named fields.")
        yield Record(place, fields)


def _is_by_column(content: dict[str, Any]) -> bool:
    """By default pandas writes an object for each column, from the rows' numbers to the cells."""
    first = next(iter(content.values()), None)
    return (
        isinstance(first, dict)
        and bool(first)
        and all(map(str.isdecimal, first))
        and all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in content.values())
    )


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        with open_seekable(path) as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            classes = _declared_classes((file.schema_arrow.metadata or {}).get(b"huggingface"))
            for number, fields in enumerate(rows, 1):
                yield named_record(f"{path}, row {number},", fields, classes)
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read {path} as Parquet ({error}); check that the file is whole.") from error


def _declared_classes(metadata: bytes | None) -> dict[str, tuple[str, ...]]:
    """Hugging Face's Parquet files hold labels as numbers, and their names beside the schema."""
    try:
        features = parse_json(metadata or b"")["info"]["features"]
        kinds = {name: kind.get("feature", kind) for name, kind in features.items() if isinstance(kind, dict)}
        return {name: tuple(kind["names"]) for name, kind in kinds.items() if kind.get("_type") == "ClassLabel"}
    except (ValueError, KeyError, AttributeError, TypeError):
        return {}


def named_record(where: str, fields: dict[str, Any], classes: Mapping[str, tuple[str, ...]]) -> Record:
    """With the names of declared classes in place of their numbers."""

    def named(label: Any, names: tuple[str, ...]) -> Any:
        if np.ndim(label):
            return [named(each, names) for each in label]
        if not isinstance(label, int | np.integer):
            return label
        return names[label] if 0 <= label < len(names) else None  # -1 means unlabelled

    return Record(
        where, fields | {key: named(fields[key], names) for key, names in classes.items() if key in fields}, classes
    )
