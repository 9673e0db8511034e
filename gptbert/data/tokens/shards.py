"""Writing the shards of one group of files. Any process on any host writes the same bytes."""

import abc
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.data.io.prefetch import map_ahead
from gptbert.data.io.tfds import TfdsSource
from gptbert.data.tokens import layout
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.corpus import Corpus, InMemory, Piece, Portion
from gptbert.errors import UsageError
from gptbert.store.files import read_json, whole_file, write_whole
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.words import WordList

_BATCH_CHARACTERS = 2**18
_BATCHES_PER_SHARD = 256


class Job(abc.ABC):
    """What a token cache is made from, in groups that can be worked on side by side."""

    corpus: Corpus
    tokenizer: Tokenizer
    dtype: np.dtype
    sizes: list[int]  # of each group, in bytes
    can_be_sent = True  # to another process

    @abc.abstractmethod
    def batches(self, group: int) -> Iterator[tuple[Any, int]]:
        """Each with how much of the group has been read."""

    @abc.abstractmethod
    def records(self, batch: Any) -> np.ndarray: ...


class Tokenising(Job):
    def __init__(self, corpus: Corpus, annotator: Annotator, groups: list[list[Portion]]) -> None:
        self.corpus, self.tokenizer, self.dtype = corpus, annotator.tokenizer, annotator.dtype
        self._annotator, self._groups = annotator, groups
        self.sizes = [sum(portion.size for portion in group) for group in groups]
        # A user's function may rest on what the script has done, such as adding words to a dictionary.
        self.can_be_sent = isinstance(annotator.segmenter, WordList | None) and all(
            part.describes_itself if isinstance(part, TfdsSource) else not isinstance(part, InMemory)
            for part in corpus.parts
        )

    def batches(self, group: int) -> Iterator[tuple[list[Piece], int]]:
        batch, characters, limit = [], 0, _BATCH_CHARACTERS
        for piece in self.corpus.pieces(self._groups[group]):
            batch.append(piece)
            characters += len(piece.text) + 1
            if characters >= limit:
                yield batch, characters
                batch, limit = [], characters + _BATCH_CHARACTERS
        if batch:
            yield batch, characters

    def records(self, batch: list[Piece]) -> np.ndarray:
        return self._annotator(batch)


@dataclasses.dataclass
class Receipt:
    """The shards that a group has so far."""

    shards: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    is_finished: bool = False


def _receipt_file(folder: Path, group: int, is_finished: bool) -> Path:
    """Under two names, because a bucket has no lock to keep a slower run from writing over a faster one's."""
    return folder / f"{group:06d}.{'done' if is_finished else 'begun'}"


def read_receipt(folder: Path, group: int, dtype: np.dtype, present: dict[str, int]) -> Receipt:
    """Up to the first shard whose files are not among those `present`, by name and size."""
    for is_finished in (True, False):
        if (file := _receipt_file(folder, group, is_finished)).name in present:
            with suppress(UsageError, TypeError, KeyError):  # what cannot be read is done again
                for number, shard in enumerate(shards := read_json(file)):
                    if not layout.file_sizes(layout.shard_name(group, number), shard, dtype).items() <= present.items():
                        return Receipt(shards[:number])
                return Receipt(shards, is_finished)
    return Receipt()


def write_group(
    job: Job, group: int, receipt: Receipt, folder: Path, threads: int, report: Callable[[int], None]
) -> None:
    """`report` is told how much has been read. A shard in the receipt is passed over without tokenising it again."""
    shards = list(receipt.shards)

    def keep(is_finished: bool) -> None:
        write_whole(_receipt_file(folder, group, is_finished), json.dumps(shards).encode(), tidy=False)

    def batches() -> Iterator[Any]:
        for batch, read in job.batches(group):
            report(read)
            yield batch

    for number, numbered in itertools.groupby(enumerate(batches()), lambda item: item[0] // _BATCHES_PER_SHARD):
        if number == len(shards):
            if number > len(receipt.shards):
                keep(is_finished=False)
            records = map_ahead(job.records, (batch for _, batch in numbered), threads)
            shards.append(write_shard(folder, layout.shard_name(group, number), records, job.tokenizer.special("end")))
    keep(is_finished=True)


def write_shard(folder: Path, name: str, batches: Iterable[np.ndarray], end: int) -> dict[str, Any]:
    tokens, checksum, blocks, unsummed, ends = 0, hashlib.sha256(), [], bytearray(), bytearray()
    with whole_file(folder / f"{name}.tokens", tidy=False) as file:
        for records in batches:
            is_end = records["flags"] & layout.END if layout.has_flags(records.dtype) else records["id"] == end
            ends += (tokens + 1 + np.flatnonzero(is_end)).astype("<i8").tobytes()
            file.write(content := records.tobytes())
            checksum.update(content)
            tokens += len(records)
            unsummed += content
            while len(unsummed) >= layout.BLOCK_BYTES:
                blocks.append(layout.crc(unsummed[: layout.BLOCK_BYTES]))
                del unsummed[: layout.BLOCK_BYTES]
    write_whole(folder / f"{name}.ends", bytes(ends), tidy=False)
    counts = {"tokens": tokens, "documents": len(ends) // 8, "sha256": checksum.hexdigest()}
    return counts | {"blocks": "".join(blocks) + layout.crc(unsummed) * bool(unsummed), "ends": layout.crc(ends)}
