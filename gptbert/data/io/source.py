"""Where examples come from: files, TensorFlow Datasets, or the user's own Python objects."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from gptbert.console import note_once
from gptbert.data.datasets.glue_files import with_known_columns
from gptbert.data.io.files import find_files, format_of, is_location, is_tfds, read_lines, text_encoding
from gptbert.data.io.headers import known_names
from gptbert.data.io.records import Record, named_record, read_records
from gptbert.data.io.table_settings import TABLE_FIELDS, TableSettings, checked_table, table_options
from gptbert.data.io.tfds import TfdsSource
from gptbert.errors import UsageError, require
from gptbert.store.files import as_path, file_identity

T = TypeVar("T")

_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*\w|.* (?:id|no\.?|number|#)", re.IGNORECASE)


def named_locations(given: Iterable[Any], default: Callable[[str], str] = str) -> dict[str, str]:
    """Each is LOCATION or NAME=LOCATION."""
    named: dict[str, str] = {}
    for location in map(str, given):
        name, _, rest = location.partition("=")
        if not (rest and re.fullmatch(r"[\w-]+", name)) or os.path.exists(location):
            name, rest = default(location), location
        require(name not in named, f"Two sources are named {name}; give each as NAME=SOURCE.")
        named[name] = rest
    return named


class Columns(NamedTuple):
    """Those that a user named for fine-tuning."""

    text: tuple[str, ...] = ()
    label: str | None = None
    unordered: bool = False  # nothing declared the order of the classes, so a number in the label column names none


@dataclasses.dataclass(frozen=True)
class Source(TableSettings):
    """`locations` are files, folders, globs or tfds:NAME[:SPLIT]. Without any, `items` holds the examples."""

    locations: tuple[Any, ...] = ()
    items: Any = None  # anything with a length and integer indices
    text: tuple[str, ...] = ()  # columns, where the usual names do not apply
    label: str | None = None
    encoding: str = "utf-8-sig"
    limit: int | None = None
    labelled: bool = True  # if not, labels are neither needed nor read, and a blank line or row is an example
    streamed: bool = False  # unlabelled examples are read as they are used, and come as an iterator
    held_out: tuple[str, ...] = ()  # files that are not read, even if a folder or a glob covers them

    @classmethod
    def of(cls, data: Any, text: str | Sequence[str] = (), encoding: str = "utf-8", **options: Any) -> "Source":
        options |= {"text": (text,) if isinstance(text, str) else tuple(text), "encoding": text_encoding(encoding)}
        options |= vars(checked_table(**{name: options[name] for name in TABLE_FIELDS if name in options}))
        if is_location(data):
            return cls((data,), **options)
        require(
            hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping),
            f"Give a path, or a list of examples, and not a {type(data).__name__}.",
        )
        if hasattr(data, "iloc"):  # a data frame's indices are its columns
            data = data.to_dict("records") if hasattr(data, "columns") else data.tolist()
        elif hasattr(data, "to_pylist") or hasattr(data, "to_dicts"):  # Arrow's tables, and Polars' data frames
            data = data.to_pylist() if hasattr(data, "to_pylist") else data.to_dicts()
        require(len(data), "The list of examples is empty; give some.")
        return cls(tuple(data), **options) if is_location(data[0]) else cls(items=data, **options)

    @property
    def name(self) -> str:
        return " + ".join(map(str, self.locations)) or "the given list"

    @property
    def is_files(self) -> bool:
        return bool(self.locations) and not any(map(is_tfds, self.locations))

    def defaulting_to(self, columns: Columns) -> "Source":
        if not self.locations and not isinstance(self.items[0], Mapping):  # a tuple's items have no names
            return self
        files = self.files(True) if self.is_files and not self.labelled and not table_options(self) else []
        if files and all(format_of(path) == "text" and "\t" not in self.first_line(path) for path in files):
            return self  # nor have lines of text
        # A column's number says nothing of another file.
        text = () if any(map(str.isdecimal, columns.text)) else columns.text
        label = None if not self.labelled or (columns.label or "").isdecimal() else columns.label
        return dataclasses.replace(self, text=self.text or text, label=self.label or label)

    def files(self, any_format: bool = False) -> list[Path]:
        return [path for location in self.locations for path in self.files_at(location, any_format)]

    def files_at(self, location: Any, any_format: bool = False) -> list[Path]:
        found = find_files(location, any_format)
        if not self.held_out or _names_a_file(location, found):
            return found
        held = set(map(file_identity, self.held_out))
        kept = [path for path in found if file_identity(path) not in held]
        require(kept, f"Every file of {location} is held out for scoring; give other files, or name a file for both.")
        if left := [path.name for path in found if file_identity(path) in held]:
            note_once(f"{location} is read without {len(left)} held-out file(s), such as {left[0]}.")
        return kept

    def without(self, scored: Iterable["Source"]) -> "Source":
        """Leaves out the files of those sources. What this one names itself, as a file or as they do, stays."""
        own = {_spelt_out(each) for each in self.locations if not is_tfds(each)}
        if all(_names_a_file(each, find_files(each, any_format=True)) for each in own):
            return self
        others = [each for source in scored for each in source.locations if not is_tfds(each)]
        files = [path for each in others if _spelt_out(each) not in own for path in find_files(each, any_format=True)]
        return dataclasses.replace(self, held_out=tuple(map(str, files)))

    @property
    def is_plain_text(self) -> bool:
        return self.is_files and not table_options(self) and all(format_of(path) == "text" for path in self.files())

    def parts(
        self, expected: Sequence[str], positional: Sequence[str] = (), blank_rows: bool = False
    ) -> Iterator[Iterator[Record]]:
        """The records of each file. `expected` helps to find a header; `positional` names the items of a tuple.

        Rows of empty cells are left out of labelled data, unless they mean something in the layout: `blank_rows`.
        """
        if not self.locations:
            records = (_record(self.items[index], index, positional) for index in range(len(self.items)))
            if classes := _declared_classes(self.items):
                records = (named_record(each.where, each.fields, classes) for each in records)
            yield self._kept(records, blank_rows)
        for location in self.locations:
            if is_tfds(location):
                yield TfdsSource(location).records(expected if self.labelled else ())
            else:
                yield from (self.records_of(path, expected, blank_rows) for path in self.files_at(location))

    def records_of(self, path: Path, expected: Sequence[str], blank_rows: bool = False) -> Iterator[Record]:
        """Of one file. Unlabelled plain text has a text on each line."""
        if self._is_lines(path, expected):
            return self.lines_of(path, expected)
        table, blank_rows = with_known_columns(path, self.encoding, self), blank_rows or not self.labelled
        return self._kept(read_records(path, self.encoding, expected, table, blank_rows=blank_rows), blank_rows)

    def _kept(self, records: Iterator[Record], blank_rows: bool) -> Iterator[Record]:
        if not self.labelled:  # a missing text is an empty one, as it is in a table
            return (each._replace(missing_text="") for each in records)
        # A record of one field is a line of running text, in which a blank one counts.
        return (each for each in records if blank_rows or len(each.fields) < 2 or not each.is_blank)

    def first_line(self, path: Path) -> str:
        return next((line for line in read_lines(path, self.encoding) if line.strip()), "")

    def _is_lines(self, path: Path, expected: Sequence[str]) -> bool:
        """Any word may be a text, so only several names between tabs are a header."""
        if self.labelled or self.text or table_options(self) or format_of(path) != "text":
            return False
        cells = self.first_line(path).strip().split("\t")
        names = all(known_names([cell], expected) or _COLUMN_NAME.fullmatch(cell) for cell in cells)
        return not (len(cells) > 1 and names and known_names(cells, expected))

    def lines_of(self, path: Path, expected: Sequence[str]) -> Iterator[Record]:
        """If the first text has a tab, and the layout has pairs, a tab divides the two texts of each line."""
        pairs = "text_a" in expected and "\t" in self.first_line(path)
        names = ("text_a", "text_b") if pairs else ("text" if "text_a" in expected else expected[0],)
        for number, line in enumerate(read_lines(path, self.encoding), 1):
            cells = line.removesuffix("\n").split("\t", len(names) - 1) if line.strip() else [""] * len(names)
            require(
                len(cells) == len(names),
                f"{path}, line {number}, has no tab, unlike the first line. Give a pair on every line or, "
                "if each whole line is one text, --columns text.",
            )
            yield Record(f"{path}, line {number},", dict(zip(names, cells, strict=True)))

    def records(self, expected: Sequence[str], positional: Sequence[str] = ()) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.parts(expected, positional))

    def take(self, examples: Iterable[T]) -> list[T]:
        """Up to the limit. If the source is `streamed`, the result can only be iterated over, once."""
        rest = itertools.islice(examples, self.limit)
        first = list(itertools.islice(rest, 1))
        require(first, f"{self.name} holds no examples; give a header and some rows.")
        return cast(list[T], itertools.chain(first, rest)) if self.streamed else [*first, *rest]

    def refuse_columns(self, reason: str) -> None:
        require(not (self.text or self.label), f"{reason}, so text and label have no effect; leave them out.")


def _spelt_out(location: Any) -> str:
    return str(as_path(location))


def _names_a_file(location: Any, found: Sequence[Path]) -> bool:
    return list(map(str, found)) == [_spelt_out(location)]


def refuse_unused_table_options(settings: TableSettings, data: Sequence[Any]) -> None:
    """Each applies to the files that it can, so that a table may be trained on and JSON Lines scored."""
    if not (given := table_options(settings)):
        return
    listed = [each for given in data for each in (given if isinstance(given, list | tuple) else [given])]
    named = [each for each in listed if is_location(each) and not is_tfds(each)]
    formats = {format_of(path) for each in named for path in find_files(each, any_format=True)}
    for name in given:
        served = {"columns": {"table", "text", "workbook"}, "sheet": {"workbook"}}.get(name, {"table", "text"})
        kind = "a workbook" if name == "sheet" else "a table in a file" if name == "columns" else "a CSV or TSV file"
        require(formats & served, f"{name} has no effect, as none of the data is {kind}; leave it out.")


def _declared_classes(items: Any) -> dict[str, tuple[str, ...]]:
    """A Hugging Face data set holds labels as numbers, and their names in its features."""
    if not isinstance(features := getattr(items, "features", None), Mapping):
        return {}
    kinds: dict[str, Any] = {column: getattr(kind, "feature", kind) for column, kind in features.items()}
    return {column: tuple(kind.names) for column, kind in kinds.items() if getattr(kind, "names", None)}


def _record(item: Any, index: int, positional: Sequence[str]) -> Record:
    where = f"Item {index} of the list"
    if isinstance(item, Mapping):
        return Record(where, {str(name): value for name, value in item.items()})
    if not isinstance(item, list | tuple) or len(item) != len(positional):
        wanted = f", or a tuple of {', '.join(positional)}" if positional else ""
        raise UsageError(f"{where} is {item!r:.60}; give a dictionary of named columns{wanted}.")
    return Record(where, dict(zip(positional, item, strict=True)))
