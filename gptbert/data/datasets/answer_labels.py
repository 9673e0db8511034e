"""Which choice a label means. That is decided once for a data set, since one row can be read in several ways."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gptbert.data.datasets.examples import label_in
from gptbert.data.io.records import Record
from gptbert.errors import UsageError


class Labelled(NamedTuple):
    record: Record
    column: str
    choices: Sequence[str]
    first: int | None = None  # the number of the first choice, where the layout tells


def answer_indices(rows: Sequence[Labelled]) -> list[int]:
    """Labels are the choices' own texts, declared classes, letters, or numbers from 0 or from 1."""
    labels = [str(label_in(row.record, row.column)) for row in rows]
    numbers = [int(match[1]) if (match := re.fullmatch(r"(\d+)(?:[.,]0+)?", label)) else -1 for label in labels]
    readings = {
        "text": [_by_text(label, row.choices) for label, row in zip(labels, rows, strict=True)],
        "class": [
            _by_text(label, row.record.classes.get(row.column, ())) for label, row in zip(labels, rows, strict=True)
        ],
        "letter": [ord(label[0].lower()) - ord("a") if re.fullmatch(r"[A-Za-z]\.?", label) else -1 for label in labels],
        **{f"number from {n}": [number - n for number in numbers] for n in (0, 1) if rows[0].first in (None, n)},
    }
    misfits = {
        name: [at for at, index in enumerate(indices) if not 0 <= index < len(rows[at].choices)]
        for name, indices in readings.items()
    }
    fitting = [name for name in readings if not misfits[name]]
    if not fitting:
        at = min(misfits.values(), key=len)[0]
        raise UsageError(
            f"{rows[at].record.where} has {labels[at]!r:.40} in {rows[at].column!r}, which names none of its "
            f"{len(rows[at].choices)} choices as the other labels do; fix it. An unlabelled split is for predict."
        )
    # Classes such as A to D only count the choices, so a choice that reads "C" says nothing about their order.
    if fitting[0] == "class" and all(readings[name] != readings["class"] for name in fitting[1:]):
        for row, label, spelt, declared in zip(rows, labels, readings["text"], readings["class"], strict=True):
            if spelt not in (-1, declared):
                raise UsageError(
                    f"{row.record.where} has {label!r}, which is choice {spelt + 1} but class {declared + 1}; "
                    f"give the choices in the order of the classes: {', '.join(row.record.classes[row.column])}."
                )
    rivals = [name for name in fitting if name.startswith("number") and readings[name] != readings[fitting[0]]]
    # Labels that are all texts, and could be numbers from 0 or from 1 alike, are texts.
    if (
        rivals
        and not (fitting[0] == "text" and {"number from 0", "number from 1"} <= set(fitting))
        and fitting[0] != "class"
    ):
        raise UsageError(
            f"{rows[0].record.where} and the rest have labels in {rows[0].column!r} that could each be a choice's "
            f"{fitting[0]} or its {rivals[0]}; write them as letters, A for the first."
        )
    return readings[fitting[0]]


def _by_text(label: str, choices: Sequence[str]) -> int:
    texts = [choice.strip() for choice in choices]
    if label not in texts:
        label, texts = label.casefold(), [text.casefold() for text in texts]
    return texts.index(label) if label in texts else -1
