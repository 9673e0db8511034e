"""One optimiser update and one evaluation, each a single compiled program."""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptbert.devices.mesh import ROWS, row_shards
from gptbert.devices.sharding import state_shardings
from gptbert.nn.network import Network
from gptbert.nn.randomness import Randomness, for_validation
from gptbert.nn.terms import weighted_loss
from gptbert.store.weights import Params, flatten, unflatten
from gptbert.tasks.batching import fill_rows
from gptbert.tasks.base import Batch, Task, Term
from gptbert.train.optim import Optimizer

State = dict[str, Any]  # params, and the optimizer's state


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The structure of a step. Runs with equal programs and shapes share one compilation."""

    network: Network
    task: Task
    optimizer: Optimizer
    microbatches: int
    frozen: str | None = None  # a pattern for the paths of parameters that get no update
    run: object = None  # unique if a user's code takes part, which is then traced again: it may read anything

    def split(self, params: Params) -> tuple[Params, Params]:
        """Those that are trained, and the rest."""
        if self.frozen is None:
            return params, {}
        flat = flatten(params)
        frozen = {name: flat.pop(name) for name in list(flat) if re.match(self.frozen, name)}
        return unflatten(flat), unflatten(frozen)

    @property
    def mesh(self) -> Mesh:
        assert self.network.execution.mesh is not None
        return self.network.execution.mesh

    def batch_layout(self, rows: int) -> tuple[tuple[int, int], NamedSharding]:
        """A batch lies on the devices as [micro-batch, row, ...], filled up with rows of zeros."""
        shards = row_shards(self.mesh)
        shape = (self.microbatches, -(-rows // (self.microbatches * shards)) * shards)
        return shape, NamedSharding(self.mesh, PartitionSpec(None, ROWS))

    def own_rows(self, rows: int) -> np.ndarray:
        """The numbers of the rows that this host's devices hold, ascending, those past the batch's end included."""
        shape, sharding = self.batch_layout(rows)
        numbers = np.arange(shape[0] * shape[1]).reshape(shape)
        return np.unique([numbers[index] for index in sharding.addressable_devices_indices_map(shape).values()])

    def place(self, own: Batch, rows: int) -> Batch:
        """`own` holds those of this host's rows that the batch has."""
        shape, sharding = self.batch_layout(rows)
        return {
            name: jax.make_array_from_process_local_data(
                sharding, array.reshape(self.microbatches, -1, *array.shape[1:]), (*shape, *array.shape[1:])
            )
            for name, array in fill_rows(own, len(self.own_rows(rows))).items()
        }


class StepScalars(NamedTuple):
    """What may differ from step to step and from run to run without compiling again."""

    seed: np.uint32
    step: np.uint32
    lr: np.float32
    decay: np.float32

    @classmethod
    def of(cls, seed: int, step: int, lr: float, decay: float) -> "StepScalars":
        return cls(np.uint32(seed), np.uint32(step), np.float32(lr), np.float32(decay))


def _joined(trained: Params, frozen: Params) -> Params:
    return unflatten(flatten(trained) | flatten(frozen)) if frozen else trained


def _gradients(
    program: StepConfig, params: Params, teachers: Params, batch: Batch, scalars: StepScalars
) -> tuple[Params, dict[str, Term]]:
    (parts, rows), (params, frozen) = batch["tokens"].shape[:2], program.split(params)

    def terms_of(params: Params, part: Batch, index: Array | int) -> dict[str, Term]:
        noise = Randomness.for_step(scalars.seed, scalars.step, index * rows + jnp.arange(rows))  # type: ignore[arg-type]
        return program.network.loss(_joined(params, frozen) | teachers, program.task, part, noise)[1]

    @functools.partial(jax.grad, has_aux=True)
    def gradients_of(params: Params, part: Batch, index: Array | int, counts: Any) -> tuple[Array, dict[str, Term]]:
        terms = terms_of(params, part, index)
        return weighted_loss(terms, counts), terms

    if parts == 1:
        return gradients_of(params, jax.tree.map(lambda x: x[0], batch), 0, None)

    # Each part is divided by the counts of the whole batch. Only they are used here, so the model is not run.
    each = (batch, jnp.arange(parts))
    counts = jax.lax.map(lambda x: {name: term.count for name, term in terms_of(params, *x).items()}, each)
    counts = jax.tree.map(jnp.sum, counts)

    def accumulate(total: Params, x: tuple[Batch, Array]) -> tuple[Params, dict[str, Term]]:
        gradients, terms = gradients_of(params, *x, counts)
        return optax.tree.add(total, gradients), terms

    gradients, terms = jax.lax.scan(accumulate, optax.tree.zeros_like(params), each)
    return gradients, jax.tree.map(jnp.sum, terms)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(
    program: StepConfig, state: State, batch: Batch, scalars: StepScalars, teachers: Params | None = None
) -> tuple[State, dict[str, Array]]:
    """A step whose loss or gradient is not finite leaves the state as it was; its metrics show it."""
    gradients, terms = _gradients(program, state["params"], teachers or {}, batch, scalars)
    loss, norm, clip = weighted_loss(terms), optax.tree.norm(gradients), program.optimizer.clip
    if clip:
        gradients = optax.tree.scale(clip / jnp.maximum(norm, clip), gradients)
    trained, frozen = program.split(state["params"])
    with jax.default_matmul_precision(program.network.execution.matmul_precision):
        optimizer = program.optimizer.build(scalars.lr, scalars.decay)  # type: ignore[arg-type]
        updates, moments = optimizer.update(gradients, state["optimizer"], trained)
    updated = {"params": _joined(optax.apply_updates(trained, updates), frozen), "optimizer": moments}
    state = optax.tree.where(jnp.isfinite(loss) & jnp.isfinite(norm), updated, state)
    metrics = {name: term.total / term.count for name, term in terms.items()}
    metrics |= {"loss": loss, "gradient_norm": norm, "tokens": batch["lengths"].sum()}
    return jax.lax.with_sharding_constraint(state, state_shardings(state, program.mesh)), metrics


@functools.partial(jax.jit, static_argnums=0)
def evaluation_step(program: StepConfig, params: Params, batch: Batch) -> dict[str, Term]:
    numbers = jnp.arange(batch["lengths"].size).reshape(batch["lengths"].shape)
    terms = jax.lax.map(
        lambda x: program.network.loss(params, program.task, x[0], for_validation(x[1], jnp.int32(0)))[1],
        (batch, numbers),
    )
    return jax.tree.map(jnp.sum, terms)
