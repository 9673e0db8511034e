"""Dense layers, norms and initial values, as a configuration asks for them."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.nn.config import Config
from gptbert.nn.products import cos_and_sin, needs_cpu_form, product


def initializer(config: Config, scale: float = 1.0) -> Callable[..., Array]:
    draw = nn.initializers.truncated_normal if config.init_truncated else nn.initializers.normal
    return draw(config.init_std * scale)


def position_initializer(config: Config) -> Callable[..., Array]:
    def sinusoids(key: Array, shape: tuple[int, int], dtype: Any = jnp.float32) -> Array:
        angles_TF = _angles(jnp.arange(shape[0]), (shape[1] + 1) // 2, 10_000.0)
        waves_TD = jnp.concatenate([jnp.sin(angles_TF), jnp.cos(angles_TF)], axis=-1)[:, : shape[1]]
        return (waves_TD * config.init_std * 2**0.5).astype(dtype)  # as large as a token's embedding

    if config.init_positions == "sinusoid":
        return sinusoids
    return initializer(config, 0.5 if config.init_positions == "half" else 1.0)


def dense(config: Config, x: Array, features: int, name: str, *, residual: bool = False) -> Array:
    """Float32 weights, computed in the type of `x`. A `residual` layer writes into the residual stream."""
    scale = (2 * config.layers) ** -0.5 if residual and config.init_depth_scaled else 1.0
    typed: dict[str, Any] = {"dtype": x.dtype}
    if needs_cpu_form(x.dtype):
        typed = {"promote_dtype": lambda *arrays, dtype: arrays, "dot_general": _cpu_dot}
    layer = nn.Dense(features, config.bias, kernel_init=initializer(config, scale), name=name, **typed)
    # A plain matrix, to leave a GPU free to add the bias inside the product.
    return layer(x.reshape(-1, x.shape[-1])).astype(x.dtype).reshape(*x.shape[:-1], features)


def _cpu_dot(x_ND: Array, kernel_DF: Array, *_: Any, **__: Any) -> Array:
    return product("nd,df->nf", x_ND, kernel_DF, jnp.float32)


def norm(config: Config, x: Array, name: str) -> Array:
    """Flax takes the statistics in float32, whatever the type of `x`."""
    if config.norm == "rms":
        return nn.RMSNorm(config.norm_eps, dtype=x.dtype, name=name)(x)
    # The one-pass variance cancels badly on the outlying features of trained models; bfloat16 hides that anyway.
    one_pass = x.dtype != jnp.float32
    return nn.LayerNorm(config.norm_eps, x.dtype, use_bias=config.bias, use_fast_variance=one_pass, name=name)(x)


def activate(activation: str, x: Array) -> Array:
    plain = {"silu": jax.nn.silu, "swiglu": jax.nn.silu, "relu": jax.nn.relu, "tanh": jnp.tanh}
    return plain[activation](x) if activation in plain else _gelu(activation, x)


# Computed again in the backward pass, so that its float32 intermediates are not stored.
@functools.partial(jax.checkpoint, static_argnums=0)
def _gelu(activation: str, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    if activation == "gelu-tanh":
        return jax.nn.gelu(wide, approximate=True).astype(x.dtype)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)  # erf is cheaper than JAX's erfc


def rotate(x_BTHE: Array, positions_BT: Array, base: float, size: int | None = None) -> Array:
    """RoPE (Su et al. 2021), pairing feature i with feature i + E/2. With `size`, only that many features turn."""
    if size and size < x_BTHE.shape[-1]:
        return jnp.concatenate([rotate(x_BTHE[..., :size], positions_BT, base), x_BTHE[..., size:]], axis=-1)
    cos, sin = cos_and_sin(_angles(positions_BT, x_BTHE.shape[-1] // 2, base)[:, :, None])
    first, second = jnp.split(x_BTHE, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTHE.dtype)


def _angles(positions: Array, frequencies: int, base: float) -> Array:
    return positions[..., None] * base ** (-jnp.arange(frequencies) / frequencies)
