"""Google Cloud Storage, where an object is written whole or not at all, and never appended to, renamed or mapped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from gptbert.errors import UsageError, require

_reached: set[str] = set()


def _client() -> Any:
    # By default gcsfs trusts a listing for ever, and so would Orbax through it; other hosts' files would not show.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return fsspec.filesystem("gcs")


def bucket_path(url: str) -> Path:
    """It acts as a `pathlib.Path` in all that gptbert asks of one."""
    name = url.removeprefix("gs://").partition("/")[0]
    require(name, f"{url} names no bucket; is a shell variable unset?")
    if name not in _reached:
        try:
            _client().ls(name)
        except Exception as error:  # gcsfs and Google's libraries raise many unrelated types
            raise UsageError(
                f"Cannot list gs://{name} ({type(error).__name__}: {str(error)[:160]}). Check its name, and that this "
                "machine may use it: `gcloud auth application-default login` signs in."
            ) from error
        _reached.add(name)
    return epath.Path(url)  # type: ignore[return-value]


def matching_files(pattern: str) -> list[Path]:
    found = _client().glob(pattern, detail=True)
    return [bucket_path(f"gs://{name}") for name, each in found.items() if each["type"] == "file" and name[-1] != "/"]


def sizes_in(folder: Path) -> dict[str, int]:
    return {each["name"].rpartition("/")[2]: each["size"] for each in _client().ls(str(folder), detail=True)}


def size_and_version(path: Path) -> tuple[int, str]:
    found = _client().info(str(path))
    return found["size"], str(found.get("generation"))


def read_ranges(ranges: Sequence[tuple[Path, int, int]]) -> list[bytes]:
    """Each is a file, a start and a stop. They are fetched side by side."""
    files, starts, stops = zip(*ranges, strict=True)
    found = _client().cat_ranges(list(map(str, files)), list(starts), list(stops), on_error="raise")
    for (file, start, stop), content in zip(ranges, found, strict=True):
        if not isinstance(content, bytes) or len(content) != stop - start:
            raise OSError(f"Cannot read bytes {start:,} to {stop:,} of {file} ({content!r:.160}).")
    return found
