"""A task's loss over many batches."""

import math
from collections.abc import Iterable

import jax
import numpy as np

from gptbert.store.weights import Params, on_host
from gptbert.tasks.base import Batch
from gptbert.train.step import StepConfig, evaluation_step, weighted_loss


def mean_losses(
    program: StepConfig, params: Params, batches: Iterable[Batch], batch_size: int
) -> tuple[dict[str, float], int]:
    """The loss and each of its terms, from sums over all the rows; and the number of rows."""
    results, rows = [], 0
    own_rows = program.own_rows(batch_size)
    for batch in batches:
        own = {name: array[own_rows[own_rows < len(array)]] for name, array in batch.items()}
        results.append(evaluation_step(program, params, program.place(own, batch_size)))
        rows += len(batch["tokens"])
    terms = jax.tree.map(lambda *parts: np.sum(parts, dtype=np.float64), *on_host(results))
    means = {name: float(term.total / term.count) if term.count else math.nan for name, term in terms.items()}
    return {"loss": float(weighted_loss(terms)), **means}, rows
