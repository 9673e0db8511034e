"""Fine-tuning: a data set of labelled examples, and the trainer on it."""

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
from gptbert.migration.labels import with_numbered_labels
from gptbert.model import Model
from gptbert.nn.network import tokens_per_compile
from gptbert.recipes import dev_sets, inheriting
from gptbert.recipes.dev_sets import DevSet
from gptbert.recipes.encoding_cache import EncodingCache
from gptbert.recipes.final_scores import FinalScores
from gptbert.recipes.labelled import LabelledExamples, seen_by_model
from gptbert.recipes.trained_on import keep_hashes
from gptbert.recipes.transfer import transferred, with_features, with_word_vectors
from gptbert.runs.folder import run_context
from gptbert.runs.spec import CARRIED
from gptbert.store.files import as_folder, cache_root
from gptbert.store.hub_data import pinning
from gptbert.store.records import digest
from gptbert.tasks.base import Batch, Row, Supervised, changed_fields
from gptbert.tasks.batching import Epochs, fixed_lengths, row_lengths
from gptbert.tasks.formats import with_known_special_tokens
from gptbert.tasks.parts import note_untrained_positions, require_task_layers, with_vocabulary
from gptbert.tasks.supervised.classify import Classify
from gptbert.tasks.supervised.multi_label import MultiLabel
from gptbert.tasks.supervised.span import Span
from gptbert.tasks.supervised.tag import Tag
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary
from gptbert.train.dataset import Dataset
from gptbert.train.earlier import Earlier, earlier_run
from gptbert.train.hooks import Hook
from gptbert.train.hyperparameters import batch_shape, require_within_context
from gptbert.train.result import Result, Validation
from gptbert.train.settings import Finetune
from gptbert.train.start import release_loaded_weights, starting_model, vocabulary_identity
from gptbert.train.trainer import Trainer

_LONG_RUN = 1000  # steps, past which an accelerator gains from compiling a second, shorter length


def finetune(settings: Finetune) -> Result:
    """Fine-tunes a model, or resumes the run in `settings.out`. On a finished run it only returns the result."""
    with run_context(settings.out, settings.cache) as (_, cache):
        settings, earlier = dataclasses.replace(settings, cache=cache), earlier_run(settings)
        with pinning({}):  # so that the test sets have the commits of the others
            data = LabelledDataset(settings, earlier, for_training=True)
            hooks = [*release_loaded_weights(settings, data.model), _Conclude(data)]
            hooks += [FinalScores(data.settings, data.examples)] if dev_sets.test_sources(settings) else []
            return Trainer(settings, data.task, data, model=data.model, hooks=hooks).run()


def inspect(settings: Finetune, step: int) -> list[dict[str, Any]]:
    data = LabelledDataset(settings, earlier_run(settings))
    rows, examples = data.examples.rows, data.examples.examples
    return [
        seen_by_model(rows[index], examples, data.model.tokenizer) for index in data.in_epochs(rows).indices(step - 1)
    ]


class LabelledDataset(Dataset):
    """A task's examples, in epochs, with the dev sets that score them."""

    model: Model
    task: Supervised
    steps: int
    epoch_steps: int

    def __init__(self, given: Finetune, earlier: Earlier | None, for_training: bool = False) -> None:
        self._given, self._earlier, self.settings = given, earlier, inheriting.for_examples(given, earlier)
        self._names_labels = not earlier or earlier.is_trunk or earlier.carried.get("names_labels", False)
        self.settings = self.settings if self._names_labels else with_numbered_labels(self.settings)
        self.cache = EncodingCache(cache_root(given.cache), as_folder(given.out) if given.out else None)
        with pinning(earlier.carried.get("commits", {}) if earlier else {}) as self._commits:
            self._encode(for_training)
        self.main_metric = f"max:validation_{self.task.main_metric}" if self.examples.dev_sources else None
        self.epoch_steps = math.ceil(self.examples.summary["record"]["rows"] / self.batch_size)
        # Each batch size that the run has had, with its first step.
        sizes = [each for each in earlier.carried.get("sizes", ()) if each[0] < earlier.step] if earlier else []
        is_same = sizes and sizes[-1][1] == self.batch_size
        self._sizes = sizes if is_same else [*sizes, [earlier.step if earlier and sizes else 0, self.batch_size]]
        self.steps = max(1, round(self.settings.epochs * self.epoch_steps))
        self._shapes = None if platform_of(None) == "cpu" else 1 + (self.steps > _LONG_RUN)
        if len(self._sizes) > 1:
            self.steps = self.in_epochs(self._rows).total_steps(self.settings.epochs)

    def _encode(self, for_training: bool) -> None:
        settings, earlier = self.settings, self._earlier
        holds_out = not earlier or earlier.spec.rules.holds_out_files
        if holds_out:
            source, dev = dev_sets.guarded_sources(settings)
        else:
            source, dev = dev_sets.training_source(settings), dev_sets.dev_sources(settings)
        self.examples = data = LabelledExamples(settings, self.cache, source, dev)
        model, self._identity = starting_model(
            settings, None, lambda *kind: _train_vocabulary(data.examples, *kind), earlier, for_training
        )
        if settings.word_vectors:
            model = with_word_vectors(model, settings)
            table_VE = model.params["tokens"]["embedding"]
            self._identity["word_vectors"] = digest(table_VE[table_VE.any(axis=1)])
        task, config = _fitted_task(settings, model, data), model.config
        self._fitted = task = inheriting.with_stored_fields(task, settings.task, earlier)
        unordered = holds_out and _has_unordered_classes(settings, model, data)
        self.batch_size, seq_len = batch_shape(settings, config, task)
        require_within_context(seq_len, config)
        # A span's "no answer" needs a position after the passage. A run that has begun keeps its format.
        self._is_closed = isinstance(task, Span) and (not earlier or earlier.carried.get("closed", False))
        known = functools.partial(with_known_special_tokens, closed=self._is_closed)
        with_special_tokens = known if settings.freeze_backbone else task.vocabulary
        if not settings.keep_head:  # a kept head keeps the format of its inputs
            model = with_vocabulary(model, with_special_tokens(model.tokenizer, config), settings.seed)
        self._identity |= vocabulary_identity(model.tokenizer)  # with the task's tokens, as the run stores it
        start = dataclasses.replace(
            transferred(model, settings),
            task=task,
            seq_len=seq_len,
            columns=Columns(data.source.text, data.source.label, unordered),
            missing_task=None,
        )
        self.model = data.encode(start)
        self.task = task_of(self.model)
        note_untrained_positions(model, data.summary["shape"][1])

    def batch(self, step: int) -> Batch:
        return self._epochs.batch(step)

    def part(self, step: int, examples: np.ndarray) -> Batch:
        return self._epochs.batch(step, examples)

    def validate(self, trainer: Trainer) -> Validation:
        longest = max((length for each in self.dev for length in row_lengths(each.encoded.rows)), default=0)
        interval = self.epoch_steps if trainer.settings.validate_every is None else trainer.settings.validate_every
        passes = math.ceil(trainer.steps / (interval or trainer.steps))
        return dev_sets.validate(Predictor(trainer.model, longest=longest, passes=passes), self._ready_dev)

    @functools.cached_property  # on first use, so that a finished run computes no features
    def _epochs(self) -> Epochs:
        _ = self._ready_dev  # now, while the weights that the run starts from are still there
        return self.in_epochs(self._with_features(self._rows))

    @property
    def _rows(self) -> Sequence[Row]:
        with pinning(self._commits):
            return self.examples.rows

    @property
    def dev(self) -> list[DevSet]:
        with pinning(self._commits):
            return self.examples.dev

    @functools.cached_property
    def _ready_dev(self) -> list[DevSet]:
        dev = self.dev
        encoded = (dataclasses.replace(each.encoded, rows=self._with_features(each.encoded.rows)) for each in dev)
        return [dataclasses.replace(each, encoded=ready) for each, ready in zip(dev, encoded, strict=True)]

    def _with_features(self, rows: Sequence[Row]) -> Sequence[Row]:
        return with_features(self.model, rows, self.settings) if self.settings.freeze_backbone else rows

    def in_epochs(self, rows: Sequence[Row]) -> Epochs:
        (first, *later), settings = self._sizes, self.settings
        worth = tokens_per_compile(self.model.config) / (settings.epochs * self.examples.summary["shape"][0])
        epochs = Epochs(rows, self._seq_len, first[1], settings.seed, bool(settings.by_length), self._shapes, worth)
        return functools.reduce(lambda before, change: before.resized(*change), later, epochs)

    @property
    def _seq_len(self) -> int:
        return self.model.seq_len or self.model.config.context

    def example_shape(self) -> tuple[int, int]:
        sequences, longest = self.examples.summary["shape"]
        return sequences, int(fixed_lengths([longest], self._seq_len)[0]) if self._shapes else longest

    def record(self, steps: int) -> dict[str, Any]:
        shape: dict[str, Any] = {
            "batch_size": self.batch_size,
            "seq_len": self._seq_len,
            "by_length": bool(self.settings.by_length),
        }
        settings = dataclasses.replace(self.settings, **shape)
        chosen = ("seed", "epochs", "freeze_backbone", "transfer_layers", "keep_head", "sample", *shape)
        carried = inheriting.carried(self._given, settings, settings.task, self._fitted, self._commits)
        data = {"task": self.task, "train": self.examples.summary["record"], "dev": self.examples.dev_record}
        named = {name: getattr(settings, name) for name in chosen}
        return (
            self._identity
            | named
            | data
            | {CARRIED: carried | {"sizes": self._sizes, "names_labels": self._names_labels, "closed": self._is_closed}}
        )

    def for_run(self, earlier: Earlier | None) -> "LabelledDataset":
        return self if earlier == self._earlier else LabelledDataset(self._given, earlier)


@dataclasses.dataclass
class _Conclude(Hook):
    """Calibrates the task on the dev set, and writes the predictions."""

    data: LabelledDataset

    changes_results = False  # the settings record it

    def is_due(self, trainer: Trainer, step: int) -> bool:
        return False

    def start(self, trainer: Trainer) -> None:
        hosts.by_leader(self.data.cache.copy_to_run)
        hosts.by_leader(keep_hashes, trainer.folder.path, self.data.examples.hashes, trainer.progress.step > 0)

    def finish(self, trainer: Trainer) -> None:
        dev, validation = self.data.dev, trainer.validation or trainer.validate()
        tuned = self.data.task.calibrated(validation.predictions[0], dev[0].encoded.examples) if dev else trainer.task
        if tuned != trainer.task:
            trainer.task = tuned
            validation = trainer.validate()
        dev_sets.write_predictions(trainer.folder.path, dev, validation)
        if count := trainer.spec.data["sample"]:
            protocol = f"trained on a random sample of {count:,} examples; {validation.protocol}"
            trainer.validation = dataclasses.replace(validation, protocol=protocol)


def _has_unordered_classes(settings: Finetune, model: Model, data: LabelledExamples) -> bool:
    """Whether the task's classes are in an order that neither the user nor a data set gave."""
    if not isinstance(settings.task, Classify | MultiLabel | Tag) or settings.task.labels:
        return False
    return model.columns.unordered if settings.keep_head else not data.declares_classes()


def _train_vocabulary(examples: Sequence[Example], kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
    def texts_of(example: Example) -> list[str]:
        targets = example.label if isinstance(example.label, tuple) and example.words is None else ()
        return [*example.texts, *(text for text in targets if isinstance(text, str))]

    # Whole examples are skipped: every second text would be only the first of each pair.
    stride = 1 + sum(len(text) for each in examples for text in texts_of(each)) // SAMPLE_CHARACTERS
    return train_vocabulary([text for each in examples[::stride] for text in texts_of(each)], kind, size, lowercase)


def _fitted_task(settings: Finetune, model: Model, data: LabelledExamples) -> Supervised:
    given = _given_task(settings, model)
    task = data.fitted(given, model.config)
    if settings.keep_head and model.columns.unordered and isinstance(given, Classify):
        return task.adjusted({"positive": given.positive}, trains_on=False)  # nobody listed a second class
    return task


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


def _continued(own: Any, given: Any) -> Supervised:
    """A kept head must keep its inputs and the meaning of its outputs."""
    changes = changed_fields(own, given)
    fixed = changes.keys() - {*given.adjustable, "lm_weight"}
    require(not fixed, f"{', '.join(sorted(fixed))}: the kept head was trained with another value; leave it out.")
    return own.adjusted(changes, trains_on=True)
