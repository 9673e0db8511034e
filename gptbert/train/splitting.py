"""Testing whether gradient accumulation leaves a loss as it is."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.devices.sharding import put, state_shardings
from gptbert.nn.network import Network
from gptbert.nn.randomness import Randomness
from gptbert.store.weights import Params, on_host
from gptbert.tasks.base import Batch, Task, coupling_class

_EXAMPLES = 4  # computed together
_TOLERANCE = 1e-4  # float32 rounds a hundred times finer


def obstacle_to_splitting(network: Network, task: Task, batch: Batch) -> str | None:
    """None if the loss of a few of the batch's examples together is the sum of their losses alone.

    Every host must call it, with the same batch. Dropout is on: its bits follow an example's number, as in training.
    """
    if coupled := coupling_class(task, network.config):
        return f"{coupled} couples the examples of a batch"
    exact = dataclasses.replace(network.execution, dtype=jnp.dtype("float32"), kernel="plain", remat=False)
    network = network.clone(execution=exact)

    @jax.jit
    def together_and_alone(params: Params, examples: Batch, numbers: Array, step: Array) -> Any:
        def sums(part: Batch, numbers: Array) -> dict[str, Array]:
            terms = network.loss(params, task, part, Randomness.for_step(0, step, numbers))[1]
            return {name: jnp.array([term.total, term.count], float) for name, term in terms.items() if term.weight}

        singles = jax.tree.map(lambda x: x[:, None], (examples, numbers))
        return sums(examples, numbers), jax.lax.map(lambda single: sums(*single), singles)

    params, counted = _random_params(network, task, batch), dict[str, float]()
    for turn, trial in enumerate(_trials(batch)):
        # Early and late steps, since a term may be switched on or off in the course of a run.
        together, alone = on_host(together_and_alone(params, *trial, np.uint32(30 ** (turn % 5))))
        for name, parts in alone.items():
            if not np.isfinite(parts).all():
                return f"{name} is not finite for a single example"
            if not (abs(together[name] - parts.sum(axis=0)) <= _TOLERANCE * abs(parts).sum(axis=0)).all():
                return f"{name} changes when the batch is split"
            counted[name] = counted.get(name, 0) + together[name][1]
    return next((f"{name} counts none of the examples that were tried" for name in counted if not counted[name]), None)


def _trials(batch: Batch) -> Iterator[tuple[Batch, np.ndarray]]:
    """Examples and their numbers. Copies are the hardest negatives, and a text of one token moves any statistic."""
    real = np.flatnonzero(batch["lengths"].reshape(len(batch["lengths"]), -1).any(axis=1))
    for rows in real[np.linspace(0, len(real) - 1, 3 * _EXAMPLES).astype(int)].reshape(_EXAMPLES, -1).T:
        for numbers in (rows[[0, 0, 1, 1]], rows):
            yield (examples := {name: array[numbers] for name, array in batch.items()}), numbers
        tokens = examples["tokens"].copy()
        tokens[2:] = tokens.max()
        yield examples | {"tokens": tokens}, rows


def _random_params(network: Network, task: Task, batch: Batch) -> Params:
    """A run's own first weights may be zeros, which hide what lies behind them."""
    example, draws = {name: array[:1] for name, array in batch.items()}, np.random.default_rng(0)
    shapes = jax.eval_shape(lambda example: network.initial_params(0, task.loss, example), example)

    def draw(path: Any, leaf: Any, sharding: Any) -> Array:
        is_gain = leaf.ndim < 2 and not path[-1].key.endswith("bias")
        noise = (2 * draws.random(leaf.shape, np.float32) - 1) / max(leaf.shape[-2:], default=4) ** 0.5
        return put(np.asarray(is_gain + noise, leaf.dtype), sharding)

    assert network.execution.mesh is not None
    return jax.tree.map_with_path(draw, shapes, state_shardings(shapes, network.execution.mesh, network.config))
