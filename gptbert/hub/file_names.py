"""A folder's name may be private, so what is published names only the files."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

_SCORED = re.compile(r"\d examples of (.*?), [\d,]+ cut|\d item\(s\) of (.*?); ")
_LABELS = re.compile(r"((?:is that of class|as indices into) .*?(?=; |\. Also |$))")  # they may look like paths
_PUBLISHED = ("tfds:", "hf://datasets/")
_ABSOLUTE = r"(?:/|~/|\.\.?/|(?:gs|file)://)"
_FOLDERS = re.compile(rf"(?:(?<![^\s=])|(?<=\w/)){_ABSOLUTE}(?:(?:(?! {_ABSOLUTE})[^/,;])+/)*")


class FileNames:
    """`sources` are a run's. A test set that was added to the finished run is named only in a protocol."""

    def __init__(self, sources: Iterable[str], protocols: Iterable[str]) -> None:
        scored = [path for text in protocols for found in _SCORED.findall(text) for path in "".join(found).split(" + ")]
        paths = [re.sub(r"^[\w-]+=", "", each) for each in (*sources, *scored)]
        paths = [path for path in dict.fromkeys(paths) if "/" in path.rstrip("/") and not path.startswith(_PUBLISHED)]
        self._names: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for path in sorted(paths, key=lambda path: path.count("/")):
            same = [self._names.get(path[slash.end() :]) for slash in re.finditer("/", path)]  # from another folder
            if not (name := next(filter(None, same), None)):
                counts[name := path.rstrip("/").rpartition("/")[2]] += 1
                name += f" ({counts[name]})" * (counts[name] > 1)
            self._names[path] = name

    def only(self, text: str) -> str:
        for path in sorted(self._names, key=len, reverse=True):
            text = text.replace(path, self._names[path])
        return "".join(part if index % 2 else _FOLDERS.sub("", part) for index, part in enumerate(_LABELS.split(text)))


def file_name_if_path(value: str) -> str:
    """For a task's field, which may as well hold a template or a label."""
    is_path = re.fullmatch(rf"{_ABSOLUTE}[^{{}}]+|[^{{}}]+/[^/{{}}]+\.\w+", value)
    return PurePosixPath(value).name if is_path else value
