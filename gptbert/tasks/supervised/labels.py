"""Class names, and matching a file's labels to them."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from gptbert.errors import UsageError, require

_MOST_LABELS = 10_000
_NO_LABEL = re.compile(r"-|nan|null|-?inf|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)  # SNLI's, pandas' and spreadsheets'


def label_name(label: Any) -> str:
    """A spreadsheet may save 1 as 1.0 or 1,00, and a Chinese keyboard types it full-width."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", unicodedata.normalize("NFKC", str(label)))


@dataclasses.dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        require(len(self._indices) == len(self.names), f"The labels {self.names} name a class twice.")

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {label_name(name).casefold(): index for index, name in enumerate(self.names)}

    def __contains__(self, label: Any) -> bool:
        return label_name(label).casefold() in self._indices

    def index(self, label: Any, where: str = "A prediction", declared: tuple[str, ...] = ()) -> int:
        """By name, whatever its case. An integer that is no name is an index, if no class is named by one."""
        name = label_name(label)
        if name.casefold() in self._indices:
            return self._indices[name.casefold()]
        numbered = [str(index) for index in range(len(self.names))]
        if name in declared and [each.removeprefix("label_") for each in self._indices] == numbered[: len(declared)]:
            return declared.index(name)  # the model knows only numbers, and the data set says which is which
        if name in numbered and not any(map(str.isdecimal, self._indices)):
            return int(name)
        raise UsageError(
            f"{where} has the label {name!r}, which is not among {', '.join(self.names[:20])}; "
            "fix it or, for training, list every class with --labels."
        )


def classes_in(labelled: Iterable[tuple[Any, str]]) -> tuple[str, ...]:
    """From labels and their places, sorted by number or by name. Of spellings that differ in case, the lower stands."""
    first: dict[str, str] = {}
    for label, where in labelled:
        if not np.isscalar(label):
            raise UsageError(f"{where} has the label {label!s:.40}; give one name or number.")
        first.setdefault(label_name(label), where)
    for name, where in first.items():
        require(
            not _NO_LABEL.fullmatch(name) and not (name == "-1" and "2" in first and "-2" not in first),
            f"{where} has the label {name}, which usually means none; remove it, or list it in --labels.",
        )
    names = sorted({name.casefold(): name for name in sorted(first)}.values(), key=str.casefold)
    require(len(names) > 1, f"Every training example has the label {names[0]!r}; give at least two classes.")
    require(len(names) <= _MOST_LABELS, f"There are {len(names):,} different labels; is --label the right column?")
    return tuple(sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names)
