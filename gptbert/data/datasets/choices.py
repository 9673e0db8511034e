"""Multiple-choice examples. An example's texts are a passage, a question (either may be empty) and the candidates."""

import re
from collections.abc import Iterator, Sequence

from gptbert.data.datasets import choice_sets
from gptbert.data.datasets.answer_labels import Labelled, answer_indices
from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.io.records import Record, is_blank
from gptbert.data.io.source import Source
from gptbert.errors import require

_PASSAGES = ("article", "context", "passage", "premise", "sent1")
_QUESTIONS = ("question", "goal")
_LISTS = ("choices", "options", "endings", "candidates")
_NUMBERED = re.compile(r"(?:sol|ending|choice|option|RandomFifthSentenceQuiz)[ _]?(\d+)", re.IGNORECASE)
_LABELS = ("label", "answer", "answerKey", "AnswerRightEnding")


def read_choices(source: Source, candidates: Sequence[str] = (), verbatim: bool = False) -> list[Example]:
    """PIQA, RACE, Story Cloze, SWAG, COPA, ARC, SIQA and the Winograd schemas need no column names.

    Unless `verbatim`, texts lose the spaces round them.
    """
    require(len(source.text) <= 2, "text names a passage's column, and perhaps a question's; name no more.")
    rows = (row for record in _records(source, candidates) for row in choice_sets.questions_in(record, source.labelled))

    def example(row: Record, choices: Sequence[str], label: int | None = None) -> Example:
        texts = (*_context(row, source), *choices)
        return Example(texts if verbatim else tuple(map(str.strip, texts)), label, row.where, id=id_of(row))

    if not source.labelled:
        return source.take(example(row, _candidates(row, candidates, source)[0]) for row in rows)
    names = [source.label] if source.label else _LABELS
    options = ((row, *_candidates(row, candidates, source)) for row in rows)
    labelled = [Labelled(row, row.column(*names), texts, first) for row, texts, first in options]
    labels = answer_indices(labelled) if labelled else []  # from every row, whatever the limit
    return source.take(example(row.record, row.choices, label) for row, label in zip(labelled, labels, strict=True))


def _records(source: Source, candidates: Sequence[str]) -> Iterator[Record]:
    usual = [*_PASSAGES, *_QUESTIONS, *_LABELS, *choice_sets.STORY_COLUMNS]
    expected = [*source.text, *candidates, source.label or "", *usual]
    if source.is_files:
        return choice_sets.records_of_files(source, expected)
    return source.records(expected, ["context", "choices", "label"][: 2 + source.labelled])


def _context(record: Record, source: Source) -> tuple[str, str]:
    if source.text:
        passage, question, *_ = [*(record.text(record.column(name)).strip() for name in source.text), ""]
    elif (story := choice_sets.story_cloze_passage(record)) is not None:
        passage, question = story, ""
    else:
        columns = record.find(*_PASSAGES), record.find(*_QUESTIONS, "sentence")
        require(
            any(columns), f"{record.where} has the columns {', '.join(record.fields)}; name the context with --text."
        )
        passage, question = (record.text(column) if column else "" for column in columns)
    return passage, question


def _candidates(record: Record, named: Sequence[str], source: Source) -> tuple[list[str], int | None]:
    """The candidates, and the number by which labels mean the first, if the layout tells."""
    numbered = sorted((int(match[1]), name) for name in record.fields if (match := _NUMBERED.fullmatch(name)))
    columns = [record.column(name) for name in named] or [name for _, name in numbered]
    columns = columns or choice_sets.lettered_answers(record) or [record.find(*_LISTS) or ""]
    require(
        columns[0], f"{record.where} has the columns {', '.join(record.fields)}; name the candidates with --candidates."
    )
    cells = [record.get(column) for column in columns]
    while len(cells) > 2 and is_blank(cells[-1]):  # a row with fewer candidates
        cells.pop()
    if len(columns) == 1:
        record.refuse_written_list(columns[0])
    texts = [text for name in columns[: len(cells)] for text in record.texts(name)]
    texts = texts if named else choice_sets.with_swag_opening(record, texts)
    require(len(texts) > 1, f"{record.where} has {len(texts)} candidate(s); give two or more.")
    if (first := choice_sets.first_label(record)) is not None:
        return texts, first
    from_python = source.items is not None and isinstance(source.items[0], list | tuple)
    return texts, 0 if from_python or record.find("ending0", "choice0", "option0") else None
