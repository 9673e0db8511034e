"""The corpora that a pretraining run's settings name."""

import dataclasses
import numbers
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gptbert.console import note, note_once
from gptbert.data.io.files import is_location, kind_of, splits_side_by_side, text_encoding
from gptbert.data.io.source import named_locations, refuse_unused_table_options
from gptbert.data.io.table_settings import checked_table, table_options
from gptbert.data.io.tfds import held_out_source
from gptbert.data.tokens.corpus import Corpus, InMemory, Part
from gptbert.data.tokens.layout import MANIFEST
from gptbert.data.tokens.prepared import prepared_folder, vocabulary_of
from gptbert.data.tokens.vocabulary import vocabulary_for
from gptbert.errors import UsageError, require
from gptbert.nn.config import Config
from gptbert.store.files import as_path, cache_root, file_identity, read_versioned
from gptbert.store.hub_data import pinning
from gptbert.store.records import Json, digest
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.train.settings import Pretrain, Sources
from gptbert.train.start import is_uncased

_HOLDOUT = 0.02


def _corpus(settings: Pretrain, sources: Any) -> Corpus:
    return Corpus(
        tuple(_listed(sources)),
        settings.documents,
        settings.text or "text",
        text_encoding(settings.encoding),
        settings.limit,
        checked_table(**table_options(settings)),
    )


def _validation_corpus(settings: Pretrain, sources: Any) -> Corpus:
    return dataclasses.replace(
        _corpus(settings, [each if isinstance(each, InMemory) else held_out_source(each) for each in _listed(sources)]),
        limit=None,
    )


def _listed(sources: Any, name: str = "records") -> list[Any]:
    """Locations, and records in memory. A list of strings names files."""
    if isinstance(sources, str | os.PathLike | InMemory):
        return [sources]
    if not isinstance(sources, Mapping) and _holds_records(sources):
        return [InMemory(name, sources)]
    listed = [_listed(each, f"{name} {number}") for number, each in enumerate(sources, 1)]
    require(all(len(each) == 1 for each in listed), "A source is a list of files; give it as a folder or a glob.")
    return [source for (source,) in listed]


def _holds_records(data: Any) -> bool:
    if hasattr(data, "iloc") or hasattr(data, "column_names"):  # a data frame, or a Hugging Face data set
        require(
            hasattr(data, "__len__"),
            "A streamed data set cannot be read twice; save it as Parquet, and give the files.",
        )
        return True
    require(isinstance(data, Iterable), f"{data!r:.60} is neither a path nor records like {{'text': ...}}.")
    return isinstance(data, Sequence) and bool(data) and isinstance(data[0], Mapping)


def training_corpora(settings: Pretrain) -> list[tuple[Corpus, float]]:
    """Returns the corpora with their sampling weights, which add up to 1."""
    sources, weights = _listed(settings.data), settings.weights
    require(sources, "Give data: a file, a folder, a glob, hf://datasets/... or tfds:NAME.")
    refuse_unused_table_options(settings, [sources, *(each.sources for each in validation_corpora(settings).values())])
    if isinstance(settings.data, Mapping):
        require(
            all(isinstance(weight, numbers.Real) for weight in settings.data.values()),
            "A dictionary as data maps each path to its weight. Of a data set with splits, give one: data['train'].",
        )
        require(not weights, "data already gives each source's weight; leave weights out.")
        weights = tuple(settings.data.values())
    if not weights:
        return [(_corpus(settings, sources), 1.0)]
    require(
        len(weights) == len(sources) and min(weights) > 1e-5 * sum(weights),
        f"Give a positive weight, at least 1e-5 of their sum, for each of the {len(sources)} source(s); got {weights}.",
    )
    return [(_corpus(settings, source), weight / sum(weights)) for source, weight in zip(sources, weights, strict=True)]


def validation_corpora(settings: Pretrain) -> dict[str, Corpus]:
    if settings.validation is None:
        return {}
    require(settings.holdout is None, "Give validation corpora or a holdout fraction, not both.")
    named: Any = settings.validation
    if not isinstance(named, Mapping):
        listed = _listed(named, "validation")
        named = named_locations(filter(is_location, listed)) | {
            str(each): each for each in listed if not is_location(each)
        }
    return {name: _validation_corpus(settings, source) for name, source in named.items()}


def _without_validation(corpus: Corpus, validation: dict[str, Corpus]) -> Corpus:
    """A folder or a glob may cover a validation file. Only a corpus that is itself given as validation keeps it."""
    own, held = _files_of(corpus), [set(_files_of(each).values()) for each in validation.values()]
    shared = [part for part, file in own.items() if any(file in files for files in held)]
    if not shared or set(own.values()) in held:
        return corpus
    require(
        len(shared) < len(corpus.parts),
        f"All of {corpus.name} is also among the validation files; give other files as validation.",
    )
    note(f"Left {len(shared)} validation file(s) out of the training data, such as {shared[0]}.")
    return corpus.without(set(shared))


def _files_of(corpus: Corpus) -> dict[Part, Any]:
    return {part: file_identity(part) for part in corpus.parts if isinstance(part, os.PathLike)}


class Corpora(NamedTuple):
    training: list[tuple[Corpus, float]]  # with their sampling weights
    validation: dict[str, Corpus]
    holdout: float

    @classmethod
    def of(cls, settings: Pretrain, holds_out_files: bool = True) -> "Corpora":
        training, named = training_corpora(settings), validation_corpora(settings)
        names = [corpus.name for corpus, _ in training]
        for name in names:
            require(names.count(name) == 1, f"{name} is in the mixture twice; give it once.")
        if named and holds_out_files:
            training = [(_without_validation(corpus, named), weight) for corpus, weight in training]
        return cls(training, named, 0 if named else _HOLDOUT if settings.holdout is None else settings.holdout)

    @property
    def all(self) -> list[Corpus]:
        return [*(corpus for corpus, _ in self.training), *self.validation.values()]

    def require_held_out(self) -> None:
        """Text that will be scored must not come into training by a second way."""
        sources = [each for corpus, _ in self.training for each in corpus.parts_by_source]
        seen: dict[Any, Any] = {}
        for source, parts in sources:
            files: list[Any] = [part for part in parts if isinstance(part, os.PathLike)]
            if (pair := splits_side_by_side(files)) and kind_of(as_path(source)) == "directory":
                raise UsageError(
                    f"{source} holds several splits, such as {pair[0]} and {pair[1]}; name the files to train on with "
                    "a glob. To train on all of them, end it with /**."
                )
            for file in files if self.holdout and len(sources) > 1 else ():
                require(
                    (identity := file_identity(file)) not in seen,
                    f"{file} is in both {seen.get(identity)} and {source}, so one would train on what the other holds "
                    "out. Give each file once, or --validation, or --holdout 0.",
                )
                seen[identity] = source

    def own_vocabulary(self) -> Tokenizer | None:
        """That of the first token cache among them."""
        folders = filter(None, map(prepared_folder, self.all))
        return next(filter(None, map(vocabulary_of, folders)), None)


def train_tokenizer(
    data: Sources, kind: VocabularyKind = "bpe", vocab_size: int = 8192, lowercase: bool | None = None, **reading: Any
) -> Tokenizer:
    """Trains a tokenizer. `reading` takes `cache` and the settings of `Pretrain` for reading text.

    It learns from all of the text. Give a run's `holdout` or `validation` to get the one that the run would train.
    """
    settings = Pretrain(arch=Config(vocab_size=vocab_size), data=data, lowercase=lowercase, **reading)
    kinds = typing.get_args(VocabularyKind)
    require(kind in kinds, f"kind is {kind!r}; it must be one of {', '.join(kinds)}.")
    uncased, root = is_uncased(kind, lowercase, Config()), cache_root(settings.cache)
    with pinning({}):
        return vocabulary_for(Corpora.of(settings).training, kind, vocab_size, uncased, root, settings.holdout or 0)


def splits_of(corpora: Corpora, earlier: list[Json], is_new_phase: bool, has_new_validation: bool) -> list[Json]:
    """How the files of a run and of its trunks were divided. What one of them trained on cannot be held out later."""
    splits, trained_on = list(earlier), {mark for each in earlier if is_new_phase for mark in each["files"]}
    for corpus in corpora.validation.values() if trained_on and has_new_validation else ():
        marks = corpus.file_marks()
        require(
            not overlaps(trained_on, marks, corpus.name)
            or any(marks == own.file_marks() for own, _ in corpora.training),
            f"The model was trained on files of {corpus.name} (by name and size), so it is not held out. "
            "Give other files as validation.",
        )
    for corpus, _ in corpora.training:
        marks = corpus.file_marks()
        reading = {"documents": corpus.documents, "limit": corpus.limit}
        if folder := prepared_folder(corpus):
            reading |= read_versioned(folder / MANIFEST, "token cache")["reading"] or {}
        split = digest([marks, corpora.holdout, reading["documents"], reading["limit"]])
        if any(each["split"] == split for each in splits):
            continue
        require(
            not (corpora.holdout and overlaps(trained_on, marks, corpus.name)),
            f"The model was trained on files of {corpus.name} (by name and size), in another group or with another "
            "holdout, so a part of them is not held out. Give --validation, or --holdout 0. "
            "With --weights, a trunk keeps its sources apart.",
        )
        splits.append({"split": split, "files": sorted(marks)})
    return splits


def overlaps(trained_on: set[str], marks: list[str], name: str) -> bool:
    """Among thousands of numbered files, a few have the same name and size by chance."""
    shared, by_chance = len(trained_on.intersection(marks)), 0.01 * min(len(trained_on), len(marks))
    if 0 < shared <= by_chance:
        note_once(f"{shared:,} file(s) of {name} have the name and size of a training file. Copies are not held out.")
    return shared > by_chance
