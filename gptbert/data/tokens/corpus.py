"""A corpus as a stream of pieces of documents, in memory that does not grow with a file or a document."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gptbert.data.datasets.glue_files import with_known_columns
from gptbert.data.io.files import checked_text, find_versions, format_of, is_tfds, kind_of, open_text, read_range
from gptbert.data.io.records import Record, find_column, read_records
from gptbert.data.io.table_settings import TableSettings, table_options
from gptbert.data.io.tfds import TfdsSource
from gptbert.data.tokens.layout import MANIFEST
from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike, as_path, read_versioned
from gptbert.store.hub_data import without_commit

DocumentRule = Literal["file", "paragraph", "line"]

_GROUP_BYTES = 2**25  # at least, except in the last group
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


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A finished token cache."""

    folder: Path

    def __str__(self) -> str:
        return str(self.folder)


Part = Path | TfdsSource | InMemory | Prepared


def is_token_file(part: Part) -> bool:
    return getattr(part, "suffix", "").lower() == ".bin"


class Portion(NamedTuple):
    """What is read in one go: a file, one of the files of a TFDS data set, or records in memory."""

    source: int
    part: Part
    size: int  # in bytes
    shard: int | None = None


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
    def _found(self) -> list[dict[Part, tuple[int, Any]]]:
        """Each source's parts, with their sizes and versions."""
        return list(map(self._find, self.sources))

    def _find(self, source: PathLike | InMemory) -> dict[Any, tuple[int, Any]]:
        if is_tfds(source):
            return {(found := TfdsSource(str(source))): (0, found.identity)}
        if not isinstance(source, InMemory):
            return _token_cache_at(source) or _outside_caches(find_versions(source))
        checksum, size = hashlib.sha256(), 0
        for _, chunks in self._texts(Portion(0, source, 0)):
            text = "".join(chunks).encode()
            checksum.update(b"%d:%b" % (len(text), text))
            size += len(text)
        return {source: (size, checksum.hexdigest())}

    @property
    def parts(self) -> list[Part]:
        return list(itertools.chain.from_iterable(self._found))

    @property
    def parts_by_source(self) -> list[tuple[Any, list[Part]]]:
        return [(source, list(parts)) for source, parts in zip(self.sources, self._found, strict=True)]

    def without(self, parts: Collection[Part]) -> "Corpus":
        kept = copy.copy(self)
        vars(kept)["_found"] = [{part: each[part] for part in each if part not in parts} for each in self._found]
        return kept

    @property
    def has_columns(self) -> bool:
        return any(
            isinstance(part, TfdsSource | InMemory | Prepared) or not self._is_plain_text(part) for part in self.parts
        )

    def _is_plain_text(self, path: Path) -> bool:
        return format_of(path) == "text" and not table_options(self.table).keys() - {"sheet"}

    def identity(self) -> Any:
        """Changes whenever the text might have, and reads no file."""
        names = {TfdsSource: "tfds", InMemory: "memory"}
        versions = [
            (names.get(type(part)) or without_commit(part), *version)
            for each in self._found
            for part, version in each.items()
        ]
        rules = [self.documents, self.column, self.encoding, self.limit, *filter(None, [table_options(self.table)])]
        return [versions, list(map(len, self._found)), *rules]

    def file_marks(self) -> list[str]:
        return [mark for each in self._found for part, found in each.items() for mark in _marks(part, *found)]

    def portions(self) -> list[Portion]:
        found = []
        for source, parts in enumerate(self._found):
            for part, (size, _) in parts.items():
                if isinstance(part, TfdsSource):
                    found += [Portion(source, part, each, shard) for shard, each in enumerate(part.shard_sizes())]
                else:
                    found.append(Portion(source, part, size))
        return found

    def groups(self) -> list[list[Portion]]:
        """Neighbouring files that one worker tokenises. Only their sizes decide, so every machine finds the same."""
        groups: list[list[Portion]] = []
        size = _GROUP_BYTES
        for portion in self.portions():
            counting = self.limit and groups and groups[-1][-1].source == portion.source  # up to the source's limit
            if size >= _GROUP_BYTES and not counting:
                groups.append([])
                size = 0
            groups[-1].append(portion)
            size += portion.size
        return groups

    def expected_characters(self) -> int | None:
        """For a progress bar, where the sizes of the files tell."""
        plain = all(str(part).lower().endswith((".txt", ".jsonl")) for part in self.parts)
        return sum(portion.size for portion in self.portions()) if plain and not self.limit else None

    def pieces(self, group: Sequence[Portion] | None = None) -> Iterator[Piece]:
        """Of one group, or of the whole corpus."""
        for source, grouped in itertools.groupby(group or self.portions(), lambda portion: portion.source):
            portions = list(grouped)
            blocks = (_blocks(chunks, where) for portion in portions for where, chunks in self._texts(portion))
            count = 0
            for piece in itertools.chain.from_iterable(_split(each, _SEPARATORS[self.documents]) for each in blocks):
                yield piece
                count += piece.last
                if count == self.limit:
                    break
            is_whole = group is None or (len(portions) == len(self._found[source]) and portions[0].shard is None)
            require(count or not is_whole, f"{self.sources[source]} holds no text; give files with something in them.")

    def _texts(self, portion: Portion) -> Iterator[tuple[str, Iterable[str]]]:
        """The file or each of its records, in chunks."""
        if isinstance(part := portion.part, TfdsSource):
            yield from map(self._chunks_of, part.records(shard=portion.shard))
        elif isinstance(part, InMemory):
            yield from map(self._chunks_of, part.records())
        elif isinstance(part, Prepared) or is_token_file(part):
            raise UsageError(f"{part} holds token ids, and this needs text; give the text.")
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


def _marks(part: Part, size: int, version: Any) -> list[str]:
    """By which a part is recognised after it is moved. A file goes by its name and size, and a cache by its files."""
    if isinstance(part, Prepared):
        manifest = read_versioned(part.folder / MANIFEST, "token cache")
        return manifest["files"] or [manifest["fingerprint"]]
    name = f"{part.name} {size}" if isinstance(part, os.PathLike) else str(version)
    return [hashlib.sha256(os.fsencode(name)).hexdigest()[:12]]


def _token_cache_at(source: PathLike) -> dict[Prepared, tuple[int, Any]]:
    if kind_of(folder := as_path(source)) != "directory":
        return {}
    if kind_of(manifest := folder / MANIFEST) and b'"format": "token cache"' in read_range(manifest, 0, 64):
        return {Prepared(folder): find_versions(manifest)[manifest]}
    return {}


def _outside_caches(files: dict[Path, tuple[int, Any]]) -> dict[Path, tuple[int, Any]]:
    if shard := next((file for file in files if re.fullmatch(r"\d{6}-\d{4}\.tokens", file.name)), None):
        raise UsageError(
            f"{shard.parent} is a token cache. Give that very folder or, if it is not finished, run the command that "
            "was preparing it again."
        )
    return files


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
