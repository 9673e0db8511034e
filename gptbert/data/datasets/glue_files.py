"""What is particular to GLUE's data sets: the names of their columns, and the two releases that have no header."""

import dataclasses
import itertools
import re
from pathlib import Path

from gptbert.data.io.files import format_of, read_lines
from gptbert.data.io.headers import TOP_ROWS
from gptbert.data.io.table_settings import TableSettings

TEXT_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("#1 String", "#2 String"),
]
LABEL_COLUMNS = ("gold_label", "is_duplicate", "Quality")
SIMILARITY = {"#1 string", "question1", "equivalent"}  # columns or classes of MRPC and QQP

# A pattern that each line begins with, and the columns.
_COLA = r"[a-z][\w-]{1,6}\t[01]\t[*?]*\t[^\t]+$", ("source", "label", "mark", "sentence")
_STS_BENCHMARK = (  # some rows name their sources in two more cells
    r"main-\w+\t[^\t]+\t[^\t]+\t\d+\t\d",
    ("genre", "file", "year", "number", "score", "sentence1", "sentence2", "", ""),
)


def with_known_columns(path: Path, encoding: str, settings: TableSettings) -> TableSettings:
    """Supplies the columns if the file is CoLA's or the STS benchmark's own release."""
    if settings.columns or settings.separator not in (None, "\t") or format_of(path) not in ("table", "text"):
        return settings
    top = [line.replace('"', "").rstrip() for line in itertools.islice(read_lines(path, encoding), TOP_ROWS)]
    for pattern, columns in (_COLA, _STS_BENCHMARK):
        if any(top) and all(re.match(pattern, line) for line in top if line):
            return dataclasses.replace(settings, columns=columns, separator="\t")
    return settings
