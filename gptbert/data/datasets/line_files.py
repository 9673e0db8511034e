"""Labelled text with an example on each line and no header: fastText's format, and labels in a file of their own."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gptbert.data.io.files import format_of, read_lines
from gptbert.data.io.headers import TOP_ROWS, known_names
from gptbert.data.io.records import Record
from gptbert.data.io.source import Source
from gptbert.data.io.table_settings import table_options
from gptbert.errors import require

FASTTEXT_PREFIX = "__label__"

_FASTTEXT_LABEL = re.compile(rf"(?<!\S){FASTTEXT_PREFIX}[^\s,;]+(?:\s+|$)")
# The words by which the names of two aligned files differ.
_OF_LABELS = {"label", "labels", "tags", "scores"}
_OF_TEXTS = {"text", "texts", "sentence", "sentences", "words", "tokens", "data", "input", "inputs"}


def labelled_parts(source: Source, files: Sequence[Path], expected: Sequence[str]) -> Iterator[Iterator[Record]]:
    """The records of each file, or of each pair of aligned files."""
    for path, labels in paired(source, files, expected):
        if labels and source.labelled:
            yield aligned_records(source, path, labels, expected)
        elif _is_fasttext(source, path):
            yield _fasttext_records(source, path)
        else:
            yield source.records_of(path, expected)


def _is_fasttext(source: Source, path: Path) -> bool:
    """Flags that divide a line into a label and the rest would leave a second label in the text."""
    if format_of(path) != "text":
        return False
    first = source.first_line(path)
    if not table_options(source):
        return bool(_FASTTEXT_LABEL.search(first))
    return len(source.columns) == 2 and source.separator == " " and bool(_FASTTEXT_LABEL.match(first))


def _fasttext_records(source: Source, path: Path) -> Iterator[Record]:
    """Labels may stand anywhere in a line. In a column that the user named, they stay as they are written."""
    label_name, text_name = source.columns or (source.label or "label", *(source.text[:1] or ["text"]))
    prefix = "" if source.columns else FASTTEXT_PREFIX
    for number, line in enumerate(read_lines(path, source.encoding), 1):
        if line.strip() or not source.labelled:
            labels = [label.strip().removeprefix(prefix) for label in _FASTTEXT_LABEL.findall(line)]
            fields = {label_name: labels if labels[1:] else "".join(labels), text_name: _FASTTEXT_LABEL.sub("", line)}
            yield Record(f"{path}, line {number},", fields)


def paired(source: Source, files: Sequence[Path], expected: Sequence[str]) -> list[tuple[Path, Path | None]]:
    """Each file, with the one of its labels: train_text.txt and train_labels.txt, or any file and labels.txt."""
    plain = [path for path in files if format_of(path) == "text" and not table_options(source)]
    of_labels = [path for path in plain if _OF_LABELS & set(_words(path))]
    found: dict[Path, Path] = {}
    for labels in of_labels:
        others = [path for path in plain if path not in of_labels]
        alike = [path for path in others if _rest(path) == _rest(labels)]
        texts = alike or (others if len(files) == 2 and not _rest(labels)[1] else [])
        if len(texts) == 1 and not _is_table(source, labels, expected):
            found[texts[0]] = labels
    return [(path, found.get(path)) for path in files if path not in found.values()]


def _words(path: Path) -> list[str]:
    return re.split(r"[\W_]+", path.name.casefold())


def _rest(path: Path) -> tuple[str, list[str]]:
    """Its folder, and what its name says beside its role and its format."""
    ignored = {*_OF_LABELS, *_OF_TEXTS, "txt", "gz", "bz2", "xz", "zst"}
    return str(path).removesuffix(path.name), [word for word in _words(path) if word not in ignored]


def _is_table(source: Source, path: Path, expected: Sequence[str]) -> bool:
    """It has a column of texts itself."""
    names = [*expected, *source.text, source.label or "", *_OF_LABELS, *_OF_TEXTS]
    top = itertools.islice(read_lines(path, source.encoding), TOP_ROWS)
    return any("\t" in line.strip() or known_names(re.split('[,;|"]', line), names) > 1 for line in top)


def aligned_records(source: Source, texts: Path, labels: Path, expected: Sequence[str]) -> Iterator[Record]:
    """The texts are read as `predict` reads them. Both files may begin with the name of their column."""
    records = list(source.lines_of(texts, source.text[:1] or expected))
    cells = [line.strip() for line in read_lines(labels, source.encoding)]
    count, filled = (
        max((number for number, is_filled in enumerate(lines, 1) if is_filled), default=0)
        for lines in ((not record.is_blank for record in records), cells)
    )
    require(
        filled <= count <= len(cells),
        f"{texts} has {count:,} lines and {labels} has {filled:,}; they must be aligned line by line.",
    )
    rows = [(record, cell) for record, cell in zip(records, cells, strict=False) if cell or not record.is_blank]
    has_header = rows and all(
        known_names(names, [*expected, *_OF_LABELS, *_OF_TEXTS]) for names in (rows[0][0].fields.values(), [rows[0][1]])
    )
    for record, cell in rows[bool(has_header) :]:
        yield record._replace(fields=record.fields | {source.label or "label": cell})
