"""Counting the floating-point operations (FLOPs) that a run has trained with.

The count is of model FLOPs, as in `training_flops`: the forward and the backward pass of each sequence at its length
without padding. It costs 6 FLOPs for each weight of the Transformer's matrices and each token, 12 x hidden size for
each query and each key that it may attend to, and 6 for each weight of the output layer and each predicted token.
Embedding lookups, norms, a pooler, a task's linear head, the optimiser, validation and recomputation do not count.
Document boundaries inside a sequence are ignored. So the count does not depend on the devices or the kernels.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.nn.config import Config
from gptbert.nn.network import Network, training_flops
from gptbert.store.code import is_built_in
from gptbert.tasks.base import Batch, Task


def is_countable(network: Network, task: Task, freeze: tuple[str, ...], batch: Batch) -> bool:
    """Whether the step is one whole forward and backward pass of the built-in Transformer, and little else."""
    config = network.config
    own_code = config.block or config.backbone or not is_built_in(type(task).loss, getattr(type(task), "features", ""))
    reads_last_layer = {-1, config.layers} & set(getattr(task, "head_layers", (-1,)))
    small_head = getattr(task, "head_kind", "linear") == "linear"
    return bool(reads_last_layer and small_head) and not (own_code or freeze or "features" in batch)


def batch_counts(task: Task, batch: Batch) -> Array:
    """Inside the step, where the whole batch is seen: how many sequences have each length, then the predicted tokens.

    These are small integers, so their sums over devices are exact.
    """
    lengths = batch["sequence_lengths" if "sequence_lengths" in batch else "lengths"]
    histogram = (lengths[..., None] == jnp.arange(batch["tokens"].shape[-1] + 1)).sum(axis=range(lengths.ndim))
    histogram = histogram.at[0].set(0)  # empty rows only fill the last micro-batch
    auxiliary_lm = bool(getattr(task, "lm_weight", 0))
    if "targets" not in batch:  # a task with a head
        predicted = auxiliary_lm * jnp.maximum(lengths - 1, 0).sum()
    elif "scored" in batch and not auxiliary_lm:
        predicted = (batch["scored"] > 0).sum()
    else:
        predicted = lengths.sum()
    return jnp.append(histogram, predicted).astype(jnp.int32)


class FlopCounter:
    """Turns `batch_counts` into FLOPs. It works on the host, where integers do not overflow."""

    def __init__(self, config: Config) -> None:
        self._of = functools.cache(lambda length, predicted: int(training_flops(config, length, predicted)))

    def __call__(self, counts: np.ndarray) -> int:
        sequences = sum(int(counts[length]) * self._of(length, 0) for length in np.flatnonzero(counts[:-1]).tolist())
        return sequences + int(counts[-1]) * self._of(0, 1)
