"""A pretraining objective's loss on any text."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.console import progress
from gptbert.data.io.prefetch import one_ahead
from gptbert.data.io.source import Source
from gptbert.data.io.table_settings import checked_table, table_options
from gptbert.data.io.tfds import held_out_source
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.building import cache_for
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.order import Windows, window_count
from gptbert.data.tokens.stream import Stream
from gptbert.devices.sharding import by_rows
from gptbert.errors import require
from gptbert.evaluation.settings import Evaluate, refuse_unused
from gptbert.inference.runner import Runner
from gptbert.metrics.scores import of_sums
from gptbert.model import Model
from gptbert.nn.network import Network
from gptbert.nn.randomness import for_validation
from gptbert.prompting.engine import ScoredItems
from gptbert.store.files import cache_root
from gptbert.store.weights import Params, on_host
from gptbert.tasks.base import Batch, Layout, Objective, Term, check_objective, coupling_class
from gptbert.tasks.batching import fill_rows
from gptbert.tasks.parts import evaluation_length, require_output_layer, without_spare_rows, without_task
from gptbert.train.start import check_coverage


@functools.partial(jax.jit, static_argnums=(0, 1))
def _terms_by_example(
    network: Network, objective: Objective, params: Params, batch: Batch, first: Array
) -> dict[str, Term]:
    def terms(example: Batch, number: Array) -> dict[str, Term]:
        return network.loss(params, objective, jax.tree.map(lambda x: x[None], example), for_validation(number[None]))[
            1
        ]

    batch = {name: by_rows(array, network.execution.mesh) for name, array in batch.items()}
    return jax.vmap(terms)(batch, first + jnp.arange(len(batch["tokens"])))


def score_objective(settings: Evaluate, model: Model, objective: Objective) -> ScoredItems:
    """Every window of the text, with masks that depend only on the text, the vocabulary, the length and the seed."""
    refuse_unused(settings, "shots", "shared_shots", "train", "label", "out", because="on a pretraining objective")
    source = Source.of(settings.data, settings.text, settings.encoding, **table_options(settings))
    require(
        source.locations and len(source.text) < 2,
        "An objective reads running text: give files, and at most one column.",
    )
    require(
        not (coupled := coupling_class(objective, model.config)),
        f"{coupled} couples the examples of a batch, and evaluate scores each on its own; "
        "give the text to pretrain as validation.",
    )
    require_output_layer(model)
    own = model.params if type(model.task) is type(objective) else without_task(model.params)
    model = without_spare_rows(dataclasses.replace(model, task=objective, params=own))
    corpus = Corpus(
        tuple(map(held_out_source, source.locations)),
        "file",
        (*source.text, "text")[0],
        source.encoding,
        settings.limit,
        checked_table(**table_options(settings)),
    )
    annotator = Annotator(model.tokenizer, boundaries=objective.uses_boundaries)
    stream, config = Stream(cache_for(corpus, annotator, cache_root())), model.config
    layout = Layout(
        config,
        model.tokenizer,
        settings.seq_len or min(evaluation_length(model), 128 if config.family == "bert" else 2**31),
    )
    check_objective(objective, layout, stream)
    stride, runner = objective.stride(layout.seq_len), Runner(model, settings.batch_size)
    rows, found = window_count(stream, stride), []
    check_coverage(model.tokenizer, stream.read(np.zeros(1, np.int64), min(len(stream), 2**16))[0], corpus.name)
    size = runner.batch_rows(rows, runner.most_rows(2048 // layout.seq_len, layout.seq_len))

    def start_batch(first: int) -> dict[str, Term]:
        windows = Windows.numbered(
            stream, stride, np.arange(first, min(rows, first + size)), settings.seed, "validation"
        )
        batch = fill_rows(objective.batch(windows, layout), size)
        if not first:
            _require_parts(runner.network, objective, runner.params, batch)
        return _terms_by_example(runner.network, objective, runner.params, batch, np.int32(first))

    with progress("Scoring", rows, transient=True) as show:
        for started in one_ahead(map(start_batch, range(0, rows, size))):
            found.append(on_host(started))
            show(done := min(rows, len(found) * size), f"{done:,} of {rows:,} rows")
    terms = jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *found)

    def metrics(*sums: float) -> dict[str, float]:
        means = {
            name: total / count if count else np.nan
            for name, total, count in zip(terms, sums[::2], sums[1::2], strict=True)
        }
        loss = sum(term.weight * means[name] for name, term in terms.items() if term.weight and term.count.any())
        if "token_loss" in means:  # as in a run's validation, without a sentence task or an auxiliary term
            return {"loss": means["token_loss"], **means, "perplexity": np.exp(means["token_loss"])}
        return {"loss": loss, **means}

    # Only what its repr shows, since another attribute may be a secret.
    fields: tuple[Any, ...] = dataclasses.fields(objective) if dataclasses.is_dataclass(objective) else ()
    shown = {field.name: getattr(objective, field.name) for field in fields if field.repr}
    chosen = ", ".join(
        f"{name} {getattr(value, '__name__', value)}" for name, value in shown.items() if value not in (None, ())
    )
    protocol = (
        f"losses in nats, and perplexity per scored token, on {rows:,} rows of {layout.seq_len} tokens of "
        f"{corpus.name}; {type(objective).__name__} with {chosen}; seed {settings.seed}"
    )
    scores = of_sums(
        np.stack([part for term in terms.values() for part in (term.total, term.count)], 1), metrics, protocol
    )
    details = {"counts": {name: float(term.count.sum()) for name, term in terms.items()}}
    return ScoredItems(dataclasses.replace(scores, details=details), rows, [])


def _require_parts(network: Network, objective: Objective, params: Params, batch: Batch) -> None:
    missing = jax.eval_shape(lambda: network.initial_params(0, objective.loss, batch)).keys() - params.keys()
    require(
        not missing,
        f"This model has no {' or '.join(sorted(missing))} layers, which the objective needs; choose another.",
    )
