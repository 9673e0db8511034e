"""Multiple-choice examples. An example's texts are a passage, a question (either may be empty) and the candidates."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from gptbert.console import note
from gptbert.data.datasets.answer_labels import Labelled, answer_indices
from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.io.files import ending_of, find_files, open_bytes, read_lines
from gptbert.data.io.records import Record, read_json_records, read_records
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require

_PASSAGES = ("article", "context", "passage", "premise", "sent1")
_QUESTIONS = ("question", "goal")
_LISTS = ("choices", "options", "endings", "candidates")
_NUMBERED = re.compile(r"(?:sol|ending|choice|option|RandomFifthSentenceQuiz)[ _]?(\d+)", re.IGNORECASE)
_LABELS = ("label", "answer", "answerKey", "AnswerRightEnding")
_STORY = [f"InputSentence{number}" for number in range(1, 5)]
_WSC273 = 273


def read_choices(source: Source, candidates: Sequence[str] = (), verbatim: bool = False) -> list[Example]:
    """PIQA, RACE, Story Cloze, SWAG, COPA, ARC and the Winograd schemas need no column names.

    Unless `verbatim`, texts lose the spaces round them.
    """
    require(len(source.text) <= 2, "text names a passage's column, and perhaps a question's; name no more.")
    rows = [row for record in _records(source, candidates) for row in _questions(record, source)]
    options = [_candidates(row, candidates, source) for row in rows]
    labels: Sequence[int | None] = [None] * len(rows)
    if source.labelled and rows:  # from every row, whatever the limit
        names = [source.label] if source.label else _LABELS
        labels = answer_indices(
            [Labelled(row, row.column(*names), *own) for row, own in zip(rows, options, strict=True)]
        )
    examples = source.take(
        Example((*_context(row, source), *texts), gold, row.where, id=id_of(row))
        for row, (texts, _), gold in zip(rows, options, labels, strict=True)
    )
    return examples if verbatim else [each._replace(texts=tuple(map(str.strip, each.texts))) for each in examples]


def _records(source: Source, candidates: Sequence[str]) -> Iterator[Record]:
    expected = [*source.text, *candidates, source.label or "", *_PASSAGES, *_QUESTIONS, *_LABELS, *_STORY]
    if not source.is_files:
        yield from source.records(expected, ["context", "choices", "label"][: 2 + source.labelled])
        return
    for location in source.locations:
        found = find_files(location, any_format=True)
        for path in [path for path in found if ending_of(path) == ".xml"] or _without_labels(found):
            if ending_of(path) == ".xml":
                yield from _schemas(path)
            elif ending_of(path) == ".txt" and next(read_lines(path, source.encoding), "").lstrip().startswith("{"):
                yield from read_json_records(path, source.encoding)  # RACE
            else:
                yield from _with_labels_beside(path, source, expected)


def _without_labels(paths: list[Path]) -> list[Path]:
    kept = [path for path in paths if not path.name.endswith("-labels.lst")]
    require(kept, f"{paths[0]} holds only labels; give the file of questions beside it.")
    return kept


def _with_labels_beside(path: Path, source: Source, expected: list[str]) -> Iterator[Record]:
    """PIQA keeps the labels of valid.jsonl in valid-labels.lst."""
    beside, records = (
        path.with_name(f"{path.name.split('.')[0]}-labels.lst"),
        read_records(path, source.encoding, expected),
    )
    if not (source.labelled and beside.exists()):
        yield from records
        return
    rows, labels = list(records), [line for line in read_lines(beside, source.encoding) if line.strip()]
    require(len(rows) == len(labels), f"{path} has {len(rows):,} rows and {beside} {len(labels):,} labels; fix one.")
    yield from (row._replace(fields=row.fields | {"label": label}) for row, label in zip(rows, labels, strict=True))


def _schemas(path: Path) -> Iterator[Record]:
    """Each becomes a sentence with `_` for its pronoun."""
    try:
        with open_bytes(path) as file:
            schemas = ElementTree.parse(file).getroot().findall("schema")
    except ElementTree.ParseError as error:
        raise UsageError(f"{path} is not XML ({error}); check that the file is whole.") from error
    if len(schemas) > _WSC273:
        note(f"Taking the first {_WSC273} of the {len(schemas)} schemas, as is the convention.")
    for number, schema in enumerate(schemas[:_WSC273], 1):
        before, pronoun, after = (
            " ".join(schema.findtext(f"text/{tag}", "").split()) for tag in ("txt1", "pron", "txt2")
        )
        options = [_as_referent(" ".join((each.text or "").split()), before, pronoun) for each in schema.iter("answer")]
        sentence = f"{before} _{'' if re.match(r'[.,;:!?]', after) else ' '}{after}".strip()
        fields = {"question": sentence, "choices": options, "label": schema.findtext("correctAnswer", "")}
        yield Record(f"{path}, schema {number},", fields)


def _as_referent(answer: str, before: str, pronoun: str) -> str:
    if pronoun.lower() in ("my", "his", "her", "our", "their", "its") and not answer.endswith(("'s", "s'")):
        answer += "'s"
    if not before or before.endswith((".", "!", "?")):
        return answer[:1].upper() + answer[1:]
    return (
        answer[:1].lower() + answer[1:]
        if re.match(r"(An?|The|My|His|Her|Their|Its|It|He|She|They)\b", answer)
        else answer
    )


def _questions(record: Record, source: Source) -> Iterator[Record]:
    """A flat record for each question."""
    fields = record.fields
    if isinstance(fields.get("question"), dict):  # ARC's original files
        fields = fields | {"question": fields["question"].get("stem"), "choices": fields["question"].get("choices")}
    if isinstance(choices := fields.get("choices"), list) and all(isinstance(each, dict) for each in choices):
        choices = {key: [each.get(key) for each in choices] for key in ("text", "label")}
    if isinstance(choices, dict):  # ARC's keys are letters in some rows and numbers from 1 in others
        key, keys = fields.get("answerKey"), list(choices.get("label", ()))
        fields = (
            fields
            | {"choices": choices.get("text")}
            | ({"answerKey": chr(65 + keys.index(key))} if key in keys else {})
        )
    if "pronoun_start" in fields:  # TFDS's wsc273
        text, options = record.text("text"), [record.text(f"option{number}_normalized") for number in (1, 2)]
        blanked = f"{text[: fields['pronoun_start']]}_{text[fields['pronoun_end'] :]}"
        fields = {"question": blanked, "choices": options, "label": chr(65 + int(fields["label"]))}
    if not (record.find("questions") and record.find("options")):
        yield record._replace(fields=fields)
        return
    questions, options = record.texts(record.column("questions")), record.get(record.column("options"))  # RACE
    answers = record.texts(record.column("answers")) if source.labelled else questions
    require(len(questions) == len(options) == len(answers), f"{record.where} has lists of unequal length; fix it.")
    for number, (question, choices, answer) in enumerate(zip(questions, options, answers, strict=True), 1):
        fields = {"article": record.get(record.column("article")), "question": question, "choices": choices}
        yield Record(f"{record.where} question {number},", fields | {"label": answer})


def _context(record: Record, source: Source) -> tuple[str, str]:
    if source.text:
        passage, question, *_ = [*(record.text(record.column(name)).strip() for name in source.text), ""]
    elif record.find(_STORY[0]):
        passage, question = " ".join(record.text(record.column(name)).strip() for name in _STORY), ""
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
    columns = [record.column(name) for name in named] or [name for _, name in numbered] or [record.find(*_LISTS) or ""]
    require(
        columns[0], f"{record.where} has the columns {', '.join(record.fields)}; name the candidates with --candidates."
    )
    cells = [record.get(column) for column in columns]
    while len(cells) > 2 and (cells[-1] is None or not str(cells[-1]).strip()):  # a row with fewer candidates
        cells.pop()
    texts = [
        text
        for name, cell in zip(columns, cells, strict=False)
        for text in Record(record.where, {name: cell}).texts(name)
    ]
    if record.find("sent2") and not named:  # SWAG's endings finish this sentence
        texts = [f"{record.text(record.column('sent2')).strip()} {text}" for text in texts]
    require(len(texts) > 1, f"{record.where} has {len(texts)} candidate(s); give two or more.")
    story_cloze = record.find("AnswerRightEnding") or record.where.startswith("tfds:story_cloze")
    if story_cloze or all(map(record.find, ("sentence", "option1", "answer"))):  # or WinoGrande
        return texts, 1
    from_python = source.items is not None and isinstance(source.items[0], list | tuple)
    return texts, 0 if from_python or record.find("sol1", "ending0", "choice0", "option0") else None
