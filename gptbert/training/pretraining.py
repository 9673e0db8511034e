"""Pretraining: from settings to a job for the loop."""

import dataclasses
import functools
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.building import Annotator, cache_for, vocabulary_for
from gptbert.data.stream import Stream, hold_out
from gptbert.errors import require
from gptbert.store.files import cache_root
from gptbert.store.records import describe
from gptbert.store.weights import Params
from gptbert.tasks.causal import Causal
from gptbert.tasks.masked import Masked
from gptbert.tasks.protocol import Layout, Objective
from gptbert.text.words import WordList
from gptbert.training.corpora import Rows, training_corpora, validation_corpora
from gptbert.training.job import Job, Result, Validation
from gptbert.training.recipes import pretraining_recipe
from gptbert.training.run_folder import RunFolder
from gptbert.training.running import run_job
from gptbert.training.settings import Pretrain
from gptbert.training.start import starting_model
from gptbert.training.step import Program
from gptbert.training.validating import mean_losses

_HOLDOUT = 0.02


def pretrain(settings: Pretrain) -> Result:
    """Trains, or resumes, the run in `settings.out`. On a finished run it only returns the result."""
    folder = RunFolder(settings.out)
    return run_job(settings, pretraining_job(settings, folder), folder)


def prepare(settings: Pretrain) -> dict[str, Any]:
    """Builds the vocabulary and the token caches that the run will need, and describes them."""
    job = pretraining_job(settings)
    return {"vocabulary": len(job.start.tokenizer), **{name: job.identity[name] for name in ("data", "validation")}}


def inspect(settings: Pretrain, step: int = 1) -> list[dict[str, Any]]:
    """The rows of the batch whose loss is logged at `step`, counting from 1."""
    require(step >= 1, f"Steps count from 1, as in metrics.jsonl; got {step}.")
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


def pretraining_job(settings: Pretrain, folder: RunFolder | None = None) -> Job:
    corpora, named, root = training_corpora(settings), validation_corpora(settings), cache_root(settings.cache)
    model, identity = starting_model(settings, functools.partial(vocabulary_for, corpora, root=root), folder)
    config = model.config
    objective = settings.objective or (Masked() if config.attention == "bidirectional" else Causal())
    recipe = pretraining_recipe(config).overridden(settings, config)
    same_head = describe(model.task) == describe(objective)
    params = {name: part for name, part in model.params.items() if name != "head" or same_head}
    model = dataclasses.replace(model, params=params, task=objective if objective.head(config) else None)
    rows = Rows(objective, Layout(config, model.tokenizer, recipe.seq_len))

    segmenter = settings.segmenter
    if not (segmenter is None or callable(segmenter)):
        segmenter = WordList.read(segmenter)
    annotator = Annotator(model.tokenizer, settings.sentences, segmenter)
    share = 0 if named else _HOLDOUT if settings.holdout is None else settings.holdout
    mixture, held_out = [], {}
    for corpus, weight in corpora:
        stream = Stream(cache_for(corpus, annotator, root))
        if share:
            stream, held = hold_out(stream.cache, share)
            require(
                len(held), f"{corpus.name} is too small to hold out {share} of it; give more text, or set holdout to 0."
            )
            held_out[corpus.name] = (held, weight)
        objective.check(rows.layout, stream)
        require(
            len(stream) > rows.stride,
            f"{corpus.name} has {len(stream)} tokens to train on, too few for a row; give more text or lower seq_len.",
        )
        passes = settings.steps * recipe.batch_size * rows.stride * weight / len(stream)
        note(f"{corpus.name}: {len(stream):,} tokens in {stream.documents:,} document(s), read {passes:.3g} times.")
        mixture.append((stream, weight))
    held_out |= {name: (Stream(cache_for(corpus, annotator, root)), 1 / len(named)) for name, corpus in named.items()}
    for stream, _ in held_out.values():
        require(
            stream.documents > 1 or not (isinstance(objective, Masked) and objective.sentence_task == "nsp"),
            "Next-sentence prediction needs two documents in each validation corpus; give more, or use holdout.",
        )

    def validate(program: Program, params: Params) -> Validation:
        if not held_out:
            return Validation()
        metrics: dict[str, float] = {}
        each: dict[str, float] = {}
        count = 0
        for name, (stream, weight) in held_out.items():
            batches = rows.validation(stream, settings.validation_tokens, recipe.batch_size)
            means, scored = mean_losses(program, params, batches, recipe.batch_size)
            metrics = {term: metrics.get(term, 0) + weight * mean for term, mean in means.items()}
            each |= {f"{term}/{name}": mean for term, mean in means.items() if len(held_out) > 1}
            count += scored
        source = "named corpora, equally weighted" if named else f"a held-out {share:g} of the data"
        return Validation(
            metrics | each, count, f"losses in nats on {count:,} rows of {recipe.seq_len} tokens from {source}"
        )

    return Job(
        start=model,
        task=objective,
        recipe=recipe,
        steps=settings.steps,
        batch=lambda done: rows.training(
            mixture, settings.seed, done * recipe.batch_size + np.arange(recipe.batch_size)
        ),
        validate=validate,
        validate_every=min(1000, max(100, settings.steps // 10)),
        identity=identity
        | {"data": _fingerprints(mixture), "validation": _fingerprints(list(held_out.values()))}
        | {"holdout": share, "validation_tokens": settings.validation_tokens},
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
