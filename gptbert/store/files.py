"""Paths, whole-file writes and versioned JSON."""

import errno
import fnmatch
import glob
import io
import itertools
import json
import math
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from gptbert.errors import UsageError, require
from gptbert.store.hub_data import is_on_hub

FORMATS = {"run": 4, "model": 4, "tokenizer": 2, "token cache": 2, "sweep": 4}

JSON_DEPTH = 100  # of lists and objects inside each other

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)

_PARTIAL = f".{'[0-9a-f]' * 8}.partial"  # the pattern of what `whole_file` adds to a name
_USUAL_CACHE = "~/.cache/gptbert"

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return str(path).startswith(("gs://", "hf://"))


def as_path(path: PathLike) -> Path:
    if is_remote(path):
        from gptbert.store.remote import remote_path

        return remote_path(str(path))
    require("://" not in str(path), f"{path} is neither on a disk nor on gs://; copy it, or mount its bucket.")
    require(str(path)[:4] not in ("gs:/", "hf:/"), f"{path} has lost a slash, as in a pathlib.Path; give it as text.")
    require(str(path).strip(), "A path is empty; is a shell variable unset?")
    return Path(os.path.expanduser(path)).absolute()


def _to_write(path: PathLike) -> Path:
    require(not is_on_hub(path), f"{path} is on the Hub, which gptbert only reads; give a path on a disk or on gs://.")
    return as_path(path)


def as_folder(path: PathLike) -> Path:
    """A folder to write in, which need not exist yet."""
    folder = _to_write(path)
    require(not folder.is_file(), f"{path} is a file; give a folder.")
    return folder


def is_read_only(folder: Path) -> bool:
    """Whether this user may not write in the folder, or may not make it. Trying is surer than reading its mode."""
    if is_remote(folder):
        return False
    try:
        tempfile.TemporaryFile(dir=next(filter(os.path.exists, (folder, *folder.parents))), prefix=".").close()
    except OSError as error:
        return error.errno in READ_ONLY
    return False


def require_writable(folder: Path, remedy: str = "choose another folder") -> None:
    require(not is_read_only(folder), f"Cannot write to {folder}, which is read-only; {remedy}.")


def output_file(path: PathLike, endings: Sequence[str], *inputs: Any) -> Path:
    """A file to write once the work is done, checked before it begins."""
    file = _to_write(path)
    require(
        file.suffix.lower() in endings and not file.is_dir(),
        f"{path} must be a file whose name ends in {' or '.join(endings)}.",
    )
    listed = [each for given in inputs for each in (given if isinstance(given, list | tuple) else [given])]
    listed = [os.path.expanduser(str(each)) for each in listed if isinstance(each, str | os.PathLike)]
    read = filter(os.path.isfile, listed)
    same = str(file) in listed if is_remote(file) else file.exists() and any(map(file.samefile, read))
    require(not same, f"{path} is also an input; name another file.")
    for each in listed if file.suffix.lower() in (".jsonl", ".csv", ".md") else ():
        require(not _covers(each, file), f"{path} lies in {each}, and would be read as data; name another place.")
    require_writable(file.parent)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _covers(source: str, file: Path) -> bool:
    """Whether a folder or a glob takes the file, once that exists."""
    place, name = (str(each).rstrip("/") if is_remote(each) else os.path.realpath(each) for each in (source, file))
    is_as_deep = "**" in place or place.count("/") == name.count("/")
    return name.startswith(f"{place}/") or (is_as_deep and fnmatch.fnmatchcase(name, place.replace("**/", "*")))


def size_and_version(path: Path) -> tuple[int, Any]:
    """The version changes whenever the content might have."""
    if is_remote(path):
        from gptbert.store import remote

        return remote.size_and_version(path)
    status = path.stat()
    return status.st_size, [status.st_mtime_ns, status.st_ctime_ns]


def file_identity(path: PathLike) -> Any:
    """The same for all the names of a file, links among them."""
    if is_remote(path):
        return str(path)
    status = os.stat(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def sizes_in(folder: Path) -> dict[str, int]:
    """Of each file, by name, from one listing."""
    if is_remote(folder):
        from gptbert.store import remote

        return remote.sizes_in(folder)
    sizes = {}
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process has renamed its partial file
            sizes[entry.name] = entry.stat().st_size
    return sizes


def cache_root(folder: PathLike | None = None) -> Path:
    """Where vocabularies, token caches and compiled programs are kept between runs."""
    return as_folder(folder or os.environ.get("GPTBERT_CACHE") or _USUAL_CACHE)


def local_cache_root(folder: PathLike | None = None) -> Path:
    """For what must be on this machine's own disk."""
    return next(root for root in map(cache_root, (folder, None, _USUAL_CACHE)) if not is_remote(root))


def refresh(folder: Path) -> None:
    """NFS remembers for a minute that a name was absent, unless the folder that holds it is opened again."""
    for each in () if is_remote(folder) else (*reversed(folder.parents), folder):
        with suppress(OSError):
            os.scandir(each).close()


def locked(folder: Path) -> Any:
    """Makes other processes wait. On a bucket, other machines do the same work, and write the same bytes."""
    if folder.exists() and is_read_only(folder):  # what is finished there can be read without a lock
        return nullcontext()
    require_writable(folder, "name another cache with --cache or GPTBERT_CACHE")
    folder.mkdir(parents=True, exist_ok=True)
    return lock_of(folder / "lock")


def lock_of(file: Path) -> FileLock:
    """A bucket has no locks, so there it holds only among the processes of this machine."""
    if is_remote(file):
        file = local_cache_root() / "locks" / uuid.uuid5(uuid.NAMESPACE_URL, str(file)).hex
    return FileLock(file)


@contextmanager
def whole_file(path: Path, tidy: bool = True) -> Iterator[IO[bytes]]:
    """After a kill or an error the file is absent, as it was, or complete.

    `tidy` removes what a kill left of it, which takes a listing of the folder.
    """
    if is_remote(path):
        yield (content := io.BytesIO())
        path.write_bytes(content.getvalue())
        return
    partial, before = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial"), _inode(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM and error.strerror == os.strerror(error.errno):
            raise OSError(
                error.errno, f"{error.strerror}, so {path} is not written; make room and run again."
            ) from None
        if error.errno in READ_ONLY and is_read_only(path.parent):
            raise OSError(error.errno, f"{error.strerror}, so {path} is not written; choose another folder.") from None
        # Another process wrote the same file meanwhile, and took this partial one for abandoned. Its write stands.
        was_removed = error.errno == errno.ESTALE or (error.errno, error.filename) == (errno.ENOENT, str(partial))
        if not (was_removed and _inode(path) not in (None, before)):
            raise
    else:
        if tidy:
            remove_partial_files(path.parent, glob.escape(path.name))
    finally:
        with suppress(OSError):
            partial.unlink()


def _inode(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def is_partial(path: Path) -> bool:
    return path.match(f"*{_PARTIAL}")


def remove_partial_files(folder: Path, pattern: str = "*") -> None:
    """Those that a kill left behind."""
    for partial in () if is_remote(folder) else folder.glob(pattern + _PARTIAL):
        with suppress(OSError):
            partial.unlink()


def write_whole(path: Path, content: bytes, tidy: bool = True) -> None:
    with whole_file(path, tidy) as file:
        file.write(content)


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(finite_or_none, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json_lines(path: Path, records: Iterable[Any]) -> None:
    write_whole(
        path, "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records).encode()
    )


def parse_json(text: str | bytes) -> Any:
    """Python's own limit on nesting differs between its versions."""
    with suppress(RecursionError):
        level = [content := json.loads(text)]
        for _ in range(JSON_DEPTH + 1):
            nodes = [
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            ]
            if not nodes:
                return content
            level = list(itertools.chain.from_iterable(nodes))
    raise ValueError(f"it is nested more than {JSON_DEPTH} deep")


def read_json(path: Path, remedy: str = "restore it from a copy") -> Any:
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({error}); {remedy}.") from error


def write_versioned(path: Path, kind: str, content: dict[str, Any]) -> None:
    stamped = {"format": kind, "version": FORMATS[kind], **content}
    write_whole(path, json.dumps(stamped, indent=1).encode() + b"\n")


def read_versioned(path: Path, kind: str, remedy: str = "restore it from a copy") -> dict[str, Any]:
    """In today's format, whatever the file's is."""
    from gptbert.migration import migrated  # it builds on this module

    content = read_json(path, remedy)
    require(isinstance(content, dict) and content.pop("format", None) == kind, f"{path} is not a gptbert {kind}.")
    require(isinstance(version := content.pop("version", None), int), f"{path} has no version; restore it from a copy.")
    require(
        version <= FORMATS[kind],
        f"{path} is a {kind} of format {version}, and this gptbert reads up to {FORMATS[kind]}; upgrade gptbert.",
    )
    with as_described(path):
        return migrated(kind, version, content)


@contextmanager
def as_described(path: Path) -> Iterator[None]:
    """Round the use of a description's contents, which a stranger may have written."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {error}); restore it from a copy.") from error
