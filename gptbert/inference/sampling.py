"""How the next token is chosen."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from gptbert.errors import require
from gptbert.settings import check_fields, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int = setting(
        32, "The maximum number of tokens to generate. Generation also stops at the end token.", low=1
    )
    temperature: float | None = setting(
        None, "The sampling temperature. 0 is greedy decoding, and the default is 1.", low=0
    )
    top_k: int | None = setting(None, "Top-k sampling: sample from this many of the most likely tokens.", low=1)
    top_p: float | None = setting(
        None, "Nucleus sampling, after top-k: keep the most likely tokens up to this total probability.", low=0, high=1
    )
    beams: int = setting(1, "The number of beams. A value above 1 uses beam search instead of sampling.", low=1)
    length_penalty: float | None = setting(
        None, "A beam's log-probability is divided by its length to this power. The default is 1."
    )
    stop: tuple[str, ...] = setting((), "Stop strings. The generated text ends before the first one that appears.")
    seed: int = setting(0, "The random seed for sampling.", low=0, high=2**32 - 1)

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        check_fields(self)
        require(all(self.stop), "A stop string is empty; leave it out.")
        require(self.beams > 1 or self.length_penalty is None, "length_penalty needs beams above 1; leave it out.")
        require(self.beams == 1 or not self.temperature, "Beam search does not sample; leave temperature out.")
        require(
            self.resolved_temperature or (self.top_k is None and self.top_p is None),
            "top_k and top_p have no effect on greedy or beam search; leave them out.",
        )

    @property
    def resolved_temperature(self) -> float:
        return float(self.beams == 1) if self.temperature is None else self.temperature


@jax.jit
def choose(
    logits_BV: Array, temperature: Array, top_k: Array | None, top_p: Array | None, keys_B2: Array, step: Array
) -> Array:
    """Temperature first, then top-k, then the nucleus of what is left. None filters nothing."""

    def sample() -> Array:
        scaled_BV = (logits_BV - logits_BV.max(axis=-1, keepdims=True)) / temperature
        if top_k is not None:
            scaled_BV = _likeliest_until(scaled_BV, jnp.ones_like(scaled_BV), top_k)
        if top_p is not None:
            scaled_BV = _likeliest_until(scaled_BV, jax.nn.softmax(scaled_BV), top_p)
        keys_B = jax.vmap(jax.random.fold_in, (0, None))(jax.random.wrap_key_data(keys_B2, impl="threefry2x32"), step)
        return jax.vmap(jax.random.categorical)(keys_B, scaled_BV)

    return jax.lax.cond(temperature > 0, sample, lambda: logits_BV.argmax(axis=-1))


def _likeliest_until(scaled_BV: Array, weights_BV: Array, budget: Array) -> Array:
    """Keeps the likeliest tokens until their weights reach the budget, and at least one. Of equals, the lower id wins.

    It searches for a threshold, bit by bit, since a TPU is very slow to sort or scatter over a vocabulary.
    """
    ranks_BV = jax.lax.bitcast_convert_type(jnp.abs(scaled_BV), jnp.int32)  # logits are at most 0, so the best is 0
    budget = jnp.maximum(budget, 1e-30)

    def weight_before(rank_B1: Array) -> Array:
        return jnp.where(ranks_BV < rank_B1, weights_BV, 0).sum(axis=-1, keepdims=True)

    def try_bit(bit: Array, rank_B1: Array) -> Array:
        higher_B1 = rank_B1 | (2**30 >> bit)
        return jnp.where(weight_before(higher_B1) < budget, higher_B1, rank_B1)

    last_B1 = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(ranks_BV[:, :1]))
    tied_BV = jnp.where(ranks_BV == last_B1, weights_BV, 0)
    in_budget_BV = weight_before(last_B1) + (jnp.cumsum(tied_BV, axis=-1) - tied_BV) < budget
    return jnp.where((ranks_BV < last_B1) | ((ranks_BV == last_B1) & in_budget_BV), scaled_BV, -jnp.inf)
