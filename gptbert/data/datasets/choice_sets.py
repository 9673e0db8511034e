"""A reader for each known multiple-choice data set. Each gives records in the usual layout, which choices.py reads."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gptbert.console import note
from gptbert.data.io.files import ending_of, open_bytes, read_lines
from gptbert.data.io.records import Record, read_json_records
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require

STORY_COLUMNS = [f"InputSentence{number}" for number in range(1, 5)]
_WSC273 = 273


def records_of_files(source: Source, expected: list[str]) -> Iterator[Record]:
    for location in source.locations:
        found = source.files_at(location, any_format=True)
        kept = [path for path in found if not path.name.endswith("-labels.lst")]
        require(kept, f"{found[0]} holds only labels; give the file of questions beside it.")
        for path in [path for path in kept if ending_of(path) == ".xml"] or kept:
            if ending_of(path) == ".xml":
                yield from _read_winograd_xml(path)
            elif ending_of(path) == ".txt" and next(read_lines(path, source.encoding), "").lstrip().startswith("{"):
                yield from read_json_records(path, source.encoding)  # RACE
            else:
                yield from _with_piqa_labels(path, source.records_of(path, expected), source)


def questions_in(record: Record, labelled: bool) -> Iterator[Record]:
    """A flat record for each question."""
    record = record._replace(fields=_arc_fields(record.fields))
    if "pronoun_start" in record.fields:
        yield _tfds_winograd(record)
    elif record.find("questions") and record.find("options"):
        yield from _race_questions(record, labelled)
    else:
        yield record


def story_cloze_passage(record: Record) -> str | None:
    if not record.find(STORY_COLUMNS[0]):
        return None
    return " ".join(record.text(record.column(name)).strip() for name in STORY_COLUMNS)


def with_swag_opening(record: Record, endings: list[str]) -> list[str]:
    """SWAG's endings finish the sentence in `sent2`."""
    column = record.find("sent2")
    return [f"{record.text(column).strip()} {ending}" for ending in endings] if column else endings


def lettered_answers(record: Record) -> list[str]:
    """SIQA's columns: answerA, answerB and so on."""
    return list(itertools.takewhile(bool, (record.find(f"answer{letter}") or "" for letter in string.ascii_uppercase)))


def first_label(record: Record) -> int | None:
    """The number by which a known data set's labels mean the first candidate."""
    story_cloze = record.find("AnswerRightEnding") or record.where.startswith("tfds:story_cloze")
    winogrande = all(map(record.find, ("sentence", "option1", "answer")))
    siqa = record.find("context") and lettered_answers(record) == ["answerA", "answerB", "answerC"]
    if story_cloze or winogrande or siqa:
        return 1
    return 0 if record.find("sol1") else None  # PIQA


def labels_beside(files: Iterable[Path]) -> list[Path]:
    """PIQA and SIQA keep the labels of X.jsonl in X-labels.lst. No other file is read without being named."""
    named = (path.with_name(f"{path.name.split('.')[0]}-labels.lst") for path in files)
    return [path for path in named if path.exists()]


def _with_piqa_labels(path: Path, records: Iterator[Record], source: Source) -> Iterator[Record]:
    if not (source.labelled and (found := labels_beside([path]))):
        return records
    (beside,) = found
    rows, labels = list(records), [line for line in read_lines(beside, source.encoding) if line.strip()]
    require(len(rows) == len(labels), f"{path} has {len(rows):,} rows and {beside} {len(labels):,} labels; fix one.")
    return (row._replace(fields=row.fields | {"label": label}) for row, label in zip(rows, labels, strict=True))


def _arc_fields(fields: dict[str, Any]) -> dict[str, Any]:
    prompted = re.fullmatch(r"Question: (.*)\nAnswer:", str(fields.get("query")), re.DOTALL)
    if prompted and fields.get("gold") in range(26) and "question" not in fields:  # OLMo's copy, in lm-eval's prompt
        return fields | {"question": prompted[1], "answerKey": chr(65 + int(fields["gold"]))}
    if isinstance(fields.get("question"), dict):  # the original files
        fields = fields | {"question": fields["question"].get("stem"), "choices": fields["question"].get("choices")}
    if isinstance(choices := fields.get("choices"), list) and all(isinstance(each, dict) for each in choices):
        choices = {key: [each.get(key) for each in choices] for key in ("text", "label")}
    if not isinstance(choices, dict):
        return fields
    # The keys are letters in some rows and numbers from 1 in others.
    key, keys = fields.get("answerKey"), list(choices.get("label", ()))
    return fields | {"choices": choices.get("text")} | ({"answerKey": chr(65 + keys.index(key))} if key in keys else {})


def _race_questions(record: Record, labelled: bool) -> Iterator[Record]:
    questions, options = record.texts(record.column("questions")), record.get(record.column("options"))
    answers = record.texts(record.column("answers")) if labelled else questions
    require(len(questions) == len(options) == len(answers), f"{record.where} has lists of unequal length; fix it.")
    for number, (question, choices, answer) in enumerate(zip(questions, options, answers, strict=True), 1):
        fields = {"article": record.get(record.column("article")), "question": question, "choices": choices}
        yield Record(f"{record.where} question {number},", fields | {"label": answer})


def _tfds_winograd(record: Record) -> Record:
    fields, text = record.fields, record.text("text")
    options = [record.text(f"option{number}_normalized") for number in (1, 2)]
    blanked = f"{text[: fields['pronoun_start']]}_{text[fields['pronoun_end'] :]}"
    return record._replace(fields={"question": blanked, "choices": options, "label": chr(65 + int(fields["label"]))})


def _read_winograd_xml(path: Path) -> Iterator[Record]:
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
