"""Counting the floating-point operations (FLOPs) of a training step, in the traced loss of one example.

The count is of model FLOPs. Each matrix product or convolution that the loss needs is counted once, and once more for
each operand that gets a gradient. Padding does not count: a product is charged for each real token, attention for
each query and each key that it may see, and the output layer for each predicted token. Recomputation, the optimiser
and document boundaries inside a sequence are ignored. So the count does not depend on how the step is computed.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from gptbert.nn.config import Execution
from gptbert.nn.context import Context
from gptbert.nn.network import Network
from gptbert.nn.randomness import for_validation
from gptbert.nn.transformer import Attention
from gptbert.store.weights import Params, flatten, unflatten
from gptbert.tasks.base import Batch, Task
from gptbert.tasks.supervised.with_head import TaskWithHead

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_OPAQUE = ("pallas_call", "ffi_call", "dot_product_attention")  # kernels, whose products cannot be seen


@flax.struct.dataclass
class Flops:
    """The step returns small integers, whose sums over devices are exact. The host multiplies, without overflow."""

    counts: Array  # how many sequences have each length, then how many targets are scored
    costs: tuple[int, ...] = flax.struct.field(pytree_node=False)

    def total(self) -> int:
        return sum(int(self.counts[index]) * self.costs[index] for index in np.flatnonzero(self.counts))


def count_flops(network: Network, task: Task, trained: Params, frozen: Params, batch: Batch) -> Flops | None:
    """For use inside the step, on [micro-batch, example, ...]. None if the program does not show all its work."""
    if "features" in batch and isinstance(task, TaskWithHead):  # the backbone has run before
        return None
    example = jax.eval_shape(lambda batch: {name: array[0, :1] for name, array in batch.items()}, batch)
    if (products := _products(network, task, trained, frozen, example)) is None:
        return None
    sequences, length = math.prod(batch["tokens"].shape[2:-1]), batch["tokens"].shape[-1]
    lengths = batch["sequence_lengths" if "sequence_lengths" in batch else "lengths"]
    lengths = lengths.reshape(*lengths.shape[:2], -1)
    if lengths.shape[-1] != sequences:  # only their sum is known
        lengths = (lengths.sum(axis=-1, keepdims=True) + jnp.arange(sequences)) // sequences
    histogram = (lengths[..., None] == jnp.arange(length + 1)).sum(axis=(0, 1, 2))
    has_targets = {"targets", "scored"} <= batch.keys() and not getattr(task, "lm_weight", 0)
    scored = batch["scored"] > 0 if has_targets else jnp.zeros((1, 1, 0), int)
    costs = _costs(products, sequences, length, math.prod(scored.shape[2:]))
    return Flops(jnp.append(histogram, scored.sum()), costs)


class _Product(NamedTuple):
    flops: int
    rows: int  # how many vectors of the example it multiplies
    pairs: tuple[int, ...]  # of two activations: the sizes of its axes, among which attention has two of positions
    scope: str


def _costs(products: list[_Product], sequences: int, length: int, targets: int) -> tuple[int, ...]:
    """Of a sequence of each length, and then of a scored target. `targets` is an example's room for those."""
    lengths = np.arange(length + 1, dtype=object)
    costs, of_target = 0 * lengths, 0
    for flops, rows, pairs, scope in products:
        attends = pairs and ("<attention>" in scope or pairs.count(length) > 1)
        if "<output>" in scope and rows == targets:
            of_target += flops // rows
        elif attends and (reach := re.findall(r"<reach (\w+) (\w+)>", scope)):
            costs += flops // (sequences * length**2) * _visible_pairs(length, *reach[-1])
        else:  # it takes every position, or all but one as a shifted loss does, or else has no padding to leave out
            taken = next((n for n in (length, length - 1) if n and rows % n == 0), 1)
            costs += flops // (sequences * taken) * np.maximum(lengths - (length - taken) if taken > 1 else 1, 0)
    return 0, *costs[1:].tolist(), of_target  # empty sequences only fill the batch


@functools.cache
def _visible_pairs(length: int, *reach: str) -> np.ndarray:
    """In a sequence of each length. A new position sees itself and those to its left, and is seen from there."""
    new = 1 + sum(np.minimum(np.arange(length), length if side == "None" else int(side)) for side in reach)
    return np.append(0, np.cumsum(new)).astype(object)


def _marked(call: Callable[..., Any], args: Any, kwargs: Any, method: Any) -> Any:
    """Names the scopes that `_costs` reads, and takes the plain form where the network has a faster one."""
    if isinstance(network := method.module, Network):
        if method.method_name == "token_losses":
            call = functools.partial(_plain_token_losses, network)
        if method.method_name == "logits":
            call = jax.named_scope("<output>")(call)
        kwargs.pop("for_summary", None)
    if isinstance(method.module, Attention):
        call = jax.named_scope("<attention>")(call)
    for context in (each for each in (*args, *kwargs.values()) if isinstance(each, Context)):
        call = jax.named_scope("<reach {} {}>".format(*context.visible.reach()))(call)
    return call(*args, **kwargs)


def _plain_token_losses(network: Network, states_BTD: Array, targets_BT: Array, weights_BT: Array) -> Any:
    losses_BT = optax.softmax_cross_entropy_with_integer_labels(network.logits(states_BTD), targets_BT)
    return (losses_BT * weights_BT).sum(), jax.lax.stop_gradient(losses_BT)


class _Sources(NamedTuple):
    """What a value is computed from, as sets of bits: the trained weights, the batch, and then each product."""

    read: int = 0
    differentiated: int = 0  # those of them that its gradient reaches


_TRAINED, _BATCH = 1, 2


def _union(sources: Iterable[_Sources]) -> _Sources:
    return _Sources(*(functools.reduce(operator.or_, bits) for bits in zip(_Sources(), *sources, strict=True)))


def _products(network: Network, task: Task, trained: Params, frozen: Params, example: Batch) -> list[_Product] | None:
    """Those that the loss needs, each with the FLOPs of both passes."""

    def loss(trained: Params, frozen: Params, example: Batch) -> Any:
        params, randomness = unflatten(flatten(trained) | flatten(frozen)), for_validation(jnp.arange(1), jnp.int32(0))
        with nn.intercept_methods(_marked):
            return network.clone(execution=Execution(query_chunk=0)).loss(params, task, example, randomness)

    inputs, kinds = (trained, frozen, example), (_Sources(_TRAINED, _TRAINED), _Sources(), _Sources(_BATCH))
    sources = [kind for kind, tree in zip(kinds, inputs, strict=True) for _ in jax.tree.leaves(tree)]
    found: list[tuple[_Product | None, int]] = []
    outputs, products = _follow(jax.make_jaxpr(loss)(*inputs).jaxpr, sources, found, 1, ""), []
    needed = _union(outputs).read
    for bit, (product, gradients) in enumerate(found, 2):
        if needed >> bit & 1:
            if product is None:
                return None
            passes = 1 + gradients * (outputs[0].differentiated >> bit & 1)
            products.append(product._replace(flops=product.flops * passes))
    return products


def _follow(jaxpr: Any, inputs: Sequence[_Sources], found: list[Any], trips: int | None, scope: str) -> list[_Sources]:
    """The sources of each output. `found` gains each product, or None, and how many of its operands are trained."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def sources(values: Sequence[Any]) -> list[_Sources]:
        return [_Sources() if isinstance(value, Literal) else known.get(value, _Sources()) for value in values]

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, sources(equation.invars)
        joined, own_scope = _union(given), f"{scope}/{equation.source_info.name_stack}"
        outputs = [joined] * len(equation.outvars)
        # A product of weights alone is made once for a whole batch, like the optimiser's work.
        if name.startswith((*_PRODUCTS, *_OPAQUE)) and joined.read & _BATCH:
            product = _product(equation, given, trips, own_scope) if trips is not None and name in _PRODUCTS else None
            bit = 4 << len(found)
            outputs = [_union([joined, _Sources(bit, bit)])] * len(outputs)
            found.append((product, sum(each.differentiated & _TRAINED for each in given)))
        inner: Any
        for inner in jaxprs_in_params(equation.params):
            if name == "scan":  # an input with an output's shape may be carried, and so depend on all the others
                carried = [value.aval.shape for value in inner.outvars]
                looped = [joined if x.aval.shape in carried else given[i] for i, x in enumerate(inner.invars)]
                outputs = _follow(inner, looped, found, trips and trips * equation.params["length"], own_scope)
                outputs = [_union(outputs)] * len(outputs)
            elif name != "while" and (len(inner.invars), len(inner.outvars)) == (len(given), len(outputs)):
                outputs = _follow(inner, given, found, trips, own_scope)
            else:  # such as a branch, of which it is not known how often it runs
                inside = _follow(inner, [joined] * len(inner.invars), found, None, own_scope)
                outputs = [_union(outputs + inside)] * len(outputs)
        for value, output in zip(equation.outvars, outputs, strict=True):
            has_gradient = name != "stop_gradient" and jnp.issubdtype(getattr(value.aval, "dtype", int), jnp.inexact)
            known[value] = output if has_gradient else _Sources(output.read)
    return sources(jaxpr.outvars)


def _product(equation: Any, given: Sequence[_Sources], trips: int, scope: str) -> _Product:
    (left, right, *_), output = (value.aval for value in equation.invars), equation.outvars[0].aval
    numbers, pairs = equation.params.get("dimension_numbers"), []
    rows = math.prod(output.shape[:-1])
    if equation.primitive.name == "dot_general":
        (summed_left, summed_right), (batch_left, batch_right) = numbers
        summed = math.prod(left.shape[axis] for axis in summed_left)
        rows = (left if given[0].read & _BATCH else right).size // max(1, summed)
        if given[0].read & given[1].read & _BATCH:
            pairs = [*np.delete(left.shape, batch_left), *np.delete(right.shape, batch_right + summed_right)]
    elif equation.primitive.name == "conv_general_dilated":
        summed = right.size // right.shape[numbers.rhs_spec[0]]
    else:  # each row meets one matrix of a stack
        summed = left.shape[-1]
    return _Product(2 * trips * output.size * summed, trips * rows, tuple(pairs), scope)
