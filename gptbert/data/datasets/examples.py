"""An example for a task, and reading those that are one text or a pair with a label."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gptbert.data.datasets import glue_files
from gptbert.data.datasets.line_files import labelled_parts
from gptbert.data.datasets.totals import refuse_totals
from gptbert.data.io.records import Record, find_column
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require

# Column names that need no flags: GLUE's, and a few more in common use.
_TEXTS = [*glue_files.TEXT_COLUMNS, ("text_a", "text_b"), ("text", "text_pair"), ("sentence",), ("text",), ("text_a",)]
LABELS = ("label", *glue_files.LABEL_COLUMNS)

_DASH = re.compile("[\u2010-\u2015\u2212\ufe63\uff0d]")
_NUMBER = re.compile(r"-?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?")


class Example(NamedTuple):
    """One labelled example, before tokenisation."""

    texts: tuple[str, ...]
    label: Any = None
    where: str = "An example"  # for messages
    classes: tuple[str, ...] = ()  # in their order, if the source declares them; a translation's two languages
    id: str | None = None  # the data set's own
    unordered: bool = False  # the pair is known to mean the same either way round
    words: tuple[tuple[int, int], ...] | None = None  # slices of the text, if it came divided
    document: int | None = None  # neighbours with the same number are context for each other
    extra: Mapping[str, Any] = {}  # the task's `extra_columns`


def read_examples(source: Source, labels: Sequence[str] = LABELS, read_label: Any = None) -> list[Example]:
    """Columns are named in any letter case; left out, they are looked for among the usual names."""
    text_options = [source.text] if source.text else _TEXTS
    label_options = [(name,) for name in ([source.label] if source.label else labels)]
    first = source.items[0] if source.items is not None else None
    width = len(first) - source.labelled if isinstance(first, list | tuple) else 0
    positional = [*(source.text or (("text_a", "text_b") if width == 2 else ("text",))), label_options[0][0]]
    expected = list(itertools.chain(*text_options, *label_options))
    if source.is_files:
        parts = labelled_parts(source, source.files(), expected)
    else:
        parts = source.parts(expected, positional if source.labelled else positional[:-1])
    examples = source.take(
        example
        for part in parts
        for example in _examples(part, text_options, label_options if source.labelled else [], read_label or label_in)
    )
    if source.labelled:
        refuse_totals([example[:3] for example in examples])
    if source.labelled and source.columns and source.is_files:
        _refuse_header(examples, len(source.files()))
    return examples


def _refuse_header(examples: Sequence[Example], files: int) -> None:
    """Where the columns are named by the user, a header with other names would become a class of its own."""
    counts = collections.Counter(str(example.label) for example in examples)
    first = examples[0]
    own = counts.pop(name := str(first.label))
    require(
        own > files or _NUMBER.fullmatch(name) or not counts or min(counts.values()) < 10 * files,
        f"{first.where} alone has the label {name:.40}, so it seems to be a header; use --text and --label in place "
        "of --columns. If it is data, move it down.",
    )


def _examples(
    records: Iterator[Record], text_options: list[Any], label_options: list[Any], read_label: Any
) -> Iterator[Example]:
    names: Any = None
    texts: list[str] = []
    for record in records:
        if record.fields.keys() != names:  # records of JSON need not have the same fields
            found = _columns(record, text_options, "--text")
            require(
                names is None or len(found) == len(texts),
                f"{record.where} has {len(found)} text(s), unlike the first record; fix it.",
            )
            names, texts = record.fields.keys(), found
            label = _columns(record, label_options, "--label")[0] if label_options else ""
            classes = record.classes.get(label, ())
            unordered = bool(glue_files.SIMILARITY & {texts[0].casefold(), *classes})
        cells = tuple(record.text(column).strip() for column in texts)
        require(
            any(cells) or len(cells) < 2 or not label,
            f"{record.where} has neither text of its pair; if it is a row of totals or units, remove it.",
        )
        yield Example(
            cells, read_label(record, label) if label else None, record.where, classes, id_of(record), unordered
        )


def with_extra_columns(examples: list[Example], source: Source, columns: Sequence[str]) -> list[Example]:
    """Each example gets those columns of its own record, as numbers."""
    if not columns:
        return examples
    wanted = {example.where for example in examples}
    header = [*columns, *source.text, *filter(None, [source.label]), *itertools.chain(*_TEXTS), *LABELS]
    records = {record.where: record for record in source.records(header) if record.where in wanted}
    require(
        wanted <= records.keys(),
        f"The examples of {source.name} are not one to a record, so they cannot have the columns {', '.join(columns)}.",
    )
    return [
        example._replace(extra={name: _number(records[example.where], name) for name in columns})
        for example in examples
    ]


def _number(record: Record, name: str) -> np.float32:
    value = record.get(record.column(name))
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(with_plain_minus(value))):
            return np.float32(number)
    raise UsageError(f"{record.where} has {value!r:.40} in {name!r}; give a number such as 2 or 0.5.")


def with_plain_minus(cell: Any) -> Any:
    """Word processors, web pages and some locales write a number's minus as another character."""
    if not isinstance(cell, str) or cell.isascii():
        return cell
    return plain if _NUMBER.fullmatch(plain := _DASH.sub("-", cell.strip())) else cell


def label_in(record: Record, column: str) -> Any:
    value = record.get(column)
    value = with_plain_minus(record.text(column).strip()) if isinstance(value, str | bytes) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or value == "" or value != value:
        raise UsageError(
            f"{record.where} has no label in {column!r}; label it, or remove it. An unlabelled split is for predict."
        )
    return value


def id_of(record: Record) -> str | None:
    column = record.find("idx", "index", "id")
    value = None if column is None else record.get(column)
    return value.decode(errors="replace") if isinstance(value, bytes) else None if value is None else str(value).strip()


def _columns(record: Record, options: list[tuple[str, ...]], flag: str) -> list[str]:
    matches = [[find_column(name, record.fields) or "" for name in option] for option in options]
    matches = [match for match in matches if all(match)]
    matches = [match for match in matches if not any(set(match) < set(other) for other in matches)]
    wanted = f"no column {' and '.join(map(repr, options[0]))} among" if len(options) == 1 else "the columns"
    unlabelled = " An unlabelled split is for predict." if flag == "--label" and not matches else ""
    require(
        len(matches) == 1,
        f"{record.where} has {wanted} {', '.join(record.fields)}; say which to use with {flag}.{unlabelled}",
    )
    return matches[0]
