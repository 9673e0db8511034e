"""Continuing prompts, with a key-value cache."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.errors import require
from gptbert.nn.network import Network
from gptbert.store.weights import Params
from gptbert.tasks.formats import padded_length
from gptbert.tasks.parts import ModelParts


@functools.partial(jax.jit, static_argnums=(0, 1))
def _continue(
    network: Network,
    known: int,
    params: Params,
    tokens_BT: Array,
    lengths_B: Array,
    steps: Array,
    heat: Array,
    seed: Array,
) -> Array:
    """Writes `steps` tokens after each row's prompt, choosing among the first `known` ids."""
    rows_B = jnp.arange(len(tokens_BT))

    def advance(cache: Any, tokens_BQ: Array, positions_BQ: Array, read_B: Array) -> tuple[Array, Any]:
        def last_logits(network: Network) -> Array:
            return network.logits(network(tokens_BQ, positions_BT=positions_BQ)[rows_B, read_B])

        with jax.default_matmul_precision(network.execution.matmul_precision):
            return network.apply({"params": params, **cache}, method=last_logits, mutable="cache")  # type: ignore

    def write_next(step: Array, carry: Any) -> Any:
        tokens_BT, (logits_BV, cache) = carry
        keys_B = jax.vmap(lambda row: jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), step))(rows_B)
        gumbel_BV = jax.vmap(lambda key: jax.random.gumbel(key, (known,)))(keys_B)
        next_B, at_B = jnp.argmax(logits_BV[:, :known] + heat * gumbel_BV, axis=-1), lengths_B + step
        return tokens_BT.at[rows_B, at_B].set(next_B), advance(cache, next_B[:, None], at_B[:, None], 0 * rows_B)

    prefilled = advance({}, tokens_BT, jnp.arange(tokens_BT.shape[1])[None], lengths_B - 1)
    return jax.lax.fori_loop(0, steps, write_next, (tokens_BT, prefilled))[0]


def generate(
    model: ModelParts, prompts: Sequence[str], max_new_tokens: int, temperature: float, seed: int
) -> list[str]:
    config, tokenizer = model.config, model.tokenizer
    require(config.attention == "causal", f"Generating needs causal attention, and this model's is {config.attention}.")
    require(
        config.backbone is None, "Generating needs the built-in backbone's key-value cache; plug in a block instead."
    )
    require(max_new_tokens >= 1 and temperature >= 0, "max_new_tokens must be at least 1, and temperature at least 0.")
    require(0 <= seed < 2**32, f"seed is {seed}; it must be from 0 to {2**32 - 1}.")
    model.require_output_layer()
    end = tokenizer.special("end")
    prompt_ids = [tokenizer.encode(prompt) or [end] for prompt in prompts]  # an end token also opens a document
    lengths_B = np.array([len(ids) for ids in prompt_ids])
    needed = int(lengths_B.max()) + max_new_tokens
    require(
        needed <= config.context,
        f"The prompt and the new tokens make {needed}, over the context of {config.context}; ask for fewer.",
    )
    tokens_BT = np.stack([np.pad(ids, (0, padded_length(needed, config.context) - len(ids))) for ids in prompt_ids])
    knobs = (np.int32(max_new_tokens), np.float32(temperature), np.uint32(seed))
    tokens_BT = np.asarray(_continue(model.network(), len(tokenizer), model.params, tokens_BT, lengths_B, *knobs))
    texts = []
    for ids, row in zip(prompt_ids, tokens_BT.tolist(), strict=True):
        new = [*row[len(ids) : len(ids) + max_new_tokens], end]
        before, whole = tokenizer.decode(ids), tokenizer.decode(ids + new[: new.index(end)])
        texts.append(whole[len(before) :])  # decoded together, since a token's spacing depends on the one before
    return texts
