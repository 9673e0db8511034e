"""How the next token is chosen."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from gptbert.errors import require
from gptbert.settings import check_fields, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int = setting(32, "A continuation also ends at the end token.", low=1)
    temperature: float | None = setting(None, "0 is greedy; by default 1.", low=0)
    top_k: int | None = setting(None, "Sample among this many of the likeliest tokens.", low=1)
    top_p: float | None = setting(None, "Then among the fewest that hold this much probability.", low=0, high=1)
    beams: int = setting(1, "Above 1, search with this many beams and do not sample.", low=1)
    length_penalty: float | None = setting(None, "A beam's log-probability is divided by length to this power; 1.")
    stop: tuple[str, ...] = setting((), "A continuation ends before the first of these strings.")
    seed: int = setting(0, "Decides the samples.", low=0, high=2**32 - 1)

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        check_fields(self)
        require(all(self.stop), "A stop string is empty; leave it out.")
        require(self.beams > 1 or self.length_penalty is None, "length_penalty needs beams above 1; leave it out.")
        require(self.beams == 1 or not self.temperature, "Beam search does not sample; leave temperature out.")
        require(
            self.heat or (self.top_k is None and self.top_p is None),
            "top_k and top_p have no effect on greedy or beam search; leave them out.",
        )

    @property
    def heat(self) -> float:
        return float(self.beams == 1) if self.temperature is None else self.temperature


@functools.partial(jax.jit, static_argnums=0)
def choose(candidates: int | None, logits_BV: Array, heat: Array, top_p: Array, keys_B2: Array, step: Array) -> Array:
    """Temperature first, then the likeliest `candidates`, then the nucleus of what is left. None filters nothing."""

    def sample() -> Array:
        scaled_BV = (logits_BV - logits_BV.max(axis=-1, keepdims=True)) / heat
        if candidates is not None:
            best_BK, ids_BK = jax.lax.top_k(scaled_BV, candidates)
            shares_BK = jax.nn.softmax(best_BK)
            kept_BK = (jnp.cumsum(shares_BK, axis=-1) - shares_BK < top_p).at[:, 0].set(True) | (top_p >= 1)
            rows_B1 = jnp.arange(len(logits_BV))[:, None]
            scaled_BV = (
                jnp.full_like(scaled_BV, -jnp.inf).at[rows_B1, ids_BK].set(jnp.where(kept_BK, best_BK, -jnp.inf))
            )
        keys_B = jax.vmap(jax.random.fold_in, (0, None))(jax.random.wrap_key_data(keys_B2, impl="threefry2x32"), step)
        return jax.vmap(jax.random.categorical)(keys_B, scaled_BV)

    return jax.lax.cond(heat > 0, sample, lambda: logits_BV.argmax(axis=-1))
