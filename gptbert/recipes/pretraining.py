"""Pretraining: a data set of running text, and the trainer on it."""

import copy
import dataclasses
import functools
import itertools
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptbert.builtin import usual_objective
from gptbert.console import note
from gptbert.data.tokens.order import Windows, interleave, window_count
from gptbert.data.tokens.prepared import is_tokenised
from gptbert.data.tokens.stream import Stream
from gptbert.data.tokens.vocabulary import vocabulary_for
from gptbert.devices import hosts, stopping
from gptbert.devices.connecting import connect
from gptbert.errors import require
from gptbert.model import Model
from gptbert.presets import pretraining_warning
from gptbert.recipes.corpora import Corpora
from gptbert.recipes.streams import open_streams, spot_checks, token_root
from gptbert.runs.folder import RunFolder, run_context
from gptbert.store.hub_data import pinning
from gptbert.tasks.base import Batch, Layout, Objective
from gptbert.tasks.parts import for_task
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.train.dataset import BatchHistory, Dataset
from gptbert.train.hyperparameters import Hyperparameters, pretraining_defaults
from gptbert.train.result import Result, Validation
from gptbert.train.settings import Pretrain
from gptbert.train.start import release_loaded_weights, starting_model
from gptbert.train.trainer import Trainer

_VALIDATION_TOKENS = 2**18
_FIRST = np.zeros(1, np.int64)  # gives its shapes to a host that has no example


def pretrain(settings: Pretrain) -> Result:
    """Pretrains a model, or resumes the run in `settings.out`. On a finished run it only returns the result."""
    with run_context(settings.out, settings.cache) as (folder, cache):
        settings = dataclasses.replace(settings, cache=cache)
        data = CorpusDataset(settings, folder, for_training=True)
        if settings.model is None and (warning := pretraining_warning(data.model.config)):
            note(warning)
        return Trainer(
            settings, data.task, data, model=data.model, hooks=release_loaded_weights(settings, data.model)
        ).run()


def prepare(settings: Pretrain) -> dict[str, Any]:
    """Builds the vocabulary and the token caches that the run will need, and describes them.

    `caches` has the folder of each source's cache, which can be given as `data` in place of the text.
    """
    connect()
    with hosts.together(), stopping.listening():
        data = CorpusDataset(settings)
    described = {name: data._record()[name] for name in ("data", "validation")}
    return {"vocabulary": len(data.model.tokenizer), **described, "caches": data._caches}


def inspect(settings: Pretrain, step: int) -> list[dict[str, Any]]:
    folder = RunFolder(settings.out) if settings.out else None
    data = CorpusDataset(settings, folder)
    if folder:
        data = data._resized(folder.batch_history(data.batch_size, data._record()["ramp"]))
    batch, tokenizer = data.batch(step - 1), data.model.tokenizer
    tokens_BT, chosen_BT = data.task.uncorrupted(batch)
    return [
        {
            "tokens": tokenizer.tokens(tokens_BT[row, :length]),
            "ids": tokens_BT[row, :length].tolist(),
            "text": tokenizer.decode(tokens_BT[row, :length]),
            "chosen": np.flatnonzero(chosen_BT[row]).tolist(),
            "inputs": tokenizer.tokens(batch["tokens"][row, :length]),
            **({"label": batch["labels"][row].tolist()} if "labels" in batch else {}),
        }
        for row, length in enumerate(batch["lengths"])
    ]


def for_pretraining(
    settings: Pretrain, model: Model, folder: RunFolder | None = None
) -> tuple[Model, Objective, Hyperparameters]:
    config = model.config
    objective = settings.objective or usual_objective(config)()
    hyperparameters = pretraining_defaults(folder.for_defaults(config) if folder else config).overridden(
        settings, config
    )
    return dataclasses.replace(for_task(model, objective), seq_len=None), objective, hyperparameters


def _starting_model(
    settings: Pretrain, corpora: Corpora, folder: RunFolder | None, for_training: bool
) -> tuple[Model, dict[str, Any]]:
    """A token cache brings its vocabulary, unless the run has one that it trained when it was given the text."""
    trained = folder and folder.has_progress and folder.record()["configuration"].get("vocabulary")
    if settings.model is None and not trained and (own := corpora.own_vocabulary()):
        require(
            settings.tokenizer not in typing.get_args(VocabularyKind),
            f"A token cache has its own vocabulary, so no {settings.tokenizer} one is trained; leave tokenizer out.",
        )
        settings = dataclasses.replace(settings, tokenizer=own if settings.tokenizer is None else settings.tokenizer)

    def train(kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
        for corpus in corpora.all:
            require(
                not is_tokenised(corpus),
                f"{corpus.name} holds token ids, not text; give the --tokenizer that made it.",
            )
        share = 0 if folder and folder.has_earlier_data_rules else corpora.holdout
        return vocabulary_for(corpora.training, kind, size, lowercase, token_root(settings), share)

    return starting_model(settings, train, folder, for_training)


def objective_batch(objective: Objective, layout: Layout, windows: Windows) -> Batch:
    batch = objective.batch(windows, layout)
    require({"tokens", "lengths"} <= batch.keys(), "An objective's batch must hold `tokens` and `lengths`.")
    layout.tokenizer.checked(batch["tokens"])
    return batch


class CorpusDataset(Dataset):
    """An objective's sequences, from a corpus or a mixture of them."""

    model: Model
    task: Objective
    steps: int

    def __init__(self, settings: Pretrain, folder: RunFolder | None = None, for_training: bool = False) -> None:
        folder = folder or RunFolder.stored_at(settings.out)
        self._has_earlier_rules = bool(folder and folder.has_earlier_data_rules)
        with pinning(folder.commits if folder else {}) as self._commits:
            corpora = Corpora.of(settings, may_overlap=self._has_earlier_rules)
            model, self._identity = _starting_model(settings, corpora, folder, for_training)
            self._open(settings, corpora, model, folder)

    def _open(self, settings: Pretrain, corpora: Corpora, model: Model, folder: RunFolder | None) -> None:
        self.model, self.task, hyperparameters = for_pretraining(settings, model, folder)
        self._settings, self.steps, self.batch_size = settings, settings.steps, hyperparameters.batch_size
        require(
            settings.ramp_from is None or (settings.ramp_steps and settings.ramp_from < self.batch_size),
            f"ramp_from needs ramp_steps, and must be below the batch size of {self.batch_size}.",
        )
        self._ramp = Ramp(settings.ramp_from or 1, self.batch_size, settings.ramp_steps)
        self._layout = Layout(model.config, model.tokenizer, hyperparameters.seq_len)
        self._stride = stride = self.task.stride(hyperparameters.seq_len)
        earlier = folder if self._has_earlier_rules else None
        training, self._held_out = open_streams(settings, corpora, self.task, self._layout, earlier)
        self._caches = {name: str(stream.cache.folder) for name, (stream, _) in (training | self._held_out).items()}
        self._mixture = list(training.values())

        for name, (stream, weight) in training.items():
            epochs = self._ramp.examples_before(settings.steps) * stride * weight / len(stream)
            note(f"{name}: {len(stream):,} tokens in {stream.documents:,} document(s), for {epochs:.3g} epochs.")
        short = self.task.uses_boundaries and any(len(each) < 8 * stride * each.documents for each, _ in self._mixture)
        rows = np.arange(min(spot_checks(stream) for stream, _ in self._mixture))
        if short and (filled := self._sequences(0, 0, rows)["lengths"].mean() / self._seq_len) < 0.75:
            note(
                f"Documents are short, so sequences are {filled:.0%} full and an epoch reads about that much; "
                "lower seq_len."
            )

    def batch(self, step: int) -> Batch:
        return self.part(step, np.arange(self._ramp.size(step)))

    def part(self, step: int, examples: np.ndarray) -> Batch:
        examples = examples[examples < self._ramp.size(step)]
        numbers = self._ramp.examples_before(step) + (examples if len(examples) else _FIRST)
        return {
            name: array[: len(examples)] for name, array in self._sequences(self._settings.seed, step, numbers).items()
        }

    def validate(self, trainer: Trainer) -> Validation:
        if not self._held_out:
            return Validation()
        metrics: dict[str, float] = {}
        each: dict[str, float] = {}
        count, named = 0, self._settings.validation is not None
        for name, (stream, weight) in self._held_out.items():
            size = min(window_count(stream, self._stride), -(-self._validation_tokens // self._stride))
            means, count = trainer.mean_losses(self._validation_batches(stream, size)), count + size
            metrics = {term: metrics.get(term, 0) + weight * mean for term, mean in means.items()}
            each |= {f"{term}/{name}": mean for term, mean in means.items() if named or len(self._held_out) > 1}
        held, trained = (sum(len(stream) for stream, _ in part) for part in (self._held_out.values(), self._mixture))
        source = ", ".join(self._held_out) if named else f"a held-out {held / (held + trained):.1%} of the data"
        return Validation(
            metrics | each, count, f"losses in nats on {count:,} sequences of {self._seq_len} tokens of {source}"
        )

    def _sequences(self, seed: int, step: int, numbers: np.ndarray) -> Batch:
        sources, counts = interleave(numbers, [weight for _, weight in self._mixture])
        parts = []
        for source in np.unique(sources):
            windows = Windows.numbered(
                self._mixture[source][0], self._stride, counts[sources == source], seed, f"training {source}"
            )
            windows = dataclasses.replace(windows, step=step, progress=min(1, step / self.steps))
            parts.append(objective_batch(self.task, self._layout, windows))
        if len(parts) == 1:
            return parts[0]
        in_order = np.argsort(np.argsort(sources, kind="stable"))
        return {name: np.concatenate([part[name] for part in parts])[in_order] for name in parts[0]}

    def _validation_batches(self, stream: Stream, size: int) -> Iterator[Batch]:
        """The same sequences and masks every time, whatever the run's seed and batch size."""
        for first in range(0, size, self.batch_size):
            numbers = np.arange(first, min(size, first + self.batch_size))
            windows = Windows.numbered(stream, self._stride, numbers, 0, "validation", _few=True)
            yield objective_batch(self.task, self._layout, windows)

    @property
    def _validation_tokens(self) -> int:
        return self._settings.validation_tokens or _VALIDATION_TOKENS

    @property
    def _example_shape(self) -> tuple[int, int]:
        return 1, self._layout.seq_len

    def _record(self) -> dict[str, Any]:
        return self._identity | {
            "data": _fingerprints(self._mixture),
            "validation": _fingerprints(list(self._held_out.values())),
            "validation_tokens": self._validation_tokens,
            "ramp": [self._settings.ramp_steps, self._settings.ramp_from],
        }

    def _sources_of_batches(self) -> dict[str, Any]:
        return {"seed": self._settings.seed, "task": self.task, "steps": self.steps}

    def _for_run(self, folder: RunFolder) -> "CorpusDataset":
        moved = any(self._commits.get(name, commit) != commit for name, commit in folder.commits.items())
        if moved or folder.has_earlier_data_rules != self._has_earlier_rules:
            return CorpusDataset(self._settings, folder)
        folder.commits.update(self._commits)
        return self

    def _resized(self, history: BatchHistory) -> "CorpusDataset":
        resized, ramp = copy.copy(self), None
        for start, size, (steps, first) in history:
            ramp = resized._ramp = Ramp(first or 1, size, steps, start, ramp)
        return resized


@dataclasses.dataclass(frozen=True)
class Ramp:
    """Batch size warmup. The batch's shape is fixed: missing examples are zeros, and do not count in the loss."""

    first: int
    full: int
    steps: int
    # If the run had another batch size before: the step at which this one took over, and that one.
    start: int = 0
    before: "Ramp | None" = None

    def size(self, done: int) -> int:
        if self.before and done < self.start:
            return self.before.size(done)
        return self._size(done)

    def _size(self, done: int) -> int:
        return self.full if done >= self.steps else self.first + (self.full - self.first) * done // self.steps

    def examples_before(self, done: int) -> int:
        if self.before and done < self.start:
            return self.before.examples_before(done)
        seen = self.before.examples_before(self.start) if self.before else 0
        return seen + self._examples(done) - self._examples(self.start)

    def _examples(self, done: int) -> int:
        return self._totals[min(done, self.steps)] + max(0, done - self.steps) * self.full

    @functools.cached_property
    def _totals(self) -> list[int]:
        return list(itertools.accumulate(map(self._size, range(self.steps)), initial=0))


def _fingerprints(streams: list[tuple[Stream, float]]) -> list[dict[str, Any]]:
    return [
        {
            "fingerprint": stream.cache.fingerprint,
            "tokens": len(stream),
            "documents": int(stream.documents),
            "weight": weight,
        }
        for stream, weight in streams
    ]
