"""The state that a run starts from, created already sharded."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.console import note
from gptbert.devices.sharding import put, state_shardings
from gptbert.errors import require
from gptbert.nn.network import Network
from gptbert.nn.randomness import for_validation
from gptbert.store.weights import Params, check_shapes, on_host
from gptbert.tasks.base import Batch, Task
from gptbert.train.step import StepConfig, State

Shapes = tuple[tuple[str, tuple[int, ...], Any], ...]  # of a batch's rows, in a form that can be hashed


def row_shapes(batch: Batch) -> Shapes:
    return tuple((name, array.shape[1:], array.dtype) for name, array in sorted(batch.items()))


def _plain(program: StepConfig) -> Network:
    """Without the mesh and the kernels, which could not take a single row."""
    return Network(
        program.network.config,
        program.network.head,
        spellings=program.network.spellings,
        auxiliary=program.network.auxiliary,
    )


def _fresh_params(program: StepConfig, shapes: Shapes, seed: Any) -> Params:
    return _plain(program).initial_params(seed, program.task.loss, _filler(shapes))


def _trained(program: StepConfig, params: Params) -> Params:
    frozen = [each.part for each in program.network.auxiliary if each.frozen]
    return {name: part for name, part in params.items() if name not in frozen}


def _filler(shapes: Shapes) -> Batch:
    return {name: jnp.zeros((1, *shape), dtype) for name, shape, dtype in shapes}


@functools.lru_cache(maxsize=32)
def abstract_state(program: StepConfig, shapes: Shapes) -> State:
    """Shapes and shardings of the parts that the task's loss uses, and of the trained ones' moments."""
    params = jax.eval_shape(lambda: _trained(program, _fresh_params(program, shapes, 0)))
    require(trained := program.split(params)[0], "Every parameter is frozen; freeze fewer layers.")
    state = {"params": params, "optimizer": jax.eval_shape(program.optimizer.build(0.0, 0.0).init, trained)}
    return with_shardings(state, program)


def with_shardings(tree: Any, program: StepConfig) -> Any:
    def placed(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(placed, tree, state_shardings(tree, program.mesh))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _complete(program: StepConfig, shapes: Shapes, given: Params, seed: jax.Array) -> tuple[State, dict[str, jax.Array]]:
    params = _fresh_params(program, shapes, seed) | given
    terms = _plain(program).loss(params, program.task, _filler(shapes), for_validation(jnp.arange(1), jnp.int32(0)))[1]
    params = _trained(program, params)
    state = {"params": params, "optimizer": program.optimizer.build(0.0, 0.0).init(program.split(params)[0])}
    counts = {name: term.count for name, term in terms.items()}
    return jax.lax.with_sharding_constraint(state, state_shardings(state, program.mesh)), counts


def initial_state(program: StepConfig, shapes: Shapes, trained: Params, seed: int) -> State:
    """Takes what it can from `trained`. A part that is there must fit exactly; only heads may be absent."""
    wanted = abstract_state(program, shapes)["params"]
    fresh = wanted.keys() - trained.keys()
    if trained:
        check_shapes(
            {name: part for name, part in trained.items() if name in wanted},
            {name: part for name, part in wanted.items() if name in trained or name in ("tokens", "backbone")},
            "the model",
        )
        for name in sorted(fresh - {"head"}):
            note(
                f"The model's {name!r} layers were never trained or are not taken over; they start from random values."
            )
    given = {
        name: jax.tree.map(
            lambda leaf, want: put(np.array(on_host(leaf), want.dtype), want.sharding), trained[name], part
        )
        for name, part in wanted.items()
        if name not in fresh
    }
    state, filler_counts = _complete(program, shapes, given, np.uint32(seed))
    _check_filler(program.task, on_host(filler_counts))
    return state


def _check_filler(task: Task, counts: dict[str, Any]) -> None:
    counted = [name for name, count in counts.items() if count != 0]
    require(
        not counted,
        f"{type(task).__name__}.loss counts a row of zeros in {', '.join(counted)}. Such rows fill incomplete batches: "
        "weigh totals and counts by something like `batch['lengths'] > 0`.",
    )
