"""Pretraining: from settings to a job for the loop."""

import dataclasses
import functools
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.tokens.building import vocabulary_for
from gptbert.data.tokens.stream import Stream
from gptbert.devices import hosts, stopping
from gptbert.devices.connecting import connect
from gptbert.errors import require
from gptbert.model import Model
from gptbert.nn.config import Config
from gptbert.baselines.recurrent import CoVe, ELMo
from gptbert.store.files import cache_root
from gptbert.store.records import describe
from gptbert.store.weights import Params
from gptbert.tasks.objectives.causal import Causal
from gptbert.tasks.objectives.masked import Masked
from gptbert.tasks.parts import frozen_models, has_task_layers, without_task
from gptbert.tasks.base import Batch, Layout, Objective
from gptbert.baselines.two_way import TwoWay
from gptbert.recipes.corpora import open_streams, training_corpora
from gptbert.train.job import Job, Result, Validation
from gptbert.train.hyperparameters import Hyperparameters, pretraining_defaults
from gptbert.train.rows import Rows
from gptbert.runs.folder import RunFolder
from gptbert.train.running import train
from gptbert.train.schedules import Ramp
from gptbert.train.settings import Pretrain
from gptbert.train.start import starting_model
from gptbert.train.step import StepConfig
from gptbert.train.validating import mean_losses

_VALIDATION_TOKENS = 2**18
_FIRST = np.zeros(1, np.int64)  # gives its shapes to a host that has no row


def pretrain(settings: Pretrain) -> Result:
    """Trains, or resumes, the run in `settings.out`. On a finished run it only returns the result."""
    return train(settings, pretraining_job)


def prepare(settings: Pretrain) -> dict[str, Any]:
    """Builds the vocabulary and the token caches that the run will need, and describes them."""
    connect()
    with hosts.together(), stopping.listening():
        job = pretraining_job(settings)
    return {"vocabulary": len(job.start.tokenizer), **{name: job.identity[name] for name in ("data", "validation")}}


def inspect(settings: Pretrain, step: int = 1) -> list[dict[str, Any]]:
    """The rows of the batch whose loss is logged at `step`, counting from 1."""
    require(1 <= step < 2**32, f"Steps count from 1, as in metrics.jsonl; got {step}.")
    job = pretraining_job(settings, RunFolder(settings.out) if settings.out else None)
    assert isinstance(job.task, Objective)
    batch, tokenizer = job.batch(step - 1), job.start.tokenizer
    tokens_BT, chosen_BT = job.task.uncorrupted(batch)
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


def usual_objective(config: Config) -> type[Objective]:
    if config.backbone is ELMo:
        return TwoWay
    return Masked if config.attention == "bidirectional" else Causal


def pretraining_parts(
    settings: Pretrain, model: Model, folder: RunFolder | None = None
) -> tuple[Model, Objective, Hyperparameters]:
    """The model keeps a head only if it is the objective's own."""
    config = model.config
    require(
        settings.objective or config.backbone is not CoVe,
        "CoVe learns from parallel text; train it with finetune and the translate task.",
    )
    objective = settings.objective or usual_objective(config)()
    same_head = describe(model.task) == describe(objective)
    params = model.params if same_head else without_task(model.params)
    model = dataclasses.replace(
        model,
        params=params,
        task=objective if has_task_layers(objective, config) else None,
        seq_len=None,
        missing_task=None,
    )
    return (
        model,
        objective,
        pretraining_defaults(folder.for_defaults(config) if folder else config).overridden(settings, config),
    )


def pretraining_job(settings: Pretrain, folder: RunFolder | None = None) -> Job:
    corpora, root = training_corpora(settings), cache_root(settings.cache)
    model, identity = starting_model(settings, functools.partial(vocabulary_for, corpora, root=root), folder)
    model, objective, recipe = pretraining_parts(settings, model, folder)
    require(
        settings.ramp_from is None or (settings.ramp_steps and settings.ramp_from < recipe.batch_size),
        f"ramp_from needs ramp_steps, and must be below the batch's {recipe.batch_size} rows.",
    )
    ramp: Any = None
    growth = [settings.ramp_steps, settings.ramp_from]
    for start, size, (steps, first) in (
        folder.batch_history(recipe.batch_size, growth) if folder else [(0, recipe.batch_size, growth)]
    ):
        ramp = Ramp(first or 1, size, steps, start, ramp)
    rows = Rows(objective, Layout(model.config, model.tokenizer, recipe.seq_len))
    training, held_out = open_streams(settings, corpora, rows)
    mixture, most_tokens = list(training.values()), settings.validation_tokens or _VALIDATION_TOKENS

    def batch(done: int, numbers: np.ndarray | None = None) -> Batch:
        first, size = ramp.rows_before(done), ramp.size(done)
        numbers = np.arange(size) if numbers is None else numbers[numbers < size]
        found = rows.training(mixture, settings.seed, first + (numbers if len(numbers) else _FIRST))
        return {name: array[: len(numbers)] for name, array in found.items()}

    for name, (stream, weight) in training.items():
        epochs = ramp.rows_before(settings.steps) * rows.stride * weight / len(stream)
        note(f"{name}: {len(stream):,} tokens in {stream.documents:,} document(s), for {epochs:.3g} epochs.")
    short = objective.uses_boundaries and any(len(each) < 8 * rows.stride * each.documents for each, _ in mixture)
    if short and (filled := rows.training(mixture, 0, np.arange(256))["lengths"].mean() / recipe.seq_len) < 0.75:
        note(f"Documents are short, so rows are {filled:.0%} full and an epoch reads about that much; lower seq_len.")

    def validate(program: StepConfig, params: Params) -> Validation:
        if not held_out:
            return Validation()
        metrics: dict[str, float] = {}
        each: dict[str, float] = {}
        count = 0
        for name, (stream, weight) in held_out.items():
            batches = rows.validation(stream, most_tokens, recipe.batch_size)
            means, scored = mean_losses(
                program,
                params | frozen_models(dataclasses.replace(model, task=objective), program.mesh),
                batches,
                recipe.batch_size,
            )
            metrics = {term: metrics.get(term, 0) + weight * mean for term, mean in means.items()}
            each |= {f"{term}/{name}": mean for term, mean in means.items() if settings.validation or len(held_out) > 1}
            count += scored
        held, trained = (sum(len(stream) for stream, _ in part.values()) for part in (held_out, training))
        source = ", ".join(held_out) if settings.validation else f"a held-out {held / (held + trained):.1%} of the data"
        return Validation(
            metrics | each, count, f"losses in nats on {count:,} rows of {recipe.seq_len} tokens of {source}"
        )

    identity |= {"data": _fingerprints(mixture), "validation": _fingerprints(list(held_out.values()))}
    return Job(
        start=model,
        task=objective,
        recipe=recipe,
        steps=settings.steps,
        batch=batch,
        row_shape=(1, recipe.seq_len),
        validate=validate,
        validate_every=min(1000, max(100, settings.steps // 10)),
        identity=identity | {"validation_tokens": most_tokens, "ramp": [settings.ramp_steps, settings.ramp_from]},
    )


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
