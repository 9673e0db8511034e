"""The dev and test sets of a fine-tuning run, and their scores."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.datasets.line_files import paired
from gptbert.data.datasets.parallel import aligned_files
from gptbert.data.io.files import is_location
from gptbert.data.io.source import Source, named_locations, refuse_unused_table_options
from gptbert.data.io.table_settings import table_options
from gptbert.data.io.tfds import dev_splits, held_out_source, is_whole_data_set
from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.inference.predicting import Encoded, Predictor, task_of
from gptbert.metrics.overlap import Overlap, in_words, overlap_of, text_hashes, with_overlap
from gptbert.store.files import write_json_lines
from gptbert.train.result import Validation
from gptbert.train.settings import Finetune


def guarded_sources(settings: Finetune) -> tuple[Source, dict[str, Source]]:
    """The training set and the dev sets. A folder or a glob gives none of the files that are held out from it."""
    dev, tests = dev_sources(settings), test_sources(settings).values()
    train = training_source(settings).without([*dev.values(), *tests])
    return train, {name: source.without(tests) for name, source in dev.items()}


def training_source(settings: Finetune) -> Source:
    return _source(settings, settings.train, settings.limit)


def _source(settings: Finetune, data: Any, limit: int | None) -> Source:
    return Source.of(
        data, settings.text, settings.encoding, label=settings.label, limit=limit, **table_options(settings)
    )


def dev_sources(settings: Finetune) -> dict[str, Source]:
    """By name. A whole TFDS data set brings its own."""
    dev: Mapping[str, Any]
    if settings.dev is None:
        splits = dev_splits(settings.train) if is_whole_data_set(settings.train) else []
        dev = {split: f"{settings.train}:{split}" for split in splits}
    else:
        dev = _by_name(settings, "dev")
    require(dev or settings.dev_limit is None, "dev_limit has no effect without a dev set; leave it out.")
    refuse_unused_table_options(settings, [settings.train, *dev.values(), *_by_name(settings, "test").values()])
    return {name: _source(settings, held_out_source(data), settings.dev_limit) for name, data in dev.items()}


def test_sources(settings: Finetune) -> dict[str, Source]:
    named = _by_name(settings, "test")
    return {name: _source(settings, held_out_source(data, "test"), None) for name, data in named.items()}


def _by_name(settings: Finetune, field: str) -> Mapping[str, Any]:
    if (given := getattr(settings, field)) is None:
        return {}
    if isinstance(given, Mapping):
        require(all(isinstance(name, str) for name in given), f"{field} must map names to examples.")
        return given
    listed = [given] if is_location(given) else given
    several = isinstance(listed, list | tuple) and listed and all(map(is_location, listed))
    if not several or _is_one_set(settings, listed):
        return {field: given}
    return named_locations(listed, lambda location: Path(location).name)


def _is_one_set(settings: Finetune, locations: Sequence[Any]) -> bool:
    """Two files that are aligned line by line."""
    source = _source(settings, locations, None)
    if not source.is_files or any(name != location for name, location in named_locations(set(locations)).items()):
        return False
    if settings.task.reads_aligned_files:
        return bool(aligned_files(source))
    files = source.files(any_format=True)
    return len(files) == 2 and len(paired(source, files, ())) == 1


@dataclasses.dataclass(frozen=True)
class DevSet:
    name: str
    origin: str
    encoded: Encoded
    overlap: Overlap


def counted_overlap(origin: str, encoded: Encoded, others: Mapping[str, np.ndarray]) -> Overlap:
    """`others` holds the `text_hashes` of the sets that these examples should be held out from."""
    if overlap := overlap_of(text_hashes(example.texts for example in encoded.examples), others):
        note(f"Warning: in {origin}, {in_words(overlap)}.")
    return overlap


def validate(predictor: Predictor, sets: list[DevSet]) -> Validation:
    """The first set's metrics go by their plain names. With several, each also has its own: `accuracy/NAME`."""
    if not sets:
        return Validation()
    predictions = [each.encoded.predict(predictor) for each in sets]
    scores = [
        with_overlap(each.encoded.score(task_of(predictor.model), found, each.origin), each.overlap)
        for each, found in zip(sets, predictions, strict=True)
    ]

    def gathered(field: str) -> dict[str, Any]:
        own = {
            f"{key}/{each.name}": value
            for each, one in zip(sets, scores, strict=True)
            for key, value in getattr(one, field).items()
        }
        return getattr(scores[0], field) | (own if len(sets) > 1 else {})

    protocol = ". Also ".join(each.protocol for each in scores)
    return Validation(
        gathered("metrics"),
        len(predictions[0]),
        protocol,
        gathered("standard_errors"),
        gathered("details"),
        predictions,
    )


def write_predictions(folder: Path, sets: list[DevSet], validation: Validation, stem: str = "predictions") -> None:
    for number, (each, predictions) in enumerate(zip(sets, validation.predictions, strict=True)):
        ending = f"-{number + 1}-{re.sub(r'[^0-9A-Za-z_]+', '-', each.name)}" if number else ""
        hosts.by_leader(write_json_lines, folder / f"{stem}{ending}.jsonl", each.encoded.records(predictions))
