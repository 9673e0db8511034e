"""Random numbers that depend only on the seed, the step, the example's place in the batch, the layer, the site and
the element. So dropout is the same on any devices and with any gradient accumulation.
"""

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
class Randomness:
    """One step's random numbers, with a key for each example. Without keys nothing is dropped."""

    keys_B: Array | None = None
    step: Array | None = None
    training: bool = flax.struct.field(pytree_node=False, default=True)  # if not, dropout is off

    @classmethod
    def for_step(cls, seed: Array | int, step: Array | int, examples: int | Array) -> "Randomness":
        """`examples` is the batch size or, for a part of a batch, their numbers in it."""
        step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        numbers_B = jnp.arange(examples) if isinstance(examples, int) else examples
        return cls(_absorb(jax.random.bits(step_key, (), jnp.uint32), numbers_B), jnp.asarray(step, jnp.int32))

    def fork(self, label: str | int | Array) -> "Randomness":
        """Independent numbers for one layer or one use."""
        if self.keys_B is None:
            return self
        counter = jnp.uint32(zlib.crc32(label.encode())) if isinstance(label, str) else label
        return Randomness(_absorb(self.keys_B, counter), self.step, self.training)

    def dropout(
        self, x: Array, rate: float, site: str, *, queries_Q: Array | None = None, keys_K: Array | None = None
    ) -> Array:
        """`x` has examples first. For a part of an attention matrix, say which queries and keys it holds."""
        if self.keys_B is None or not self.training or rate == 0:
            return x
        bits = _bits(self, x.shape, site, {2: queries_Q, 3: keys_K})
        return jnp.where(bits >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


def for_validation(numbers_B: Array, step: Array | None = None) -> Randomness:
    """No dropout, and the same draws at every validation."""
    return Randomness(_absorb(jnp.uint32(0), numbers_B), step, training=False)


def uniform(randomness: Randomness, shape: tuple[int, ...], site: str) -> Array:
    keyed = for_validation(jnp.zeros(shape[0], jnp.uint32)) if randomness.keys_B is None else randomness
    return ((_bits(keyed, shape, site, {}) >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def _bits(randomness: Randomness, shape: tuple[int, ...], site: str, numbers: dict[int, Array | None]) -> Array:
    """Each axis is counted on its own, so padding does not move anyone's bits."""
    bits = randomness.fork(site).keys_B
    assert bits is not None
    if shape[0] != len(bits):  # several sequences to an example, such as a choice's candidates
        bits = _absorb(bits[:, None], jnp.arange(shape[0] // len(bits))).reshape(-1)
    for axis, size in enumerate(shape[1:], 1):
        bits = _absorb(bits[..., None], jnp.arange(size) if (own := numbers.get(axis)) is None else own)
    return bits
