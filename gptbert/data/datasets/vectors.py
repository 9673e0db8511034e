"""Word vectors in GloVe's text format: on each line a word and its numbers."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gptbert.data.io.files import read_lines
from gptbert.errors import UsageError, require


def read_vectors(path: Path, width: int, encoding: str) -> Iterator[tuple[str, np.ndarray]]:
    """word2vec's and fastText's first line, of two counts, is passed over. So are GloVe's few words with spaces."""
    found = False
    for number, line in enumerate(read_lines(path, encoding), 1):
        word, *cells = re.split(r"[ \t]+", line.strip(" \t\n"))
        if not word or (not found and len(cells) == 1 != width and (word + cells[0]).isdecimal()):
            continue
        require(
            len(cells) == width or (found and len(cells) > width and not _is_number(cells[-width - 1])),
            f"{path}, line {number}, has {len(cells)} number(s) after its word, and the model's vectors have {width}; "
            "give a file of that width, with spaces between the numbers, or change the model's.",
        )
        found = True
        if len(cells) == width:
            try:
                vector = np.array(cells, np.float32)
            except ValueError as error:
                raise UsageError(f"{path}, line {number}, is not a word and its numbers ({error}); fix it.") from error
            require(np.isfinite(vector).all(), f"{path}, line {number}, has a number that is not finite; fix it.")
            yield word, vector
    require(found, f"{path} holds no vectors; give a word and its numbers on each line.")


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?(\d+|\d*\.\d+)(e[-+]?\d+)?", cell))
