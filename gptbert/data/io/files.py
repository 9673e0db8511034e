"""Finding the files that a source names, and reading them as text."""

import bz2
import codecs
import functools
import glob
import gzip
import io
import itertools
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from gptbert.console import note
from gptbert.errors import UsageError, require
from gptbert.store import remote
from gptbert.store.files import PathLike, as_path, is_remote, size_and_version
from gptbert.store.hub_data import is_on_hub

RECORD_LIMIT = 2**27  # characters in one line of JSON or one row of a table

_OPENERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pyarrow.input_stream(file, compression="zstd"),
}
_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".tsv", ".csv", ".tab"], "table"),
    ".parquet": "parquet",
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    **dict.fromkeys(["", ".txt", ".text", ".md", ".rst", ".raw", ".tokens"], "text"),
}
TFDS_PREFIX = "tfds:"
_ABOUT_A_DATA_SET = ("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "dataset_infos.json")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:ing|id|idation)?(?![a-z])")


def is_location(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def is_tfds(source: object) -> bool:
    return isinstance(source, str) and source.startswith(TFDS_PREFIX)


def format_of(path: Path, unknown: str = "text") -> str:
    """json, table, workbook, parquet or text, by the ending under any compression."""
    return _FORMATS.get(ending_of(path), unknown)


def ending_of(path: Path) -> str:
    ending = path.suffix.lower()
    return path.with_suffix("").suffix.lower() if ending in _OPENERS or ending == ".gzip" else ending  # .parquet.gzip


def find_files(source: PathLike, any_format: bool = False) -> list[Path]:
    """A file, the files that match a glob, or those of a known format under a folder; in order of name."""
    return list(find_versions(source, any_format))


def find_versions(source: PathLike, any_format: bool = False) -> dict[Path, tuple[int, Any]]:
    """The same files, each with its size and version. In a bucket that takes one listing, and not a request each."""
    path = as_path(source)
    if (kind := kind_of(path)) == "file":
        return {path: size_and_version(path)}
    found = _matching(f"{glob.escape(str(path).rstrip('/'))}/**" if kind else str(path))
    require(found or kind, f"{source} does not exist; give a file, a folder, a glob, hf://datasets/... or tfds:NAME.")
    files = _data_in_folder(source, path, list(found), any_format) if kind else found
    return found if len(files) == len(found) else {file: found[file] for file in files}


def kind_of(path: Path) -> str | None:
    """file, directory or None."""
    return (
        remote.kind_of(path)
        if is_remote(path)
        else "file"
        if path.is_file()
        else "directory"
        if path.is_dir()
        else None
    )


def _data_in_folder(source: PathLike, folder: Path, found: list[Path], any_format: bool) -> list[Path]:
    if is_on_hub(folder):
        found = [file for file in found if file.name not in _ABOUT_A_DATA_SET]
        splits = {name for file in found for name in _SPLIT.findall(str(file).removeprefix(str(folder)).lower())}
        require(len(splits) < 2, f"{source} holds the splits {', '.join(sorted(splits))}; name one with a glob.")
    formats = [(file, format_of(file, unknown="")) for file in found]
    known = [(file, kind) for file, kind in formats if any_format or kind]
    # A workbook beside other files is usually a copy of one of them, or notes. Excel's lock files begin with ~$.
    files = [file for file, kind in known if kind != "workbook"] or [f for f, _ in known if f.name[:2] != "~$"]
    require(files, f"{source} holds no text, JSON Lines, Parquet or table file; name other files with a glob.")
    if len(files) < len(found):
        others = sorted(set(found) - set(files))
        note(f"Left out {len(others)} file(s) of another format, such as {others[0]}; a glob takes any file.")
    return files


def splits_side_by_side(files: Iterable[Path]) -> list[Path]:
    """A training file and a held-out one, whose paths differ only in the split and in numbers, if there are such."""
    splits: dict[str, dict[bool, Path]] = {}
    for file in files:
        name = str(file).lower()
        if found := list(_SPLIT.finditer(name)):
            rest = re.sub(r"\d+", "", f"{name[: found[-1].start()]}*{name[found[-1].end() :]}")
            (pair := splits.setdefault(rest, {}))[found[-1][1] == "train"] = file
            if len(pair) == 2:
                return [pair[True], pair[False]]
    return []


def _matching(pattern: str) -> dict[Path, tuple[int, Any]]:
    """Hidden files are left out, unless the pattern names them."""
    if not is_remote(pattern):
        names = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)), key=lambda name: name.split("/"))
        return {file: size_and_version(file) for file in _paths(tuple(names))}
    found = remote.matching_files(pattern)
    return {file: found[file] for file in sorted(found) if str(file).count("/.") == pattern.count("/.")}


@functools.lru_cache(maxsize=4)
def _paths(names: tuple[str, ...]) -> list[Path]:
    """Every cell of a sweep lists the same files, and making their paths takes longer than checking them."""
    return list(map(Path, names))


def text_encoding(name: str) -> str:
    """UTF-8 files may begin with a byte-order mark."""
    try:
        canonical = codecs.lookup(name).name
        "a".encode(name)  # refuses codecs such as hex, which are not for text
    except LookupError as error:
        raise UsageError(f"There is no encoding named {name!r}; try utf-8, utf-16, cp1252 or gb18030.") from error
    return "utf-8-sig" if canonical == "utf-8" else canonical


def read_range(path: Path, start: int, stop: int) -> bytes:
    if is_remote(path):
        return remote.read_range(path, start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def open_stored(path: Path) -> Any:
    """Without unpacking."""
    return remote.open_to_read(path) if is_remote(path) else path.open("rb")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with open_stored(path) as file, _OPENERS.get(path.suffix.lower(), nullcontext)(file) as raw:
            yield raw
    except ConnectionError:  # it says nothing against the file
        raise
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UsageError(f"Cannot read {path} ({error}); check that the file is whole.") from error


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with open_bytes(path) as raw:
            yield io.TextIOWrapper(raw, encoding, newline=newline)
    except UnicodeError as error:
        name = encoding.removesuffix("-sig")
        raise UsageError(f"{path} is not {name} text; name its encoding with --encoding.") from error


@contextmanager
def open_seekable(path: Path) -> Iterator[Any]:
    """A compressed file is unpacked to a temporary one."""
    with open_bytes(path) as raw, tempfile.TemporaryFile() as unpacked:
        if compressed := path.suffix.lower() in _OPENERS:
            shutil.copyfileobj(raw, unpacked)
        yield unpacked if compressed else raw


def checked_text(text: str, path: Path) -> str:
    if "\0" in text:
        raise UsageError(f"{path} holds zero bytes, so it is binary or UTF-16; give text, or set --encoding utf-16.")
    return text


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each ends in LF, or ends the file. A lone CR is part of its line, unless all the file's lines end that way."""
    lines = lines_as_written(path, encoding, "\n")
    top = list(itertools.islice(lines, 2))
    if len(top) == 1:
        yield from io.StringIO(top.pop(), newline=None)
    for line in itertools.chain(top, lines):
        yield line.rstrip("\r\n") + "\n" if line.endswith(("\r\n", "\r")) else line


def lines_as_written(path: Path, encoding: str, newline: str | None) -> Iterator[str]:
    """`newline` is as for `open`."""
    with open_text(path, encoding, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 1), ""), 1):
            if len(line) > RECORD_LIMIT:
                raise UsageError(f"{path}, line {number}, is over {RECORD_LIMIT:,} characters; put a record on a line.")
            yield checked_text(line, path)


def read_text(path: Path, encoding: str) -> str:
    """For a file that is one record."""
    with open_text(path, encoding) as file:
        text = file.read(RECORD_LIMIT + 1)
    require(len(text) <= RECORD_LIMIT, f"{path} is over {RECORD_LIMIT:,} characters; divide it, or use JSON Lines.")
    return checked_text(text, path)
