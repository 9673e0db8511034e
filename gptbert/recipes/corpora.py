"""The corpora that a pretraining run's settings name."""

import dataclasses
import numbers
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gptbert.data.io.files import is_location, text_encoding
from gptbert.data.io.source import named_locations, refuse_unused_table_options
from gptbert.data.io.table_settings import checked_table, table_options
from gptbert.data.io.tfds import held_out_source
from gptbert.data.tokens.building import Annotator, cache_for, vocabulary_for
from gptbert.data.tokens.corpus import Corpus, InMemory
from gptbert.data.tokens.stream import Stream, hold_out
from gptbert.errors import UsageError, require
from gptbert.nn.config import Config
from gptbert.recipes.earlier_rules import Streams, as_the_run_began
from gptbert.store.files import cache_root
from gptbert.tasks.base import Layout, Objective
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.text.words import WordList
from gptbert.train.settings import Pretrain, Sources
from gptbert.train.start import check_coverage, is_uncased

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
    return [_listed(each, f"{name} {number}")[0] for number, each in enumerate(sources, 1)]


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
    require(sources, "Give data: a file, a folder, a glob or tfds:NAME.")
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


def train_tokenizer(
    data: Sources, kind: VocabularyKind = "bpe", vocab_size: int = 8192, lowercase: bool | None = None, **reading: Any
) -> Tokenizer:
    """Trains a tokenizer as a run would. `reading` takes `cache` and the settings of `Pretrain` for reading text."""
    settings = Pretrain(arch=Config(vocab_size=vocab_size), data=data, lowercase=lowercase, **reading)
    kinds = typing.get_args(VocabularyKind)
    require(kind in kinds, f"kind is {kind!r}; it must be one of {', '.join(kinds)}.")
    return vocabulary_for(
        training_corpora(settings), kind, vocab_size, is_uncased(kind, lowercase, Config()), cache_root(settings.cache)
    )


def open_streams(
    settings: Pretrain, corpora: list[tuple[Corpus, float]], objective: Objective, layout: Layout
) -> tuple[Streams, Streams]:
    """The training and the validation streams, tokenised if need be, and checked against the objective."""
    named, root = validation_corpora(settings), cache_root(settings.cache)
    share = 0 if named else _HOLDOUT if settings.holdout is None else settings.holdout
    _refuse_unused(settings, objective, [*(corpus for corpus, _ in corpora), *named.values()], bool(share or named))
    segmenter = settings.segmenter
    if not (segmenter is None or callable(segmenter)):
        segmenter = WordList.read(segmenter)
    names = [corpus.name for corpus, _ in corpora]
    for name in names:
        require(names.count(name) == 1, f"{name} is in the mixture twice; give it once.")

    def opened(annotator: Annotator) -> tuple[Streams, Streams]:
        training, held_out = {}, {}
        for corpus, weight in corpora:
            stream = Stream(cache_for(corpus, annotator, root))
            if share:
                stream, held = hold_out(stream.cache, share, corpus.name)
                held_out[corpus.name] = (held, weight)
            _check_training(stream, corpus.name, objective, layout)
            training[corpus.name] = (stream, weight)
        for name, corpus in named.items():
            held_out[name] = (Stream(cache_for(corpus, annotator, root)), 1 / len(named))
        return training, held_out

    training, held_out = as_the_run_began(
        settings.out, Annotator(layout.tokenizer, settings.sentences, segmenter), opened
    )
    for name, (stream, _) in held_out.items():
        try:
            objective.check(layout, stream)
        except UsageError as error:
            raise UsageError(f"Cannot validate on {name}. {error}") from error
    return training, held_out


def _check_training(stream: Stream, name: str, objective: Objective, layout: Layout) -> None:
    objective.check(layout, stream)
    stride = objective.stride(layout.seq_len)
    require(
        len(stream) > stride,
        f"{name} has {len(stream)} training tokens, too few for a sequence; give more, or lower seq_len.",
    )
    sample, _ = stream.read(np.linspace(0, len(stream) - stride, 256, dtype=np.int64), stride)
    check_coverage(layout.tokenizer, sample, name)


def _refuse_unused(settings: Pretrain, objective: Objective, corpora: list[Corpus], validates: bool) -> None:
    require(
        objective.uses_boundaries or (settings.segmenter is None and settings.sentences == "prose"),
        "segmenter and sentences have no effect on this objective; leave them out.",
    )
    require(
        settings.text is None or any(corpus.has_columns for corpus in corpora),
        f"text names the column {settings.text!r}, but the sources are plain text; leave it out.",
    )
    require(validates or not settings.validation_tokens, "validation_tokens has no effect with nothing held out.")
