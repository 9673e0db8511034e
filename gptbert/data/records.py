"""Records with named columns, from JSON Lines, Parquet and tables."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from gptbert.data.files import format_of, open_seekable, read_lines
from gptbert.data.tables import read_table
from gptbert.errors import UsageError, require


class Record(NamedTuple):
    where: str  # for messages: a file and a line
    fields: dict[str, Any]
    classes: Mapping[str, tuple[str, ...]] = {}  # for columns whose source declares them

    def get(self, column: str) -> Any:
        if column not in self.fields:
            raise UsageError(f"{self.where} has no column {column!r}; it has {', '.join(self.fields)}.")
        return self.fields[column]

    def text(self, column: str) -> str:
        value = self.get(column)
        try:
            return (value if isinstance(value, bytes) else value.encode()).decode()
        except (AttributeError, UnicodeError) as error:
            raise UsageError(
                f"{self.where} has {value!r:.40} in {column!r}, not valid text; mend the record."
            ) from error


def read_records(path: Path, encoding: str, expected: Sequence[str]) -> Iterator[Record]:
    """`expected` names columns by which a table's header can be told from a title above it."""
    kind = format_of(path)
    if kind == "parquet":
        return _read_parquet(path)
    if kind == "json":
        return _read_json_lines(path, encoding)
    return (Record(f"{path}, line {line},", fields) for line, fields in read_table(path, encoding, expected))


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of that name, whatever its case."""
    matches = [column for column in columns if column.casefold() == name.casefold()]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def _read_json_lines(path: Path, encoding: str) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.isspace():
            continue
        where = f"{path}, line {number},"
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{where} is not JSON ({error}); give one object on each line.") from error
        require(isinstance(fields, dict), f"{where} is not a JSON object; give one object on each line.")
        yield Record(where, fields)


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        with open_seekable(path) as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, fields in enumerate(rows, 1):
                yield Record(f"{path}, row {number},", fields)
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read {path} as Parquet ({error}); check that the file is whole.") from error
