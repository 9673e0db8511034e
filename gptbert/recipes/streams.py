"""From a run's corpora to its streams of tokens, checked against its objective."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from gptbert.console import note_once
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.building import cache_for, reading_options
from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.holdout import hold_out
from gptbert.data.tokens.prepared import is_tokenised, prepared_folder
from gptbert.data.tokens.stream import Stream
from gptbert.errors import UsageError, require
from gptbert.migration.corpora import opened_as_stored
from gptbert.recipes.corpora import Corpora, overlaps
from gptbert.runs.folder import lasting_cache
from gptbert.settings import is_given
from gptbert.store.files import as_folder, cache_root, is_remote
from gptbert.tasks.base import Layout, Objective, check_objective
from gptbert.text.words import WordList
from gptbert.train.earlier import Earlier
from gptbert.train.settings import Pretrain
from gptbert.train.start import check_coverage

Streams = dict[str, tuple[Stream, float]]  # by name, each with its weight


def token_root(settings: Pretrain) -> Path:
    """A run on a bucket expects to lose its machine, so by default its tokens are kept on that bucket too."""
    root = cache_root(settings.cache)
    if settings.cache is None and settings.out and is_remote(settings.out) and not is_remote(root):
        root = lasting_cache(as_folder(settings.out))
        note_once(f"The token cache is kept in {root}, where it outlasts this machine; --cache names another folder.")
    return root


def open_streams(
    settings: Pretrain, corpora: Corpora, objective: Objective, layout: Layout, earlier: Earlier | None
) -> tuple[Streams, Streams]:
    """The training and the validation streams."""
    _refuse_unused(settings, objective, corpora)
    root, segmenter = token_root(settings), settings.segmenter
    if not (segmenter is None or callable(segmenter)):
        segmenter = WordList.read(segmenter)
    has_text = not all(map(is_tokenised, corpora.all))

    annotator = Annotator(layout.tokenizer, settings.sentences, segmenter, objective.uses_boundaries)

    def opened(open_cache: Callable[[Corpus, Annotator, Path], TokenCache]) -> tuple[Streams, Streams]:
        def cache_of(corpus: Corpus) -> TokenCache:
            cache = open_cache(corpus, annotator, root)
            if is_tokenised(corpus):
                _refuse_other_reading(corpus, annotator, cache, has_text)
            return cache

        training, held_out = {}, {}
        for corpus, weight in corpora.training:
            stream = Stream(cache_of(corpus))
            if prepared_folder(corpus):
                _refuse_validation_inside(stream.cache, corpora)
            if corpora.holdout:
                stream, held = hold_out(stream.cache, corpora.holdout, corpus.name)
                held_out[corpus.name] = (held, weight)
            _check_training(stream, corpus.name, objective, layout)
            training[corpus.name] = (stream, weight)
        for name, corpus in corpora.validation.items():
            held_out[name] = (Stream(cache_of(corpus)), 1 / len(corpora.validation))
        return training, held_out

    if earlier and (rules := earlier.spec.rules.tokenised_by):
        training, held_out = opened_as_stored(rules, earlier.spec.data, opened)
    else:
        training, held_out = opened(cache_for)
    for name, (stream, _) in held_out.items():
        try:
            check_objective(objective, layout, stream)
        except UsageError as error:
            raise UsageError(f"Cannot validate on {name}. {error}") from error
    return training, held_out


def _check_training(stream: Stream, name: str, objective: Objective, layout: Layout) -> None:
    check_objective(objective, layout, stream)
    stride = objective.stride(layout.seq_len)
    require(
        len(stream) > stride,
        f"{name} has {len(stream)} training tokens, too few for a sequence; give more, or lower seq_len.",
    )
    sample, _ = stream.read(np.linspace(0, len(stream) - stride, spot_checks(stream), dtype=np.int64), stride)
    check_coverage(layout.tokenizer, sample, name)


def spot_checks(stream: Stream) -> int:
    """How many sequences to look at before a run. In a large corpus each costs a block of the cache."""
    return 32 if stream.cache.is_large else 256


def _refuse_unused(settings: Pretrain, objective: Objective, corpora: Corpora) -> None:
    require(
        objective.uses_boundaries
        or not (is_given(settings, "segmenter") or (is_given(settings, "sentences") and settings.sentences != "prose")),
        "segmenter and sentences have no effect on this objective; leave them out.",
    )
    require(
        not is_given(settings, "text") or any(corpus.has_columns for corpus in corpora.all),
        f"text names the column {settings.text!r}, but the sources are plain text; leave it out.",
    )
    require(
        corpora.holdout or corpora.validation or not is_given(settings, "validation_tokens"),
        "validation_tokens has no effect with nothing held out.",
    )


def _refuse_validation_inside(cache: TokenCache, corpora: Corpora) -> None:
    for name, corpus in corpora.validation.items():
        marks = corpus.file_marks()
        require(
            set(marks) == set(cache.file_marks) or not overlaps(set(cache.file_marks), marks, name),
            f"The token cache {cache.folder} was made from files of {name}, so they are not held out. "
            "Prepare it again with this validation, or give other files.",
        )


def _refuse_other_reading(corpus: Corpus, annotator: Annotator, cache: TokenCache, beside_text: bool) -> None:
    """A setting for reading text may repeat what the cache was made with, or serve another source that is text."""
    usual = reading_options(Corpus(()), Annotator(annotator.tokenizer))
    for name, value in reading_options(corpus, annotator).items():
        require(
            value in (usual.get(name), (cache.reading or {}).get(name)) or (beside_text and name != "limit"),
            f"{name} has no effect on {corpus.name}, which is already tokenised; leave it out, or give the text.",
        )
