"""Matrix products in mixed precision, and RoPE's waves, in the form that is fast on each platform.

On a CPU, XLA uses the bfloat16 instructions only if the result is float32 and the left operand is contracted along its
last axis. Otherwise it first converts both operands to float32. Accelerators take any form, and get the plain one.
"""

import contextvars
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from gptbert.devices.mesh import platform_of

_for_cpu = contextvars.ContextVar("for_cpu", default=False)


@contextmanager
def traced_for(mesh: Mesh | None) -> Iterator[None]:
    """Several CPU devices stand in for an accelerator, so they get its form."""
    token = _for_cpu.set(platform_of(mesh) == "cpu" and (mesh is None or mesh.size == 1))
    try:
        yield
    finally:
        _for_cpu.reset(token)


def needs_cpu_form(dtype: Any) -> bool:
    return dtype == jnp.bfloat16 and _for_cpu.get()


def cos_and_sin(angles_BT: Array) -> tuple[Array, Array]:
    """A CPU would compute them again for each head that they turn. What a loop returns is stored."""
    if not _for_cpu.get() or angles_BT.shape[1] == 1:
        return jnp.cos(angles_BT), jnp.sin(angles_BT)
    cos, sin = jax.lax.map(lambda is_sine: jax.lax.cond(is_sine, jnp.sin, jnp.cos, angles_BT), jnp.array([False, True]))
    return cos, sin


def product(spec: str, left: Array, right: Array, dtype: Any = None) -> Array:
    """`einsum` in the type of `left`, with a result of `dtype`. Each axis is in exactly two of the three arrays."""
    if needs_cpu_form(left.dtype):
        return _differentiable(spec, left, right).astype(dtype or left.dtype)
    return jnp.einsum(spec, left, right.astype(left.dtype), preferred_element_type=dtype)


def cpu_product(spec: str, left: Array, right: Array) -> Array:
    """Of the operands rounded to bfloat16, in float32."""
    left_axes, right_axes, axes = _axes(spec)
    batch = [axis for axis in axes if axis in left_axes and axis in right_axes]
    summed = [axis for axis in left_axes if axis not in axes]
    rows, columns = ([axis for axis in own if axis not in batch + summed] for own in (left_axes, right_axes))
    sizes = dict(zip(left_axes + right_axes, left.shape + right.shape, strict=True))

    def matrices(x: Array, own: str, first: list[str], last: list[str]) -> Array:
        order = [own.index(axis) for axis in batch + first + last]
        shape = [sizes[axis] for axis in batch] + [math.prod(sizes[axis] for axis in part) for part in (first, last)]
        x = x.astype(jnp.bfloat16).transpose(order)
        # XLA folds a transposition into the product or into a layout, unless the array is flat at a barrier.
        # Attention's heads arrive transposed.
        return (x if order == sorted(order) and not batch else jax.lax.optimization_barrier(x.ravel())).reshape(shape)

    summed_last = right_axes[-1] in summed  # the right operand is fast either way round
    left = matrices(left, left_axes, rows, summed)
    right = matrices(right, right_axes, *((columns, summed) if summed_last else (summed, columns)))
    leading = tuple(range(len(batch)))
    numbers = ((len(batch) + 1,), (len(batch) + summed_last,)), (leading, leading)
    found = jax.lax.dot_general(left, right, numbers, preferred_element_type=jnp.float32)
    if batch:  # XLA would also fold a transposition of the result, by swapping the operands
        found = jax.lax.optimization_barrier(found.ravel())
    order = batch + rows + columns
    return found.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in axes])


def _axes(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")


def _backward(spec: str, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (left, right), (left_axes, right_axes, axes) = operands, _axes(spec)
    return (
        cpu_product(f"{axes},{right_axes}->{left_axes}", gradient, right).astype(left.dtype),
        cpu_product(f"{left_axes},{axes}->{right_axes}", left, gradient).astype(right.dtype),
    )


_differentiable = jax.custom_vjp(cpu_product, nondiff_argnums=(0,))
_differentiable.defvjp(lambda spec, *operands: (cpu_product(spec, *operands), operands), _backward)
