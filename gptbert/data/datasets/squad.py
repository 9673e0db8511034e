"""SQuAD's nested JSON, which CMRC and XQuAD share."""

from collections.abc import Iterator

from gptbert.data.io.records import Record
from gptbert.errors import UsageError


def questions_in(record: Record) -> Iterator[Record]:
    """A flat record for each question of an article. Any other record stays as it is."""
    if "paragraphs" not in record.fields:
        yield record
        return
    try:
        for number, paragraph in enumerate(record.fields["paragraphs"], 1):
            for turn, question in enumerate(paragraph["qas"], 1):
                where = f"{record.where} paragraph {number}, question {turn},"
                yield Record(where, {"context": paragraph["context"], **question})
    except (KeyError, TypeError) as error:
        raise UsageError(f"{record.where} is not in SQuAD's layout ({error!r}); fix it.") from error
