"""Files on Google Cloud Storage and on the Hugging Face Hub, through fsspec.

An object in a bucket is written whole or not at all, and never appended to, renamed or mapped. The Hub is only read.
"""

import functools
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import fsspec
from etils import epath

from gptbert.errors import UsageError, require
from gptbert.store import hub_data

_READ_BYTES, _READS_KEPT = 2**24, 6  # several, because a Parquet file's columns are read side by side

_reached: set[str] = set()


def _client(path: Path | str) -> Any:
    if hub_data.is_on_hub(path):
        return fsspec.filesystem("hf")
    # By default gcsfs trusts a listing for ever, and so would Orbax through it; other hosts' files would not show.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return fsspec.filesystem("gcs")


def _ask(path: Path | str, method: str, *args: Any, **options: Any) -> Any:
    call = functools.partial(getattr(_client(path), method), str(path), *args, **options)
    return hub_data.patiently(call) if hub_data.is_on_hub(path) else call()  # gcsfs repeats a request by itself


@functools.cache
def _keep_tensorflow_out() -> None:
    """Where TensorFlow is installed, etils would open files with it, and its file objects fail in Python's readers."""
    os.environ["EPATH_USE_TF"] = "0"
    epath.gpath._is_tf_installed.cache_clear()


def remote_path(url: str) -> Path:
    """It acts as a `pathlib.Path` in all that gptbert asks of one."""
    _keep_tensorflow_out()
    if hub_data.is_on_hub(url):
        return epath.Path(hub_data.pinned(url))  # type: ignore[return-value]
    name = url.removeprefix("gs://").partition("/")[0]
    require(name, f"{url} names no bucket; is a shell variable unset?")
    if name not in _reached:
        try:
            _client(url).ls(name)
        except Exception as error:  # gcsfs and Google's libraries raise many unrelated types
            raise UsageError(
                f"Cannot list gs://{name} ({type(error).__name__}: {str(error)[:160]}). Check its name, and that this "
                "machine may use it: `gcloud auth application-default login` signs in."
            ) from error
        _reached.add(name)
    return epath.Path(url)  # type: ignore[return-value]


def kind_of(path: Path) -> str | None:
    """file, directory or None. Unlike `is_file`, it does not take a failed request for an absent file."""
    try:
        return None if "*" in str(path) else _ask(path, "info")["type"]
    except FileNotFoundError:
        return None


def matching_files(pattern: str) -> dict[Path, tuple[int, str]]:
    """With the size and version of each, which come with the listing."""
    try:
        scheme, found = pattern.partition("://")[0], _ask(pattern, "glob", detail=True)
    except FileNotFoundError:  # such as a commit that the Hub does not have
        return {}
    files = {name: each for name, each in found.items() if each["type"] == "file" and name[-1] != "/"}
    return {epath.Path(f"{scheme}://{name}"): _size_and_version(each) for name, each in files.items()}  # type: ignore[misc]


def sizes_in(folder: Path) -> dict[str, int]:
    return {each["name"].rpartition("/")[2]: each["size"] for each in _ask(folder, "ls", detail=True)}


def size_and_version(path: Path) -> tuple[int, str]:
    return _size_and_version(_ask(path, "info"))


def _size_and_version(found: dict[str, Any]) -> tuple[int, str]:
    return found["size"], str(found.get("generation", found.get("blob_id")))


def read_range(path: Path, start: int, stop: int) -> bytes:
    options = {"cache_type": "none"} if hub_data.is_on_hub(path) else {}
    return _ask(path, "cat_file", start, stop, **options) if stop > start else b""


def read_ranges(ranges: Sequence[tuple[Path, int, int]]) -> list[bytes]:
    """Each is a file, a start and a stop. They are fetched side by side."""
    files, starts, stops = zip(*ranges, strict=True)
    found = _client(files[0]).cat_ranges(list(map(str, files)), list(starts), list(stops), on_error="raise")
    for (file, start, stop), content in zip(ranges, found, strict=True):
        if not isinstance(content, bytes) or len(content) != stop - start:
            raise OSError(f"Cannot read bytes {start:,} to {stop:,} of {file} ({content!r:.160}).")
    return found


class _InLargeReads(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        size = size_and_version(path)[0]
        read = functools.partial(_whole_range, path, size)
        self._size, self._place, self._part = size, 0, functools.lru_cache(_READS_KEPT)(read)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        if self._place >= self._size:
            return 0
        index, offset = divmod(self._place, _READ_BYTES)
        content = memoryview(self._part(index))[offset : offset + len(buffer)]
        buffer[: len(content)] = content
        self._place += len(content)
        return len(content)


def _whole_range(path: Path, size: int, index: int) -> bytes:
    start, stop = index * _READ_BYTES, min(size, (index + 1) * _READ_BYTES)
    if len(content := read_range(path, start, stop)) != stop - start:
        raise OSError(f"{len(content):,} bytes came instead of {stop - start:,}")
    return content


def open_to_read(path: Path) -> IO[bytes]:
    """Few requests, each of which is repeated if it fails. Nothing is stored on the disk."""
    return io.BufferedReader(_InLargeReads(path))


def clients_for(paths: Sequence[Any]) -> dict[str, Any]:
    """For `use_clients` in a worker process. The Hub's client carries its listings, so no worker asks for them."""
    schemes = {str(path).partition("://")[0] for path in paths} & {"gs", "hf"}
    return {"conf": fsspec.config.conf, "clients": [_client(f"{scheme}://") for scheme in schemes]}


def use_clients(settings: dict[str, Any]) -> None:
    _keep_tensorflow_out()
    fsspec.config.conf.update(settings["conf"])
    for client in settings["clients"]:
        for protocol in (client.protocol,) if isinstance(client.protocol, str) else client.protocol:
            fsspec.register_implementation(protocol, type(client), clobber=True)
