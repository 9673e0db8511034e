"""Keeping float32 products exact in a gradient that has its own rule."""

from collections.abc import Callable
from typing import Any

import jax


def in_both_passes(precision: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of arrays that holds a `custom_vjp`.

    JAX traces such a rule late, when `default_matmul_precision` round the forward pass has already ended.
    """
    if precision == "default":
        return function

    def forward(*inputs: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return jax.vjp(function, *inputs)

    def backward(pull_back: Any, upstream: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return pull_back(upstream)

    wrapped = jax.custom_vjp(lambda *inputs: function(*inputs))
    wrapped.defvjp(forward, backward)
    return wrapped
