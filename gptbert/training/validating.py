"""A task's loss over many batches."""

import math
from collections.abc import Iterable

import jax
import numpy as np

from gptbert.store.weights import Params
from gptbert.tasks.protocol import Batch
from gptbert.training.step import Program, evaluation_step, weighted_loss


def mean_losses(
    program: Program, params: Params, batches: Iterable[Batch], batch_size: int
) -> tuple[dict[str, float], int]:
    """The loss and each of its terms, from sums over all the rows; and the number of rows."""
    results, rows = [], 0
    for batch in batches:
        results.append(evaluation_step(program, params, program.place(batch, batch_size)))
        rows += len(batch["tokens"])
    terms = jax.tree.map(lambda *parts: np.sum(parts, dtype=np.float64), *jax.device_get(results))
    means = {name: float(term.total / term.count) if term.count else math.nan for name, term in terms.items()}
    return {"loss": float(weighted_loss(terms)), **means}, rows
