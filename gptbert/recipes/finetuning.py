"""Fine-tuning: from settings to a job for the loop."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.tokens.building import SAMPLE_CHARACTERS
from gptbert.data.datasets.examples import Example
from gptbert.data.io.source import Columns, Source
from gptbert.devices.mesh import platform_of
from gptbert.errors import require
from gptbert.inference.predicting import Encoded, Predictor, task_of
from gptbert.model import Model
from gptbert.store.records import digest
from gptbert.store.weights import Params
from gptbert.tasks.batching import Epochs, fixed_lengths, row_lengths
from gptbert.tasks.formats import with_known_special_tokens
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.tasks.parts import require_task_layers, with_vocabulary
from gptbert.tasks.base import Layout, Row, Supervised, changed_fields
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary
from gptbert.recipes import dev_sets
from gptbert.recipes.dev_sets import DevSet
from gptbert.train.job import Job, Result, Validation
from gptbert.train.hyperparameters import finetuning_defaults
from gptbert.runs.folder import RunFolder
from gptbert.train.running import train
from gptbert.train.settings import Finetune
from gptbert.train.start import check_coverage, starting_model, vocabulary_identity
from gptbert.train.step import StepConfig
from gptbert.recipes.transfer import frozen_paths, transferred, with_features, with_word_vectors

_LONG_RUN = 1000  # steps, past which an accelerator gains from compiling a second, shorter length


def finetune(settings: Finetune) -> Result:
    """Trains, or resumes, the run in `settings.out`."""
    return train(settings, finetuning_job)


def finetuning_job(settings: Finetune, folder: RunFolder) -> Job:
    source = Source.of(settings.train, settings.text, settings.encoding, label=settings.label, limit=settings.limit)
    examples, sources = settings.task.read(source), dev_sets.dev_sources(settings)
    dev_examples = {name: settings.task.read(each) for name, each in sources.items()}
    require(
        sources or not (settings.keep == "best" or settings.patience),
        "keep and patience choose on a dev set; give one.",
    )
    model, identity = starting_model(settings, functools.partial(_train_vocabulary, examples), folder)
    if settings.word_vectors:
        model = with_word_vectors(model, settings)
        table_VE = model.params["tokens"]["embedding"]
        identity["word_vectors"] = digest(table_VE[table_VE.any(axis=1)])
    task, config = _fitted_task(settings, model, examples), model.config
    recipe = finetuning_defaults(folder.for_defaults(config), task).overridden(settings, config)
    with_marks = with_known_special_tokens if settings.freeze_backbone else task.vocabulary
    model = with_vocabulary(model, with_marks(model.tokenizer, config), settings.seed)
    identity |= vocabulary_identity(model.tokenizer)  # with the task's marks, as a resumed run finds it stored
    columns = Columns(source.text, source.label)
    model = dataclasses.replace(
        transferred(model, settings), task=task, seq_len=recipe.seq_len, columns=columns, missing_task=None
    )
    taught = Encoded.of(model, examples, "training examples", training=True)
    require(taught.rows, f"{source.name} has nothing to train on.")
    model = dataclasses.replace(
        model, task=task.sized(taught.rows, Layout(model.config, model.tokenizer, recipe.seq_len))
    )
    dev = [
        DevSet(name, sources[name].name, Encoded.of(model, each, "dev examples")) for name, each in dev_examples.items()
    ]
    check_coverage(model.tokenizer, np.concatenate([_real_tokens(row) for row in taught.rows]), source.name)
    if empty := [example for example in examples if not any(example.texts) or not example.texts[-1]]:
        note(f"{empty[0].where} has an empty text, as do {len(empty) - 1:,} other training examples.")

    steps_per_epoch = math.ceil(len(taught.rows) / recipe.batch_size)
    steps, longest = max(1, round(settings.epochs * steps_per_epoch)), max(row_lengths(taught.rows))
    shapes = None if platform_of(None) == "cpu" else 1 + (steps > _LONG_RUN)

    def in_epochs(rows: Sequence[Row]) -> Epochs:
        (_, size, _), *later = folder.batch_history(recipe.batch_size)
        epochs = Epochs(rows, recipe.seq_len, size, settings.seed, settings.by_length, shapes)
        return functools.reduce(lambda before, change: before.resized(*change[:2]), later, epochs)

    steps = max(1, in_epochs(taught.rows).total_steps(settings.epochs))

    @functools.cache  # on first use, so that a finished run computes no features
    def prepared() -> tuple[Epochs, list[DevSet]]:
        def ready(encoded: Encoded) -> Encoded:
            return (
                dataclasses.replace(encoded, rows=with_features(model, encoded.rows, settings))
                if settings.freeze_backbone
                else encoded
            )

        epochs = in_epochs(ready(taught).rows)
        return epochs, [dataclasses.replace(each, encoded=ready(each.encoded)) for each in dev]

    def validate(program: StepConfig, params: Params, start: Model = model) -> Validation:
        trained = dataclasses.replace(start, params=params, execution=program.network.execution)
        most = max((length for each in dev for length in row_lengths(each.encoded.rows)), default=0)
        return dev_sets.validate(Predictor(trained, longest=most), prepared()[1])

    def conclude(program: StepConfig, trained: Model, validation: Validation) -> tuple[Model, Validation]:
        if (
            dev
            and (tuned := task_of(trained).calibrated(validation.predictions[0], dev[0].encoded.examples))
            != trained.task
        ):
            trained = dataclasses.replace(trained, task=tuned)
            validation = validate(program, trained.params, trained)
        dev_sets.write_predictions(folder.path, dev, validation)
        return trained, validation

    chosen = [
        "epochs",
        "by_length",
        "freeze_layers",
        "freeze_backbone",
        "transfer_layers",
        "keep_head",
        "keep",
        "patience",
    ]
    identity |= {name: getattr(settings, name) for name in chosen} | {"train": _fingerprint(taught.rows)}
    labels = [digest([example.label for example in each.encoded.examples]) for each in dev]
    return Job(
        start=model,
        task=task_of(model),
        recipe=recipe,
        steps=steps,
        batch=lambda done, rows=None: prepared()[0].batch(done, rows),
        row_shape=(
            math.prod(taught.rows[0].arrays["tokens"].shape[:-1]),
            int(fixed_lengths([longest], recipe.seq_len)[0]) if shapes else longest,
        ),
        validate=validate,
        validate_every=steps_per_epoch,
        identity=identity
        | {"dev": [_fingerprint(each.encoded.rows) | {"labels": own} for each, own in zip(dev, labels, strict=True)]},
        frozen=frozen_paths(config, settings),
        patience=settings.patience,
        keep_best=f"max:validation_{task.main_metric}" if settings.keep == "best" or settings.patience else None,
        keeps_best=settings.keep == "best",
        conclude=conclude,
    )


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


def _fitted_task(settings: Finetune, model: Model, examples: Sequence[Example]) -> Supervised:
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
    return task.fitted(examples, model.config)


def _continued(own: Any, given: Any) -> Supervised:
    """A kept head reads what it read before, and its outputs mean what they meant."""
    changes = changed_fields(own, given)
    fixed = changes.keys() - {*given.adjustable, "lm_weight"}
    require(not fixed, f"{', '.join(sorted(fixed))}: the kept head was trained with another value; leave it out.")
    return own.adjusted(changes, trains_on=True)


def _real_tokens(row: Row) -> np.ndarray:
    tokens, lengths = row.arrays["tokens"], row.fixed.get("sequence_lengths")
    return tokens if lengths is None else tokens[np.arange(tokens.shape[1]) < lengths[:, None]]


def _fingerprint(rows: Sequence[Row]) -> dict[str, Any]:
    checksum = hashlib.sha256()
    for row in rows:
        checksum.update(b"".join(np.asarray(array).tobytes() for array in (*row.arrays.values(), *row.fixed.values())))
    return {"fingerprint": checksum.hexdigest()[:16], "rows": len(rows)}
