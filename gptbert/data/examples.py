"""Labelled examples for fine-tuning."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gptbert.data.files import find_files
from gptbert.data.records import Record, find_column, read_records
from gptbert.data.tfds import TfdsSource, is_tfds
from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike

# Column names that need no flags: GLUE's, and a few more in common use.
_TEXTS = [
    ("sentence1", "sentence2"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("#1 String", "#2 String"),
    ("text_a", "text_b"),
    ("sentence",),
    ("text",),
    ("text_a",),
]
_LABELS = [("label",), ("gold_label",), ("is_duplicate",), ("Quality",)]


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: Any = None
    where: str = "An example"  # for messages
    classes: tuple[str, ...] = ()  # in their order, if the source declares them


def read_examples(
    source: PathLike, text: Sequence[str], label: str | None, encoding: str, limit: int | None = None
) -> list[Example]:
    """`text` and `label` name the columns, in any letter case; left out, they are looked for among the usual names."""
    text_options, label_options = [tuple(text)] if text else _TEXTS, [(label,)] if label else _LABELS
    expected = list(itertools.chain(*text_options, *label_options))
    files: Iterator[Iterator[Record]] = (
        iter([TfdsSource(str(source)).records()])
        if is_tfds(source)
        else (read_records(path, encoding, expected) for path in find_files(source))
    )
    examples = itertools.chain.from_iterable(_examples(records, text_options, label_options) for records in files)
    found = list(itertools.islice(examples, limit))
    require(found, f"{source} holds no examples; give a header and some rows.")
    return found


def _examples(records: Iterator[Record], text_options: list[Any], label_options: list[Any]) -> Iterator[Example]:
    texts: list[str] = []
    for record in records:
        if not texts:
            texts, (label,) = _columns(record, text_options, "--text"), _columns(record, label_options, "--label")
        value = record.get(label)
        value = record.text(label).strip() if isinstance(value, str | bytes) else value
        if value is None or value == "" or value != value:
            raise UsageError(f"{record.where} has no label in {label!r}; label it, or remove it.")
        yield Example(
            tuple(record.text(column).strip() for column in texts), value, record.where, record.classes.get(label, ())
        )


def _columns(record: Record, options: list[tuple[str, ...]], flag: str) -> list[str]:
    matches = [[find_column(name, record.fields) or "" for name in option] for option in options]
    matches = [match for match in matches if all(match)]
    matches = [match for match in matches if not any(set(match) < set(other) for other in matches)]
    wanted = f"no column {' and '.join(map(repr, options[0]))} among" if len(options) == 1 else "the columns"
    require(len(matches) == 1, f"{record.where} has {wanted} {', '.join(record.fields)}; say which to use with {flag}.")
    return matches[0]
