"""A folder's name may be private, so what is published names only the files."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SCORED = re.compile(r"\d examples of (.*?), [\d,]+ cut")
_ABSOLUTE = r"(?:/|~/|\.\.?/|(?:gs|file)://)"
_FOLDERS = re.compile(rf"(?:(?<![^\s=])|(?<=\w/)){_ABSOLUTE}(?:(?:(?! {_ABSOLUTE})[^/,;])+/)*")


class FileNames:
    """`sources` are a run's. A test set that was added to the finished run is named only in a protocol."""

    def __init__(self, sources: Iterable[str], protocols: Iterable[str]) -> None:
        scored = [path for text in protocols for listed in _SCORED.findall(text) for path in listed.split(" + ")]
        paths = {path for each in (*sources, *scored) for path in (each, re.sub(r"^[\w-]+=", "", each))}
        paths = {path for path in paths if "/" in path.rstrip("/") and not re.match(r"([\w-]+=)?tfds:", path)}
        self._paths = sorted(paths, key=lambda path: (-len(path), path))

    def only(self, text: str) -> str:
        for path in self._paths:
            text = text.replace(path, path.rstrip("/").rpartition("/")[2])
        return _FOLDERS.sub("", text)


def file_name_if_path(value: str) -> str:
    """For a task's field, which may as well hold a template or a label."""
    is_path = re.fullmatch(rf"{_ABSOLUTE}[^{{}}]+|[^{{}}]+/[^/{{}}]+\.\w+", value)
    return PurePosixPath(value).name if is_path else value
