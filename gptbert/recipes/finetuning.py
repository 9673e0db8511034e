"""Fine-tuning: a data set of labelled examples, and the trainer on it."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.data.datasets.examples import Example
from gptbert.data.io.source import Columns
from gptbert.data.tokens.vocabulary import SAMPLE_CHARACTERS
from gptbert.devices import hosts
from gptbert.devices.mesh import platform_of
from gptbert.errors import require
from gptbert.inference.predicting import Predictor, task_of
from gptbert.model import Model
from gptbert.nn.network import tokens_per_compile
from gptbert.recipes import dev_sets
from gptbert.recipes.dev_sets import DevSet
from gptbert.recipes.encoding_cache import EncodingCache
from gptbert.recipes.final_scores import FinalScores
from gptbert.recipes.labelled import LabelledExamples, seen_by_model
from gptbert.recipes.trained_on import keep_hashes
from gptbert.recipes.transfer import frozen_patterns, transferred, with_features, with_word_vectors
from gptbert.runs.folder import RunFolder, run_context
from gptbert.store.files import cache_root
from gptbert.store.records import digest
from gptbert.tasks.base import Batch, Row, Supervised, changed_fields
from gptbert.tasks.batching import Epochs, fixed_lengths, row_lengths
from gptbert.tasks.formats import with_known_special_tokens
from gptbert.tasks.parts import require_task_layers, with_vocabulary
from gptbert.tasks.prompts import spelt_special
from gptbert.tasks.supervised.classify import Classify
from gptbert.tasks.supervised.complete import Complete
from gptbert.tasks.supervised.multi_label import MultiLabel
from gptbert.tasks.supervised.regress import Regress
from gptbert.tasks.supervised.tag import Tag
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary
from gptbert.train.dataset import BatchHistory, Dataset
from gptbert.train.hooks import EarlyStopping, Hook
from gptbert.train.hyperparameters import finetuning_defaults
from gptbert.train.result import Result, Validation
from gptbert.train.settings import Finetune
from gptbert.train.start import release_loaded_weights, starting_model, vocabulary_identity
from gptbert.train.trainer import Trainer

_LONG_RUN = 1000  # steps, past which an accelerator gains from compiling a second, shorter length


def finetune(settings: Finetune) -> Result:
    """Fine-tunes a model, or resumes the run in `settings.out`. On a finished run it only returns the result."""
    with run_context(settings.out, settings.cache) as (folder, cache):
        data = LabelledDataset(dataclasses.replace(settings, cache=cache), folder, for_training=True)
        data = data._resized(folder.batch_history(data.batch_size))
        chooses = settings.keep == "best" or settings.patience
        require(data._data.dev_sources or not chooses, "keep and patience choose on a dev set; give one.")
        resolved = dataclasses.replace(
            settings,
            cache=cache,
            freeze=(*settings.freeze, *frozen_patterns(data.model.config, settings)),
            keep_best=settings.keep_best or (f"max:validation_{data.task.main_metric}" if chooses else None),
            # These have become patterns and hooks.
            freeze_layers=None,
            word_vectors=None,
            keep="last",
            patience=None,
        )
        hooks = [*release_loaded_weights(settings, data.model), _Conclude(data, settings.keep == "best")]
        hooks += [EarlyStopping(settings.patience)] if settings.patience else []
        record = {"keep": settings.keep, "patience": settings.patience, "freeze_layers": settings.freeze_layers}
        record |= {"freeze": settings.freeze or None}  # type: ignore[dict-item]
        test = FinalScores(settings, data._data) if dev_sets.test_sources(settings) else None
        trainer = Trainer(resolved, data.task, data, model=data.model, hooks=hooks, record=record)
        return trainer._run(lambda result: test.added_to(result, folder) if test else result)


def inspect(settings: Finetune, step: int) -> list[dict[str, Any]]:
    folder = RunFolder(settings.out) if settings.out else None
    dataset = LabelledDataset(settings, folder)
    if folder:
        dataset = dataset._resized(folder.batch_history(dataset.batch_size))
    rows = dataset._data.rows
    indices = dataset._in_epochs(rows).indices(step - 1)
    return [seen_by_model(rows[index], dataset._data.examples, dataset.model.tokenizer) for index in indices]


class LabelledDataset(Dataset):
    """A task's examples, in epochs, with the dev sets that score them."""

    model: Model
    task: Supervised
    steps: int

    def __init__(self, settings: Finetune, folder: RunFolder | None = None, for_training: bool = False) -> None:
        self._cache = EncodingCache(cache_root(settings.cache), folder.path if folder else None)
        # A run that began before held-out data was guarded keeps the examples and the labels that it had.
        self._is_guarded = not (folder and folder.has_earlier_data_rules)
        self._by_length = _by_length(settings, folder)
        if self._is_guarded:
            source, dev = dev_sets.guarded_sources(settings)
        else:
            source, dev = dev_sets.training_source(settings), dev_sets.dev_sources(settings)
        self._data = data = LabelledExamples(settings, self._cache, source, dev)
        model, self._identity = starting_model(
            settings, lambda *kind: _train_vocabulary(data.examples, *kind), folder, for_training
        )
        if settings.word_vectors:
            model = with_word_vectors(model, settings)
            table_VE = model.params["tokens"]["embedding"]
            self._identity["word_vectors"] = digest(table_VE[table_VE.any(axis=1)])
        task, config = data.fitted(_given_task(settings, model), model.config), model.config
        unordered = self._is_guarded and _has_unordered_classes(settings, model, data)
        if folder and folder.has_progress:
            task = _as_the_run_began(
                task, settings.task, model.tokenizer, folder.record()["configuration"].get("task", {})
            )
        chosen = finetuning_defaults(folder.for_defaults(config) if folder else config, task).overridden(
            settings, config
        )
        with_special_tokens = with_known_special_tokens if settings.freeze_backbone else task.vocabulary
        if not settings.keep_head:  # a kept head keeps the format of its inputs
            model = with_vocabulary(model, with_special_tokens(model.tokenizer, config), settings.seed)
        self._identity |= vocabulary_identity(
            model.tokenizer
        )  # with the task's tokens, as a resumed run finds it stored
        model = dataclasses.replace(
            transferred(model, settings),
            task=task,
            seq_len=chosen.seq_len,
            columns=Columns(data.source.text, data.source.label, unordered),
            missing_task=None,
        )
        self.model = data.encode(model)
        self.task = task_of(self.model)
        self._settings, self.batch_size, self._history = settings, chosen.batch_size, [[0, chosen.batch_size]]
        self._epoch_steps = math.ceil(data.summary["record"]["rows"] / self.batch_size)
        self.steps = max(1, round(settings.epochs * self._epoch_steps))
        self._shapes = None if platform_of(None) == "cpu" else 1 + (self.steps > _LONG_RUN)

    def batch(self, step: int) -> Batch:
        return self._epochs.batch(step)

    def part(self, step: int, examples: np.ndarray) -> Batch:
        return self._epochs.batch(step, examples)

    def validate(self, trainer: Trainer) -> Validation:
        longest = max((length for each in self._data.dev for length in row_lengths(each.encoded.rows)), default=0)
        interval = self._epoch_steps if trainer.settings.validate_every is None else trainer.settings.validate_every
        passes = math.ceil(trainer.steps / (interval or trainer.steps))
        return dev_sets.validate(Predictor(trainer.model, longest=longest, passes=passes), self._ready_dev)

    @functools.cached_property  # on first use, so that a finished run computes no features
    def _epochs(self) -> Epochs:
        _ = self._ready_dev  # now, while the weights that the run starts from are still there
        return self._in_epochs(self._with_features(self._data.rows))

    @functools.cached_property
    def _ready_dev(self) -> list[DevSet]:
        dev = self._data.dev
        encoded = (dataclasses.replace(each.encoded, rows=self._with_features(each.encoded.rows)) for each in dev)
        return [dataclasses.replace(each, encoded=ready) for each, ready in zip(dev, encoded, strict=True)]

    def _with_features(self, rows: Sequence[Row]) -> Sequence[Row]:
        return with_features(self.model, rows, self._settings) if self._settings.freeze_backbone else rows

    def _in_epochs(self, rows: Sequence[Row]) -> Epochs:
        (first, *later), settings = self._history, self._settings
        worth = tokens_per_compile(self.model.config) / (settings.epochs * self._data.summary["shape"][0])
        epochs = Epochs(rows, self._seq_len, first[1], settings.seed, self._by_length, self._shapes, worth)
        return functools.reduce(lambda before, change: before.resized(*change[:2]), later, epochs)

    @property
    def _seq_len(self) -> int:
        return self.model.seq_len or self.model.config.context

    @property
    def _example_shape(self) -> tuple[int, int]:
        sequences, longest = self._data.summary["shape"]
        padded = int(fixed_lengths([longest], self._seq_len)[0]) if self._shapes else longest
        return sequences, padded

    def _record(self) -> dict[str, Any]:
        chosen = ("epochs", "freeze_backbone", "transfer_layers", "keep_head", "sample")
        data = {"by_length": self._by_length, "train": self._data.summary["record"], "dev": self._data.dev_record}
        return self._identity | {name: getattr(self._settings, name) for name in chosen} | data

    @property
    def fingerprint(self) -> str:
        """For a user's code that holds this data set: what it gives counts, and not what the cache had."""
        given = [self.model.config, self._seq_len, self._history, self.steps, self._sources_of_batches()]
        return digest([self._record(), *given])

    def _sources_of_batches(self) -> dict[str, Any]:
        return {"seed": self._settings.seed, "task": self.task}

    def _for_run(self, folder: RunFolder) -> "LabelledDataset":
        if self._is_guarded and folder.has_earlier_data_rules:
            return LabelledDataset(self._settings, folder)
        if (by_length := _by_length(self._settings, folder)) == self._by_length:
            return self
        resumed = copy.copy(self)
        resumed._by_length = by_length
        vars(resumed).pop("_epochs", None)
        return resumed

    def _resized(self, history: BatchHistory) -> "LabelledDataset":
        if [each[:2] for each in history] == self._history:
            return self
        resized = copy.copy(self)
        resized._history = [each[:2] for each in history]
        vars(resized).pop("_epochs", None)
        resized.steps = resized._in_epochs(self._data.rows).total_steps(self._settings.epochs)
        return resized


@dataclasses.dataclass
class _Conclude(Hook):
    """Takes the best model if it is wanted, calibrates the task on the dev set, and writes the predictions."""

    data: LabelledDataset
    keeps_best: bool

    changes_results = False  # the settings record it

    def is_due(self, trainer: Trainer, step: int) -> bool:
        return False

    def start(self, trainer: Trainer) -> None:
        hosts.by_leader(self.data._cache.copy_to_run)
        hosts.by_leader(keep_hashes, trainer.folder.path, self.data._data.hashes, trainer.progress.step > 0)

    def finish(self, trainer: Trainer) -> None:
        last, best, dev = trainer.progress.step, trainer.progress.best_step, self.data._data.dev
        which = "the last step's model" + f" (stopped early, at step {last:,} of {trainer.steps:,})" * (
            last < trainer.steps
        )
        if self.keeps_best and best is not None:
            rule = trainer.settings.keep_best
            which = f"the model of step {best:,} of {last:,}, chosen by {rule}, so that score is optimistic"
            if best != last:
                trainer.restore_weights(best)
        if count := self.data._settings.sample:
            which += f"; trained on a random sample of {count:,} examples"
        validation = trainer.validation or trainer.validate()
        if (
            dev
            and (tuned := self.data.task.calibrated(validation.predictions[0], dev[0].encoded.examples)) != trainer.task
        ):
            trainer.task = tuned
            validation = trainer.validate()
        dev_sets.write_predictions(trainer.folder.path, dev, validation)
        trainer.validation = dataclasses.replace(validation, protocol=f"{which}; {validation.protocol}")


def _by_length(settings: Finetune, folder: RunFolder | None) -> bool:
    """A run keeps its own. A mixture's record does not say, so it has the default that it began with."""
    if settings.by_length is not None or not (folder and folder.has_progress):
        return bool(settings.by_length)
    return folder.record()["configuration"].get("by_length", folder.has_earlier_data_rules)


def _has_unordered_classes(settings: Finetune, model: Model, data: LabelledExamples) -> bool:
    """Whether the task's classes are in an order that neither the user nor a data set gave."""
    if not isinstance(settings.task, Classify | MultiLabel | Tag) or settings.task.labels:
        return False
    return model.columns.unordered if settings.keep_head else not data.declares_classes()


def _train_vocabulary(examples: Sequence[Example], kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
    texts = [text for example in examples for text in example.texts]
    texts += [
        text
        for each in examples
        if isinstance(each.label, tuple) and each.words is None
        for text in each.label
        if isinstance(text, str)
    ]
    return train_vocabulary(texts[:: 1 + sum(map(len, texts)) // SAMPLE_CHARACTERS], kind, size, lowercase)


def _given_task(settings: Finetune, model: Model) -> Supervised:
    task: Any = settings.task
    if settings.freeze_backbone:
        require(
            isinstance(task, TaskWithHead),
            f"{type(task).__name__} has no head to train on a frozen backbone; use freeze_layers.",
        )
        require(not task.lm_weight, "With the backbone frozen the LM loss trains nothing; leave lm_weight out.")
        task = dataclasses.replace(task, lm_weight=0.0)
    if settings.keep_head:
        require_task_layers(model)
        require(
            type(model.task) is type(task) and "head" in model.params,
            f"keep_head needs a model that was fine-tuned for {type(task).__name__}; leave it out for a new head.",
        )
        task = _continued(model.task, task)
    return task


def _as_the_run_began(task: Supervised, given: Any, tokenizer: Tokenizer, recorded: dict[str, Any]) -> Supervised:
    """What the user left open stays as the run chose it, also if that was by an earlier default."""
    if isinstance(task, Regress) and (given.label_mean, given.label_scale) == (None, None):
        return dataclasses.replace(task, label_mean=recorded.get("label_mean"), label_scale=recorded.get("label_scale"))
    if isinstance(task, Complete) and task.special_tokens is None:
        spelt = spelt_special(tokenizer, [task.template or "", task.target or ""])
        return dataclasses.replace(task, special_tokens=recorded.get("special_tokens", False)) if spelt else task
    return task


def _continued(own: Any, given: Any) -> Supervised:
    """A kept head must keep its inputs and the meaning of its outputs."""
    changes = changed_fields(own, given)
    fixed = changes.keys() - {*given.adjustable, "lm_weight"}
    require(not fixed, f"{', '.join(sorted(fixed))}: the kept head was trained with another value; leave it out.")
    return own.adjusted(changes, trains_on=True)
