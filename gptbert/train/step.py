"""The compiled programs of a run: its initial state, one optimiser update, and one batch's validation loss."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptbert.console import note
from gptbert.devices.mesh import ROWS, platform_of, row_shards
from gptbert.devices.process import step_options
from gptbert.devices.sharding import put, state_shardings
from gptbert.errors import require
from gptbert.nn.config import Execution
from gptbert.nn.network import AUXILIARY, Network
from gptbert.nn.randomness import Randomness, for_validation
from gptbert.nn.terms import Term, weighted_loss
from gptbert.store.code import is_built_in
from gptbert.store.weights import Params, check_shapes, flatten, on_host, unflatten
from gptbert.tasks.base import Batch, Task
from gptbert.tasks.batching import fill_rows
from gptbert.train.flops import count_flops
from gptbert.train.optim import Optimizer, require_matches

State = dict[str, Any]  # params, and the optimizer's state
Shapes = tuple[tuple[str, tuple[int, ...], Any], ...]  # of one example's arrays, in a form that can be hashed

FLOP_COUNTS, NOT_FINITE = "_flop_counts", "_not_finite"  # the entries of a step's metrics that are not scalars


@flax.struct.dataclass
class NotFinite:
    """For each term of the loss and each parameter's gradient, whether it is NaN or infinite."""

    flags: Array
    names: tuple[str, ...] = flax.struct.field(pytree_node=False)

    def first(self) -> str:
        return self.names[int(np.argmax(self.flags))] if np.any(self.flags) else "the sum of the gradients' squares"


class StepScalars(NamedTuple):
    """The values that may change between steps and between runs without a new compilation."""

    seed: np.uint32
    step: np.uint32
    lr: np.float32
    weight_decay: np.float32

    @classmethod
    def of(cls, seed: int, step: int, lr: float, weight_decay: float) -> "StepScalars":
        return cls(np.uint32(seed), np.uint32(step), np.float32(lr), np.float32(weight_decay))


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """Everything that is compiled into a step."""

    network: Network
    task: Task
    optimizer: Optimizer
    microbatches: int
    freeze: tuple[str, ...] = ()  # patterns for the paths of parameters that get no update
    logs_norms: bool = False

    @property
    def mesh(self) -> Mesh:
        assert self.network.execution.mesh is not None
        return self.network.execution.mesh

    def split(self, params: Params) -> tuple[Params, Params]:
        """Returns the trained parameters and the frozen parameters."""
        if not self.freeze:
            return params, {}
        flat = flatten(params)
        frozen = {name: flat.pop(name) for name in list(flat) if any(re.search(each, name) for each in self.freeze)}
        return unflatten(flat), unflatten(frozen)

    def shardings(self, tree: Any) -> Any:
        return state_shardings(tree, self.mesh, self.network.config)

    def abstract(self, tree: Any) -> Any:
        """The tree's shapes, with the shardings that it has in a step."""
        return jax.tree.map(
            lambda leaf, each: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=each), tree, self.shardings(tree)
        )

    def batch_layout(self, batch_size: int) -> tuple[tuple[int, int], NamedSharding]:
        """A batch lies on the devices as [micro-batch, example, ...], filled up with examples of zeros."""
        shards = row_shards(self.mesh)
        shape = (self.microbatches, -(-batch_size // (self.microbatches * shards)) * shards)
        return shape, NamedSharding(self.mesh, PartitionSpec(None, ROWS))

    def own_examples(self, batch_size: int) -> np.ndarray:
        """The numbers of the examples that this host's devices hold, ascending, with those past the batch's end."""
        shape, sharding = self.batch_layout(batch_size)
        numbers = np.arange(shape[0] * shape[1]).reshape(shape)
        return np.unique([numbers[index] for index in sharding.addressable_devices_indices_map(shape).values()])

    def place(self, own: Batch, batch_size: int) -> Batch:
        """Puts a batch on the devices. `own` holds this host's examples of the batch."""
        shape, sharding = self.batch_layout(batch_size)
        return {
            name: jax.make_array_from_process_local_data(
                sharding, array.reshape(self.microbatches, -1, *array.shape[1:]), (*shape, *array.shape[1:])
            )
            for name, array in fill_rows(own, len(self.own_examples(batch_size))).items()
        }


def train_step(
    config: StepConfig, state: State, frozen_models: Params, batch: Batch, scalars: StepScalars
) -> tuple[State, dict[str, Any]]:
    gradients, terms, work = gradients_and_terms(config, state["params"], frozen_models, batch, scalars)
    state, metrics = update(config, state, gradients, terms, scalars)
    return state, metrics | work


def gradients_and_terms(
    config: StepConfig, params: Params, frozen_models: Params, batch: Batch, scalars: StepScalars
) -> tuple[Params, dict[str, Term], dict[str, Any]]:
    """The third value counts the batch's work."""
    trained, frozen = config.split(params)
    flops = count_flops(config.network, config.task, trained, frozen | frozen_models, batch)
    work = {"tokens": batch["lengths"].sum(), FLOP_COUNTS: flops}
    return *_gradients(config, trained, frozen | frozen_models, batch, scalars), work


def update(
    config: StepConfig, state: State, gradients: Params, terms: dict[str, Term], scalars: StepScalars
) -> tuple[State, dict[str, Any]]:
    """A step whose loss or gradient is not finite leaves the state as it was; its metrics show it."""
    trained, frozen = config.split(state["params"])
    squares, clip = _squares(gradients), config.optimizer.clip
    loss, norm = weighted_loss(terms), jnp.sqrt(sum(squares.values()))
    if clip:
        gradients = optax.tree.scale(clip / jnp.maximum(norm, clip), gradients)
    optimizer = config.optimizer.build(scalars.lr, scalars.weight_decay)  # type: ignore[arg-type]
    updates, moments = optimizer.update(gradients, state["optimizer"], trained)
    trained = optax.apply_updates(trained, updates := config.optimizer.multiplied(updates))  # type: ignore[arg-type, assignment]
    updated = {"params": _joined(trained, frozen), "optimizer": moments}
    state = optax.tree.where(jnp.isfinite(loss) & jnp.isfinite(norm), updated, state)
    metrics: dict[str, Any] = {name: term.total / term.count for name, term in terms.items()}
    metrics |= {"loss": loss, "gradient_norm": norm}
    watched = {f"the term {name}": term.total for name, term in terms.items() if term.weight}
    watched |= {f"the gradient of {path}": squares[path] for path in in_model_order(squares)}
    metrics[NOT_FINITE] = NotFinite(~jnp.isfinite(jnp.stack(list(watched.values()))), tuple(watched))
    if config.logs_norms:
        metrics |= _norms_by_layer("gradient_norm", squares) | _norms_by_layer("update_norm", _squares(updates))
    return jax.lax.with_sharding_constraint(state, config.shardings(state)), metrics


def _squares(tree: Params) -> dict[str, Array]:
    return {path: jnp.sum(leaf * leaf) for path, leaf in flatten(tree).items()}


def _norms_by_layer(metric: str, squares: dict[str, Array]) -> dict[str, Array]:
    sums: dict[str, Any] = {}
    for path, square in squares.items():
        name = f"{metric}/{path.removeprefix('backbone/').partition('/')[0]}"
        sums[name] = sums.get(name, 0) + square
    return {name: jnp.sqrt(each) for name, each in sums.items()}


def in_model_order(paths: Iterable[str]) -> list[str]:
    """The token embeddings, the backbone's layers by their numbers, and then the heads."""

    def place(path: str) -> tuple[Any, ...]:
        part = {"tokens": 0, "backbone": 1}.get(path.partition("/")[0], 2)
        return part, "final_norm" in path, [int(number) for number in re.findall(r"layer_(\d+)", path)], path

    return sorted(paths, key=place)


def _gradients(
    config: StepConfig, trained: Params, frozen: Params, batch: Batch, scalars: StepScalars
) -> tuple[Params, dict[str, Term]]:
    microbatches, size = batch["tokens"].shape[:2]

    def terms_of(trained: Params, part: Batch, index: Array | int) -> dict[str, Term]:
        randomness = Randomness.for_step(scalars.seed, scalars.step, index * size + jnp.arange(size))  # type: ignore[arg-type]
        return config.network.loss(_joined(trained, frozen), config.task, part, randomness)[1]

    @functools.partial(jax.grad, has_aux=True)
    def gradients_of(trained: Params, part: Batch, index: Array | int, counts: Any) -> tuple[Array, dict[str, Term]]:
        terms = terms_of(trained, part, index)
        return weighted_loss(terms, counts), terms

    if microbatches == 1:
        return gradients_of(trained, jax.tree.map(lambda x: x[0], batch), 0, None)

    # Each part is divided by the counts of the whole batch. Only they are used here, so the model is not run.
    each = (batch, jnp.arange(microbatches))
    counts = jax.lax.map(lambda x: {name: term.count for name, term in terms_of(trained, *x).items()}, each)
    counts = jax.tree.map(jnp.sum, counts)

    def accumulate(total: Params, x: tuple[Batch, Array]) -> tuple[Params, dict[str, Term]]:
        gradients, terms = gradients_of(trained, *x, counts)
        return optax.tree.add(total, gradients), terms

    gradients, terms = jax.lax.scan(accumulate, optax.tree.zeros_like(trained), each)
    return gradients, jax.tree.map(jnp.sum, terms)


def _joined(trained: Params, frozen: Params) -> Params:
    return unflatten(flatten(trained) | flatten(frozen)) if frozen else trained


def validation_step(config: StepConfig, params: Params, batch: Batch, first: Array, step: Array) -> dict[str, Term]:
    """`first` counts the examples in the batches before."""
    numbers = first + jnp.arange(batch["lengths"].size).reshape(batch["lengths"].shape)
    terms = jax.lax.map(
        lambda x: config.network.loss(params, config.task, x[0], for_validation(x[1], step))[1], (batch, numbers)
    )
    return jax.tree.map(jnp.sum, terms)


def initial_state(config: StepConfig, shapes: Shapes, given: Params, seed: Any) -> tuple[State, dict[str, Array]]:
    """Initialises the parameters that `given` lacks. Also returns each loss term's count for an all-zero example."""
    # The mesh and the kernels could not take a single example.
    network = config.network.clone(execution=Execution(query_chunk=0))
    filler = {name: jnp.zeros((1, *shape), dtype) for name, shape, dtype in shapes}
    params = network.initial_params(seed, config.task.loss, filler)
    terms = network.loss(params, config.task, filler, for_validation(jnp.arange(1), jnp.int32(0)))[1]
    frozen_models = [each.part for each in network.auxiliary if each.frozen]
    params = _joined({name: part for name, part in params.items() if name not in frozen_models}, given)
    require_matches("freeze", config.freeze, params)
    require(trained := config.split(params)[0], "Every parameter is frozen; freeze fewer layers.")
    for name in ("lr_multipliers", "weight_decays"):
        require_matches(name, dict(getattr(config.optimizer, name)), trained)
    state = {"params": params, "optimizer": config.optimizer.build(0.0, 0.0).init(trained)}
    return state, {name: term.count for name, term in terms.items()}


class Programs:
    """The functions above, compiled for one configuration."""

    def __init__(self, config: StepConfig) -> None:
        def compiled(function: Any, **options: Any) -> Any:
            def bound(*inputs: Any) -> Any:
                # Round all of it, for the optimiser and for gradients that a user's code defines.
                with jax.default_matmul_precision(config.network.execution.matmul_precision):
                    return function(config, *inputs)

            bound.__name__ = function.__name__  # for profiles
            return jax.jit(bound, **options)

        def sharded_state(config: StepConfig, shapes: Shapes, given: Params, seed: Array) -> Any:
            state, counts = initial_state(config, shapes, given, seed)
            return jax.lax.with_sharding_constraint(state, config.shardings(state)), counts

        self.config = config
        in_place = {"donate_argnums": 0, "compiler_options": step_options(platform_of(config.mesh))}
        self.train_step, self._update = compiled(train_step, **in_place), compiled(update, **in_place)
        self._gradients = compiled(gradients_and_terms)
        self.validation_step = compiled(validation_step)
        self._sharded_state = compiled(sharded_state, static_argnums=0, donate_argnums=1)
        self._abstract = functools.cache(lambda shapes: jax.eval_shape(lambda: initial_state(config, shapes, {}, 0)[0]))

    def compiled_step(self, state: State, frozen_models: Params, batch: Batch, scalars: StepScalars) -> Any:
        """`train_step`, for arguments of these shapes. A lone CPU compiles the update apart, once for all shapes."""
        if platform_of(self.config.mesh) != "cpu" or self.config.mesh.size > 1:
            return self.train_step.lower(state, frozen_models, batch, scalars).compile()
        first = self._gradients.lower(state["params"], frozen_models, batch, scalars).compile()
        second = self._update.lower(state, *first.out_info[:2], scalars).compile()

        def in_two_programs(state: State, frozen_models: Params, batch: Batch, scalars: StepScalars) -> Any:
            gradients, terms, work = first(state["params"], frozen_models, batch, scalars)
            state, metrics = second(state, gradients, terms, scalars)
            return state, metrics | work

        return in_two_programs

    def abstract_state(self, example: Batch) -> State:
        """Shapes and shardings of the parts that the task's loss uses, and of the optimiser state."""
        return self.config.abstract(self._abstract(_shapes(example)))

    def initial_state(self, example: Batch, trained: Params, seed: int) -> State:
        """Created already sharded. A part that is in `trained` must fit exactly; only heads may be absent."""
        wanted = flatten(parts := self.abstract_state(example)["params"])
        strict = [name for name in parts if not name.startswith(AUXILIARY)]  # a loss may use only a part of those
        if trained.keys() & set(strict):
            check_shapes(
                {name: trained[name] for name in strict if name in trained},
                {name: parts[name] for name in strict if name in trained or name in ("tokens", "backbone")},
                "the model",
            )
            for name in sorted(set(strict) - trained.keys() - {"head"}):
                note(
                    f"The model's {name!r} layers were never trained or are not taken over; "
                    "they start from random values."
                )
        given = {
            path: put(np.array(on_host(leaf), wanted[path].dtype), wanted[path].sharding)
            for path, leaf in flatten(trained).items()
            if path in wanted
        }
        state, counts = self._sharded_state(_shapes(example), unflatten(given), np.uint32(seed))
        counted = [name for name, count in on_host(counts).items() if count != 0]
        require(
            not counted,
            f"{type(self.config.task).__name__}.loss counts a row of zeros in {', '.join(counted)}. Such rows fill "
            "incomplete batches: weigh totals and counts by something like `batch['lengths'] > 0`.",
        )
        return state


def programs_for(config: StepConfig) -> Programs:
    """Runs of built-in parts share their programs. A user's code may read anything, so each run traces it again."""
    shared = is_built_in(config.optimizer.kind, config.network.config, config.task)
    return _shared_programs(config) if shared else Programs(config)


_shared_programs = functools.lru_cache(maxsize=128)(Programs)


def _shapes(batch: Batch) -> Shapes:
    return tuple(
        (name, array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype)) for name, array in sorted(batch.items())
    )
