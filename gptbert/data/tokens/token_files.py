"""Files of token ids that other programs made: nanoGPT's, which have no header, and llm.c's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from gptbert.data.io.files import read_range
from gptbert.data.io.prefetch import map_ahead
from gptbert.data.tokens.corpus import Corpus, Portion, is_token_file
from gptbert.data.tokens.layout import id_bytes_for, token_dtype
from gptbert.data.tokens.shards import Job
from gptbert.errors import UsageError, require
from gptbert.text.tokenizer import Tokenizer

_HEADER_BYTES = 1024  # of llm.c: a magic number, a version and the number of tokens, as int32
_ID_BYTES_BY_MAGIC = {20240520: 2, 20240801: 4}
_MULTIPLE_CHOICE_MAGIC = 20240522
_GROUP_TOKENS, _BATCH_TOKENS = 2**25, 2**17
_TOP_BYTES = 2**14


def holds_ids(corpus: Corpus) -> bool:
    kinds = {is_token_file(part) for part in corpus.parts}
    require(len(kinds) < 2, f"{corpus.name} has both text and token files; give them as two sources, with weights.")
    return True in kinds


class _Range(NamedTuple):
    path: Path
    dtype: str
    start: int  # in bytes
    tokens: int


class Converting(Job):
    """The ids stay as they are, in one stream. A document ends at each end token, and with the last file."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self.corpus, self.tokenizer = corpus, tokenizer
        self.dtype = token_dtype(id_bytes_for(len(tokenizer)), boundaries=False)
        self._ranges = [
            _Range(path, dtype, start + first * int(dtype[-1]), min(_GROUP_TOKENS, tokens - first))
            for path, dtype, start, tokens in map_ahead(self._contents, corpus.portions(), 16)
            for first in range(0, tokens, _GROUP_TOKENS)
        ]
        require(self._ranges, f"{corpus.name} holds no tokens; give files with something in them.")
        self.sizes = [each.tokens * int(each.dtype[-1]) for each in self._ranges]

    def _contents(self, portion: Portion) -> _Range:
        path, size = cast(Path, portion.part), portion.size
        top = read_range(path, 0, min(size, _TOP_BYTES))
        magic, _, tokens = np.frombuffer(top[:12].ljust(12, b"\0"), "<i4").tolist()
        require(magic != _MULTIPLE_CHOICE_MAGIC, f"{path} holds llm.c's multiple-choice questions; leave it out.")
        if width := _ID_BYTES_BY_MAGIC.get(magic):
            require(
                size == _HEADER_BYTES + tokens * width,
                f"{path} has {size:,} bytes, but its header promises {tokens:,} tokens; check that the file is whole.",
            )
            found = _Range(path, f"<u{width}", _HEADER_BYTES, tokens)
        else:
            width = id_bytes_for(len(self.tokenizer))
            # Wider ids than the vocabulary needs, as NumPy writes by default, would read as a 0 after each id.
            while (
                width < 8 and size > 64 and size % (2 * width) == 0 and not np.frombuffer(top, f"<u{width}")[1::2].any()
            ):
                width *= 2
            require(size % width == 0, f"{path} does not hold whole {8 * width}-bit ids; check that it is whole.")
            found = _Range(path, f"<u{width}", 0, size // width)
        self._checked(np.frombuffer(top[found.start :], found.dtype), path)  # the usual mistake shows at once
        return found

    def _checked(self, ids: np.ndarray, path: Path) -> np.ndarray:
        if len(ids) and ids.max() >= len(self.tokenizer):
            raise UsageError(
                f"{path} holds the id {ids.max():,}, but the vocabulary has only {len(self.tokenizer):,} tokens; "
                "give the tokenizer that made the file."
            )
        return ids

    def batches(self, group: int) -> Iterator[tuple[np.ndarray, int]]:
        path, dtype, start, tokens = self._ranges[group]
        content = read_range(path, start, start + self.sizes[group])
        require(len(content) == self.sizes[group], f"{path} changed while it was read; run the same command again.")
        ids, end = self._checked(np.frombuffer(content, dtype), path), self.tokenizer.special("end")
        if group == len(self._ranges) - 1 and ids[-1] != end:
            ids = np.append(ids, np.array(end, dtype))
        for first in range(0, len(ids), _BATCH_TOKENS):
            yield ids[first : first + _BATCH_TOKENS], min(tokens, first + _BATCH_TOKENS) * int(dtype[-1])

    def records(self, batch: np.ndarray) -> np.ndarray:
        return batch.astype(self.dtype["id"]).view(self.dtype)
