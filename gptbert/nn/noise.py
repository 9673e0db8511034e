"""Dropout whose bits depend only on the seed, the step, the global row, the layer, the site and the element."""

import zlib

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

_ODD = 0x9E3779B9  # 2**32 / the golden ratio: spreads consecutive counters apart


def _absorb(keys: Array, counter: Array | int) -> Array:
    """MurmurHash3's finaliser. It fuses into the surrounding arithmetic and costs a fraction of Threefry."""
    x = keys ^ ((jnp.asarray(counter, jnp.uint32) + 1) * jnp.uint32(_ODD))
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@flax.struct.dataclass
class Noise:
    """A key for each row. Without keys, as in evaluation, nothing is dropped."""

    keys_B: Array | None = None

    @classmethod
    def for_rows(cls, seed: Array | int, step: Array | int, rows_B: Array) -> "Noise":
        step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        return cls(_absorb(jax.random.bits(step_key, (), jnp.uint32), rows_B))

    def fork(self, label: str | int | Array) -> "Noise":
        if self.keys_B is None:
            return self
        return Noise(_absorb(self.keys_B, jnp.uint32(zlib.crc32(label.encode())) if isinstance(label, str) else label))

    def dropout(self, x: Array, rate: float, site: str, *, queries_Q: Array | None = None) -> Array:
        """`x` has rows first. Each axis is counted on its own, so padding does not move anyone's bits.

        If `x` is a chunk of an attention matrix, [B, H, Q, K], then `queries_Q` says which queries it holds.
        """
        bits = self.fork(site).keys_B
        if bits is None or rate == 0:
            return x
        if x.shape[0] != len(bits):  # several sequences to an example, such as a choice's candidates
            bits = _absorb(bits[:, None], jnp.arange(x.shape[0] // len(bits))).reshape(-1)
        for axis, size in enumerate(x.shape[1:], 1):
            bits = _absorb(bits[..., None], queries_Q if axis == 2 and queries_Q is not None else jnp.arange(size))
        return jnp.where(bits >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
