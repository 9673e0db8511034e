"""A corpus as a stream of pieces of documents, in memory that does not grow with a file or a document."""

import dataclasses
import functools
import hashlib
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gptbert.data.datasets.glue_files import with_known_columns
from gptbert.data.io.files import checked_text, find_files, format_of, is_tfds, open_text
from gptbert.data.io.records import Record, find_column, read_records
from gptbert.data.io.table_settings import TableSettings, table_options
from gptbert.data.io.tfds import TfdsSource
from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike, size_and_version

DocumentRule = Literal["file", "paragraph", "line"]

_BLOCK = 2**15  # characters
_UNBROKEN_LIMIT = 2**22
_SEPARATORS = {"file": None, "paragraph": re.compile(r"\n(?:[^\S\n]*+\n)++"), "line": re.compile(r"\n")}
# The last place where no tokenizer joins the two sides: after a word, or after Chinese punctuation.
_UP_TO_LAST_CUT = re.compile(r".*(?:\w(?=\s)|[。！？，](?=\w))", re.DOTALL)


class Piece(NamedTuple):
    text: str
    before: str  # the end of the document's previous piece; empty for its first
    last: bool


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    """Records: a list of dictionaries, a data frame or a Hugging Face data set."""

    name: str
    items: Any

    def __str__(self) -> str:
        return self.name

    def records(self) -> Iterator[Record]:
        items = self.items
        if hasattr(items, "iloc"):
            require(hasattr(items, "columns"), "Give the data frame, not one of its columns; `text` names the column.")
            items = (dict(zip(self.items.columns, row, strict=True)) for row in self.items.itertuples(index=False))
        for index, item in enumerate(items):
            where = f"Item {index} of the {self.name}"
            if not isinstance(item, Mapping):
                raise UsageError(f"{where} is {item!r:.60}; give a dictionary like {{'text': ...}}.")
            yield Record(where, {str(name): value for name, value in item.items()})


Part = Path | TfdsSource | InMemory


@dataclasses.dataclass(frozen=True)
class Corpus:
    sources: tuple[PathLike | InMemory, ...]
    documents: DocumentRule = "file"
    column: str = "text"
    encoding: str = "utf-8-sig"
    limit: int | None = None
    table: TableSettings = TableSettings()

    @property
    def name(self) -> str:
        return " + ".join(map(str, self.sources))

    @functools.cached_property
    def _parts_by_source(self) -> list[Sequence[Part]]:
        return [
            [each] if isinstance(each, InMemory) else [TfdsSource(str(each))] if is_tfds(each) else find_files(each)
            for each in self.sources
        ]

    @property
    def _parts(self) -> list[Part]:
        return list(itertools.chain.from_iterable(self._parts_by_source))

    @property
    def has_columns(self) -> bool:
        return any(isinstance(part, TfdsSource | InMemory) or not self._is_plain_text(part) for part in self._parts)

    def _is_plain_text(self, path: Path) -> bool:
        return format_of(path) == "text" and not table_options(self.table).keys() - {"sheet"}

    @functools.cached_property
    def _versions(self) -> list[tuple[str, int, Any]]:
        return list(map(self._version, self._parts))

    def _version(self, part: Part) -> tuple[str, int, Any]:
        if not isinstance(part, InMemory):
            return ("tfds", 0, part.identity) if isinstance(part, TfdsSource) else (str(part), *size_and_version(part))
        checksum, size = hashlib.sha256(), 0
        for _, chunks in self._texts([part]):
            text = "".join(chunks).encode()
            checksum.update(b"%d:%b" % (len(text), text))
            size += len(text)
        return "memory", size, checksum.hexdigest()

    def identity(self) -> Any:
        """Changes whenever the text might have, and reads no file."""
        rules = [self.documents, self.column, self.encoding, self.limit, *filter(None, [table_options(self.table)])]
        return [self._versions, list(map(len, self._parts_by_source)), *rules]

    def sizes(self) -> list[int]:
        """Of the files, in bytes."""
        return [size for _, size, _ in self._versions]

    def expected_characters(self) -> int | None:
        """For a progress bar, where the sizes of the files tell."""
        plain = all(name.lower().endswith((".txt", ".jsonl")) for name, _, _ in self._versions)
        return sum(self.sizes()) if plain and not self.limit else None

    def pieces(self) -> Iterator[Piece]:
        for source, parts in zip(self.sources, self._parts_by_source, strict=True):
            blocks = (_blocks(chunks, where) for where, chunks in self._texts(parts))
            count = 0
            for piece in itertools.chain.from_iterable(_split(each, _SEPARATORS[self.documents]) for each in blocks):
                yield piece
                count += piece.last
                if count == self.limit:
                    break
            require(count, f"{source} holds no text; give files with something in them.")

    def sample(self, characters: int) -> tuple[list[str], int]:
        """An even sample of at most about that many characters, always the same, and the size of the whole."""
        draws, share, kept, size, whole = random.Random(0), 1.0, [], 0, 0
        for piece in self.pieces():
            whole += len(piece.text)
            if (draw := draws.random()) < share:
                kept.append((draw, piece.text))
                size += len(piece.text)
            while size > characters and len(kept) > 1:
                share *= 0.8
                kept = [entry for entry in kept if entry[0] < share] or kept[:1]
                size = sum(len(text) for _, text in kept)
        return [text for _, text in kept], whole

    def _texts(self, parts: Sequence[Part]) -> Iterator[tuple[str, Iterable[str]]]:
        """Each file or record, in chunks."""
        for part in parts:
            if isinstance(part, TfdsSource | InMemory):
                yield from map(self._chunks_of, part.records())
            elif self._is_plain_text(part):
                yield str(part), self._read_chunks(part)
            else:
                # Tidied, since stored token caches and runs hold a table's text that way.
                table = with_known_columns(part, self.encoding, self.table)
                yield from map(self._chunks_of, read_records(part, self.encoding, [self.column], table, tidy=True))

    def _read_chunks(self, path: Path) -> Iterator[str]:
        with open_text(path, self.encoding) as file:
            while chunk := file.read(_BLOCK):
                yield checked_text(chunk, path)

    def _chunks_of(self, record: Record) -> tuple[str, Iterable[str]]:
        column = find_column(self.column, record.fields)
        if column is None:
            raise UsageError(
                f"{record.where} has no column {self.column!r}; name one of {', '.join(record.fields)} with --text."
            )
        text = record.text(column).replace("\r\n", "\n")
        return record.where, (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def _blocks(chunks: Iterable[str], where: str) -> Iterator[str]:
    """The same text, cut only where that changes no token and splits no separator."""
    held = ""
    for chunk in chunks:
        if len(held) >= _BLOCK and (match := _UP_TO_LAST_CUT.match(held, max(0, len(held) - _BLOCK - 1))):
            yield held[: match.end()]
            held = held[match.end() :]
        held += chunk
        if len(held) > _UNBROKEN_LIMIT:
            raise UsageError(f"{where} runs for over {_UNBROKEN_LIMIT:,} characters with no break between words.")
    yield held


def _split(blocks: Iterable[str], separator: re.Pattern[str] | None) -> Iterator[Piece]:
    text, before = "", ""
    for block in blocks:
        if text:
            yield Piece(text, before, False)
            before = text[-32:]
        *finished, text = separator.split(block) if separator else [block]
        for ending in finished:
            if before or ending.strip():
                yield Piece(ending.strip("\n") if not before else ending, before, True)
            before = ""
    if before or text.strip():
        yield Piece(text if separator is None else text.rstrip("\n") if before else text.strip("\n"), before, True)
