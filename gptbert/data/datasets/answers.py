"""Questions on passages. An example's texts are the question and the passage, and its label holds the answers."""

import re
from typing import Any, NamedTuple

import numpy as np

from gptbert.console import note
from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.datasets.squad import questions_in
from gptbert.data.io.records import Record, is_blank
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require

MAY_BE_UNANSWERABLE = ("answerable", "unanswerable")  # the classes of an example in SQuAD 2.0's layout


class Answer(NamedTuple):
    text: str
    start: int | None  # None if the passage does not hold the text


def read_questions(source: Source, blank_is_none: bool = False) -> list[Example]:
    """SQuAD's nested JSON, or a row for each question. An empty list of answers means that there is none."""
    require(len(source.text) in (0, 2), "text must name two columns: the question's, and the passage's.")
    expected = [*source.text, source.label or "", "question", "context", "passage", "answer", "answers"]
    records = source.records(expected, ["question", "context", "answers"][: 2 + source.labelled])
    moved: list[str] = []
    examples = source.take(
        _example(row, source, moved, blank_is_none) for record in records for row in questions_in(record)
    )
    if not source.labelled:
        return examples
    absent = [each.where for each in examples for answer in each.label or () if answer.start is None]
    if moved:
        note(f"{len(moved):,} answer(s) are not at their offset, so the nearest match is used. {moved[0]} has one.")
    if absent:
        note(f"{len(absent):,} answer(s) are not in their passage: scored, but not trained on. {absent[0]} has one.")
    return examples


def _example(record: Record, source: Source, moved: list[str], blank_is_none: bool) -> Example:
    names: list[tuple[str, ...]] = [(name,) for name in source.text] or [("question",), ("context", "passage")]
    question, passage = (record.text(record.column(*options)) for options in names)
    classes = MAY_BE_UNANSWERABLE if record.find("is_impossible") else ()
    example = Example((question.strip(), passage), None, record.where, classes, id_of(record))
    if not source.labelled:
        return example
    answers, column = [], record.column(*([source.label] if source.label else ["answers", "answer"]))
    record.refuse_written_list(column)
    for text, offset in _given(record, column):
        starts = [match.start() for match in re.finditer(f"(?={re.escape(text)})", passage)]
        if offset is None:  # not the 5 of 2015
            starts = [m.start() for m in re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", passage, re.ASCII)] or starts
        answers.append(Answer(text, min(starts, key=lambda start: abs(start - (offset or 0)), default=None)))
        if starts and offset not in (None, answers[-1].start):
            moved.append(record.where)
    impossible = classes and str(record.get(record.column("is_impossible"))).casefold() in ("true", "1")
    require(answers or impossible or not classes, f"{record.where} has no answer, yet is not impossible; fix it.")
    require(
        answers or impossible or blank_is_none or isinstance(record.get(column), list | tuple | dict | np.ndarray),
        f"{record.where} has no answer in {column!r}; give one or, if a blank means none, set --unanswerable.",
    )
    return example._replace(label=() if impossible else tuple(answers))


def _given(record: Record, column: str) -> list[tuple[str, int | None]]:
    cell: Any = record.get(column)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # a data frame holds lists as arrays
    try:
        if isinstance(cell, dict):  # TFDS and Hugging Face keep a list of each
            cell = [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
        elif not isinstance(cell, list | tuple):
            start = record.find("answer_start")
            cell = [] if is_blank(cell) else [{"text": cell, "answer_start": start and record.get(start)}]
        given = []
        for answer in cell:
            text, start = (answer["text"], answer.get("answer_start")) if isinstance(answer, dict) else (answer, None)
            text = text.decode() if isinstance(text, bytes) else str(text)
            given.append(
                (
                    text.strip(),
                    None if start is None or is_blank(start) else int(float(start)) + len(text) - len(text.lstrip()),
                )
            )
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"{record.where} has {record.get(column)!r:.60} in {column!r}; give the answer's text, or SQuAD's JSON."
        ) from error
    return [(text, start) for text, start in given if text]
