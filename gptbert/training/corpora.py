"""The corpora that a pretraining run's settings name, and the rows drawn from them."""

import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gptbert.data.building import vocabulary_for
from gptbert.data.corpus import Corpus
from gptbert.data.order import Windows, interleave, window_count
from gptbert.data.stream import Stream
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.store.files import cache_root
from gptbert.tasks.protocol import Batch, Layout, Objective
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.training.settings import Pretrain, Sources
from gptbert.training.start import is_uncased, text_encoding


def _corpus(settings: Pretrain, sources: Any) -> Corpus:
    return Corpus(
        tuple(_listed(sources)), settings.documents, settings.text, text_encoding(settings.encoding), settings.limit
    )


def _listed(sources: Any) -> list[Any]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def training_corpora(settings: Pretrain) -> list[tuple[Corpus, float]]:
    """With their shares, which add up to 1."""
    sources, weights = _listed(settings.data), settings.weights
    require(sources, "Give data: a file, a folder, a glob or tfds:NAME.")
    if isinstance(settings.data, Mapping):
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
    require(settings.holdout is None, "Give validation corpora or a holdout share, not both.")
    if isinstance(settings.validation, Mapping):
        return {name: _corpus(settings, source) for name, source in settings.validation.items()}
    named = {}
    for source in map(str, _listed(settings.validation)):
        name, _, rest = source.partition("=")
        name, source = (name, rest) if rest and name.isidentifier() and not os.path.exists(source) else (source, source)
        require(name not in named, f"Two validation corpora are named {name}; rename one.")
        named[name] = _corpus(settings, source)
    return named


def train_tokenizer(
    data: Sources, kind: VocabularyKind = "bpe", vocab_size: int = 8192, lowercase: bool | None = None, **reading: Any
) -> Tokenizer:
    """The vocabulary that a run would train. `reading` takes Pretrain's text, documents, encoding, limit, cache."""
    settings = Pretrain(arch=Config(vocab_size=vocab_size), data=data, lowercase=lowercase, **reading)
    kinds = typing.get_args(VocabularyKind)
    require(kind in kinds, f"kind is {kind!r}; it must be one of {', '.join(kinds)}.")
    return vocabulary_for(
        training_corpora(settings), kind, vocab_size, is_uncased(kind, lowercase), cache_root(settings.cache)
    )


@dataclasses.dataclass(frozen=True)
class Rows:
    """An objective's rows, by number."""

    objective: Objective
    layout: Layout

    @property
    def stride(self) -> int:
        return self.objective.stride(self.layout.seq_len)

    def training(self, mixture: list[tuple[Stream, float]], seed: int, numbers: np.ndarray) -> Batch:
        sources, counts = interleave(numbers, [weight for _, weight in mixture])
        parts = [
            self._batch(mixture[source][0], counts[sources == source], seed, f"training {source}")
            for source in np.unique(sources)
        ]
        if len(parts) == 1:
            return parts[0]
        in_order = np.argsort(np.argsort(sources, kind="stable"))
        return {name: np.concatenate([part[name] for part in parts])[in_order] for name in parts[0]}

    def validation(self, stream: Stream, tokens: int, batch_size: int) -> Iterator[Batch]:
        """The same rows and masks every time, whatever the run's seed and batch size."""
        rows = min(window_count(stream, self.stride), -(-tokens // self.stride))
        for first in range(0, rows, batch_size):
            yield self._batch(stream, np.arange(first, min(rows, first + batch_size)), 0, "validation")

    def _batch(self, stream: Stream, counts: np.ndarray, seed: int, purpose: str) -> Batch:
        batch = self.objective.batch(Windows.numbered(stream, self.stride, counts, seed, purpose), self.layout)
        require({"tokens", "lengths"} <= batch.keys(), "An objective's batch must hold `tokens` and `lengths`.")
        self.layout.tokenizer.checked(batch["tokens"])
        return batch
