"""Where examples come from: files, TensorFlow Datasets, or the user's own Python objects."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gptbert.data.io.files import find_files, format_of, is_location, is_tfds, read_lines, text_encoding
from gptbert.data.io.records import Record, read_records
from gptbert.data.io.tfds import TfdsSource
from gptbert.errors import UsageError, require

T = TypeVar("T")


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
    """Those that a user named."""

    text: tuple[str, ...] = ()
    label: str | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """`locations` are files, folders, globs or tfds:NAME[:SPLIT]. Without any, `items` holds the examples."""

    locations: tuple[Any, ...] = ()
    items: Any = None  # anything with a length and integer indices
    text: tuple[str, ...] = ()  # columns, where the usual names do not apply
    label: str | None = None
    encoding: str = "utf-8-sig"
    limit: int | None = None
    labelled: bool = True  # if not, labels are neither needed nor read

    @classmethod
    def of(cls, data: Any, text: str | Sequence[str] = (), encoding: str = "utf-8", **options: Any) -> "Source":
        options |= {"text": (text,) if isinstance(text, str) else tuple(text), "encoding": text_encoding(encoding)}
        if is_location(data):
            return cls((data,), **options)
        require(
            hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping),
            f"Give a path, or a list of examples, and not a {type(data).__name__}.",
        )
        if hasattr(data, "iloc"):  # a data frame's indices are its columns
            data = data.to_dict("records")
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
        # A column's number says nothing of another file.
        text = () if any(map(str.isdecimal, columns.text)) else columns.text
        label = None if not self.labelled or (columns.label or "").isdecimal() else columns.label
        return dataclasses.replace(self, text=self.text or text, label=self.label or label)

    def files(self, any_format: bool = False) -> list[Path]:
        return [path for location in self.locations for path in find_files(location, any_format)]

    def parts(self, expected: Sequence[str], positional: Sequence[str] = ()) -> Iterator[Iterator[Record]]:
        """The records of each file. `expected` helps to find a header; `positional` names the items of a tuple."""
        if not self.locations:
            yield (_record(self.items[index], index, positional) for index in range(len(self.items)))
        for location in self.locations:
            if is_tfds(location):
                yield TfdsSource(location).records()
            else:
                yield from (self._of_file(path, expected) for path in find_files(location))

    def _of_file(self, path: Path, expected: Sequence[str]) -> Iterator[Record]:
        """Unlabelled plain text with no header is a text on each line."""
        if not self.labelled and not self.text and format_of(path) == "text":
            first = next((line for line in read_lines(path, self.encoding) if line.strip()), "")
            if not {cell.strip().casefold() for cell in first.split("\t")} & set(map(str.casefold, expected)):
                lines = enumerate(read_lines(path, self.encoding), 1)
                return (Record(f"{path}, line {n},", _line_cells(line, expected)) for n, line in lines if line.strip())
        return read_records(path, self.encoding, expected)

    def records(self, expected: Sequence[str], positional: Sequence[str] = ()) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.parts(expected, positional))

    def take(self, examples: Iterable[T]) -> list[T]:
        found = list(itertools.islice(examples, self.limit))
        require(found, f"{self.name} holds no examples; give a header and some rows.")
        return found

    def refuse_columns(self, reason: str) -> None:
        require(not (self.text or self.label), f"{reason}, so text and label have no effect; leave them out.")


def _line_cells(line: str, expected: Sequence[str]) -> dict[str, str]:
    """A tab divides the two texts of a pair."""
    line = line.rstrip("\n")
    return (
        dict(zip(("text_a", "text_b"), line.split("\t", 1), strict=False))
        if "text_a" in expected
        else {expected[0]: line}
    )


def _record(item: Any, index: int, positional: Sequence[str]) -> Record:
    where = f"Item {index} of the list"
    if isinstance(item, Mapping):
        return Record(where, {str(name): value for name, value in item.items()})
    if not isinstance(item, list | tuple) or len(item) != len(positional):
        wanted = f", or a tuple of {', '.join(positional)}" if positional else ""
        raise UsageError(f"{where} is {item!r:.60}; give a dictionary of named columns{wanted}.")
    return Record(where, dict(zip(positional, item, strict=True)))
