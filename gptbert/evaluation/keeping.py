"""In a sweep's cell an evaluation keeps its scores, because the trial is called again each time that the sweep is."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.data.datasets.choice_sets import labels_beside
from gptbert.data.io.files import find_versions, is_tfds
from gptbert.data.io.source import Source
from gptbert.data.io.tfds import TfdsSource
from gptbert.devices import hosts
from gptbert.errors import UsageError
from gptbert.evaluation.settings import Evaluate, Evaluation
from gptbert.model import Model
from gptbert.recipes.trained_on import kept_hashes
from gptbert.runs.cell import RunningCell, Seen
from gptbert.runs.folder import versions
from gptbert.store.files import is_remote, read_json, size_and_version, write_whole
from gptbert.store.weights import checksums
from gptbert.tasks.parts import evaluation_length

_SMALL = 2**24  # bytes of data
_ELSEWHERE_OR_UNREAD = ("params", "execution", "_run", "source", "stored_as")  # a loaded model has others


class _KeptEvaluation(Evaluation):
    """The records hold the data's text, so they are not kept. Reading them scores the data again."""

    _score: Callable[[], Evaluation]

    @classmethod
    def of(cls, summary: dict[str, Any], score: Callable[[], Evaluation]) -> Evaluation:
        vars(kept := object.__new__(cls)).update(summary, _score=score)
        return kept

    @functools.cached_property
    def records(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._score().records


def kept_or_scored(
    cell: RunningCell, settings: Evaluate, model: Model, sources: list[Source], score: Callable[[], Evaluation]
) -> Evaluation:
    """Scores again unless all is the same. A user's code may read anything, so with it nothing is kept."""
    own_code: list[type] = []
    parts = {name: value for name, value in vars(model).items() if name not in _ELSEWHERE_OR_UNREAD}
    parts["tokenizer"] = [type(model.tokenizer), model.tokenizer.fingerprint, model.tokenizer.usage]
    inputs = {name: getattr(settings, name) for name in ("task", "seq_len", "seed", "shots", "shared_shots")} | {
        "model": [type(model), parts, str(model.execution.dtype)],
        "weights": checksums(model.params),
        "data": list(map(_contents, sources)),
    }
    asked = {name: hashed(_plain(value, own_code)) for name, value in inputs.items()}
    rest = {name: value for name, value in vars(settings).items() if name not in {*inputs, "train", "mesh"}}
    trained_on = kept_hashes(model._run) if model._run else None
    key = hashed([asked, _plain([rest, [each.name for each in sources], trained_on], own_code), versions()])
    file = cell.folder / ".evaluations" / f"{key}.json"
    if summary := hosts.by_leader(lambda: None if own_code or settings.out else _read(file)):
        found = _KeptEvaluation.of(summary, score)
    else:
        found = score()
        hosts.by_leader(lambda: None if own_code else _keep(file, found))
    if any(each.run for each in cell.seen):  # they differ by seed, and the runs' settings stand for them
        asked |= {"model": "of a run", "weights": "of a run"}
    defaults = {} if settings.seq_len or model.seq_len else {"limit on seq_len": evaluation_length(model)}
    cell.seen.append(Seen(found.metrics, found.details, settings=asked, defaults=defaults))
    return found


def hashed(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def _plain(value: Any, own_code: list[type]) -> Any:
    """As JSON, in order. Whatever is neither plain data nor gptbert's is only named, and added to `own_code`."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), own_code)
    kind = value if isinstance(value, type) else type(value)
    is_ours = kind.__module__.partition(".")[0] == "gptbert"
    if kind is value and is_ours:
        return kind.__qualname__
    if type(value) in (list, tuple, dict) or (is_ours and isinstance(value, tuple)):
        return [_plain(each, own_code) for each in (value.items() if isinstance(value, dict) else value)]
    if is_ours and dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        return [kind.__qualname__, _plain(fields, own_code)]
    own_code.append(kind)
    return getattr(value, "__qualname__", kind.__qualname__)


def _contents(source: Source) -> list[Any]:
    """Small local files count by their bytes, which a copy keeps. The others count by their versions."""
    files: dict[Path, Any] = {}
    for location in source.locations:
        if is_tfds(location):
            files |= {path: size_and_version(path) for path in TfdsSource(location).files()}
        else:
            files |= (found := find_versions(location, any_format=True))
            files |= {path: size_and_version(path) for path in labels_beside(found)}
    is_small = sum(size for size, _ in files.values()) < _SMALL and not any(map(is_remote, files))
    contents = [
        [path.name, hashlib.sha256(path.read_bytes()).hexdigest()] if is_small else [path, version]
        for path, version in files.items()
    ]
    return [contents, dataclasses.replace(source, locations=tuple(filter(is_tfds, source.locations)))]


def _read(file: Path) -> dict[str, Any] | None:
    with suppress(UsageError):
        return read_json(file) if file.exists() else None
    return None


def _keep(file: Path, found: Evaluation) -> None:
    with suppress(OSError):  # a full or read-only disk costs only time
        write_whole(file, json.dumps(found.summary()).encode())
