"""Class names, and matching a file's labels to them."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.datasets.examples import Example, with_plain_minus
from gptbert.data.datasets.line_files import FASTTEXT_PREFIX
from gptbert.errors import UsageError, require

LABEL_SEPARATORS = rf"[,;|，；、]|\s+(?={FASTTEXT_PREFIX})"

_MOST_LABELS = 10_000
_RARE = 0.1  # the share of a class up to which another spelling passes for a slip
_WORD = re.compile(r"[^\W\d_]{3}")
_WRITTEN_LIST = re.compile(r"""\[\]|[\[({]['"].*['"],?[\])}]|\[[\d. ]+\]|\[.*,.*\]""", re.DOTALL)
# SNLI's, pandas', databases' and spreadsheets'
_NO_LABEL = re.compile(r"-|nan|null|-?inf|<NA>|\\N|#?N/A|N\.A\.?|#[A-Z/0]+[!?]", re.IGNORECASE)
# These may name a class among words, but not among numbers.
_NO_NUMBER = re.compile(r"none|nil|na|nat|unknown|missing|unlabell?ed|tbd|todo|[-–—?._]+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?|true|false", re.IGNORECASE)


def label_name(label: Any) -> str:
    """A spreadsheet may save 1 as 1.0 or 1,00, and a Chinese keyboard types it full-width."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", with_plain_minus(unicodedata.normalize("NFKC", str(label))))


@dataclasses.dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        require(len(self._indices) == len(self.names), f"The labels {self.names} name a class twice.")

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {self.key(name): index for index, name in enumerate(self.names)}

    @functools.cached_property
    def _cased(self) -> set[str]:
        """In lower case, the names that several classes share."""
        counts = collections.Counter(_bare(name).casefold() for name in self.names)
        return {name for name, count in counts.items() if count > 1}

    def key(self, label: Any) -> str:
        """Equal for the spellings of one class. Case counts only where it tells two classes apart."""
        name = _bare(label)
        return name if name.casefold() in self._cased else name.casefold()

    def __contains__(self, label: Any) -> bool:
        return self.key(label) in self._indices

    def index(self, label: Any, where: str = "A prediction", declared: tuple[str, ...] = ()) -> int:
        """By name. An integer that is no name is an index, if no class is named by one."""
        if declared and _needs_declared_order(self, declared) and label_name(label) in declared:
            return declared.index(label_name(label))
        if (key := self.key(label)) in self._indices:
            return self._indices[key]
        name, numbered = label_name(label), map(str, range(len(self.names)))
        if name in numbered and not any(map(str.isdecimal, self._indices)):
            return int(name)
        raise UsageError(
            f"{where} has the label {name!r}, which is not among {listed(self.names)}; "
            "fix it or, for training, list every class with --labels."
        )


@functools.lru_cache(maxsize=16)
def _needs_declared_order(classes: Classes, declared: tuple[str, ...]) -> bool:
    """The model knows only numbers, and the data set says which is which. Yelp's class 0 is named 1."""
    numbers = [classes.key(name).removeprefix("label_") for name in classes.names]
    return numbers == list(map(str, range(len(declared)))) and not all(name in classes for name in declared)


class WithClasses:
    """For a task whose head has an output for each of its `labels`."""

    labels: tuple[str, ...]

    @functools.cached_property
    def _classes(self) -> Classes:
        return Classes(self.labels)

    @property
    def width(self) -> int:
        return len(self.labels)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20)


def _bare(label: Any) -> str:
    return label_name(label).removeprefix(FASTTEXT_PREFIX)


def refuse_indices(task: Any, examples: Iterable[Example]) -> None:
    """For classes that were only sorted by name. Their order does not say which of them a number means."""
    if not isinstance(task, WithClasses) or any(_bare(name).isdecimal() for name in task.labels):
        return
    classes = Classes(task.labels)
    for example in examples:
        for label in example.label if isinstance(example.label, tuple) else [example.label]:
            if label_name(label).isdecimal() and label not in classes:
                raise UsageError(
                    f"{example.where} has the label {label}, but the classes have names "
                    f"({listed(classes.names)}) and no declared order. Write the names in the file, or "
                    "fine-tune with --labels, listing the classes in the order of their numbers."
                )


def refuse_several(labelled: Iterable[tuple[Any, str]]) -> None:
    """Where an example has one class, a list of labels would become a class of its own."""
    first: dict[str, str] = {}
    for label, where in labelled:
        first.setdefault(str(list(label) if isinstance(label, tuple | set) else label), where)
    for name, where in first.items():
        parts = {part.strip() for part in re.split(LABEL_SEPARATORS, name)}
        is_joined = len(parts) > 1 and parts <= first.keys() and not re.fullmatch(r"-?\d+,00?", name)
        require(
            not (is_joined or _WRITTEN_LIST.fullmatch(name)),
            f"{where} has the label {name:.60}, which is a list. For several labels to a text, use --task multi-label "
            "(gptbert.MultiLabel); if it is the name of one class, list every class in --labels.",
        )


def classes_in(labelled: Iterable[tuple[Any, str]]) -> tuple[str, ...]:
    """From labels and their places, sorted by number or by name. Of spellings that differ in case, the lower stands."""
    first: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for label, where in labelled:
        if not np.isscalar(label):
            raise UsageError(f"{where} has the label {label!s:.40}; give one name or number.")
        first.setdefault(name := label_name(label), where)
        counts[name] += 1
    others = [name for name in first if not (_NO_NUMBER.fullmatch(name) or _NO_LABEL.fullmatch(name))]
    among_numbers = len(others) > 1 and all(map(_NUMBER.fullmatch, others))
    among_codes = all(len(name) <= 4 and name.isupper() for name in others)  # NA may be North America
    for name, where in first.items():
        require(
            not _NO_LABEL.fullmatch(name)
            and not (among_numbers and _NO_NUMBER.fullmatch(name))
            and not (name == "NA" and not among_codes)
            and not (name == "-1" and "2" in first and "-2" not in first),
            f"{where} has the label {name}, which usually means none; remove it, or list it in --labels.",
        )
    for name, where in first.items():
        require(
            not (name[1:].endswith((".", "。")) and name[:-1].isalpha() and name[:-1] in first),
            f"{where} has the label {name!r} beside {name[:-1]!r}; spell them alike, or list both in --labels.",
        )
    names = sorted(_merged_by_case(counts, first), key=str.casefold)
    require(len(names) > 1, f"Every training example has the label {names[0]!r}; give at least two classes.")
    require(len(names) <= _MOST_LABELS, f"There are {len(names):,} different labels; is --label the right column?")
    return tuple(sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names)


def _merged_by_case(counts: collections.Counter[str], first: dict[str, str]) -> list[str]:
    """A word in another case is a slip. Among short codes, such as CM7 and Cm7, case may be all that differs."""
    groups: dict[str, list[str]] = {}
    for name in sorted(counts):
        groups.setdefault(_bare(name).casefold(), []).append(name)
    codes = {key for key in groups if not _WORD.search(key)}
    merged = {key: names for key, names in groups.items() if len(names) > 1}
    for key, names in merged.items():
        *others, commonest = sorted(names, key=counts.__getitem__)
        is_rare = sum(counts[name] for name in others) <= _RARE * counts[commonest]
        require(
            is_rare or key not in codes or len(codes) == 1,
            f"{first[others[0]]} has the label {others[0]!r} beside {commonest!r}. List the classes in --labels: "
            "both spellings if they are two classes, or one of them if they are the same.",
        )
    if merged:
        shown = "; ".join(" and ".join(f"{name} ({counts[name]:,})" for name in names) for names in merged.values())
        note(f"Labels that differ only in case are one class: {shown}. To keep them apart, list each in --labels.")
    return [names[-1] for names in groups.values()]
