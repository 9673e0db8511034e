"""Paths, whole-file writes and versioned JSON."""

import json
import os
from pathlib import Path
from typing import Any

from gptbert.errors import UsageError, require

FORMATS = {"run": 1, "model": 1, "tokenizer": 1, "token cache": 1}

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    require("://" not in str(path), f"{path} is a remote location; use a folder on a disk, or mount the bucket.")
    require(str(path).strip(), "A path is empty; is a shell variable unset?")
    return Path(os.path.expanduser(path)).absolute()


def as_folder(path: PathLike) -> Path:
    """A folder to write in, which need not exist yet."""
    folder = as_path(path)
    require(not folder.is_file(), f"{path} is a file; give a folder.")
    return folder


def cache_root(folder: PathLike | None = None) -> Path:
    """Where vocabularies, token caches and compiled programs are kept between runs."""
    return as_folder(folder or os.environ.get("GPTBERT_CACHE") or "~/.cache/gptbert")


def write_whole(path: Path, content: bytes) -> None:
    """After a kill the file is either absent, as it was, or complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({error}); restore it from a copy.") from error


def write_versioned(path: Path, kind: str, content: dict[str, Any]) -> None:
    stamped = {"format": kind, "version": FORMATS[kind], **content}
    write_whole(path, json.dumps(stamped, indent=1).encode() + b"\n")


def read_versioned(path: Path, kind: str) -> dict[str, Any]:
    content = read_json(path)
    require(isinstance(content, dict) and content.pop("format", None) == kind, f"{path} is not a gptbert {kind}.")
    version = content.pop("version")
    require(
        version <= FORMATS[kind],
        f"{path} is a {kind} of format {version}, and this gptbert reads up to {FORMATS[kind]}; upgrade gptbert.",
    )
    return content
