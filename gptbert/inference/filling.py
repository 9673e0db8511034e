"""Filling in masks."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.errors import require
from gptbert.nn.network import Network
from gptbert.store.weights import Params
from gptbert.tasks.formats import padded_length
from gptbert.tasks.parts import ModelParts


@functools.partial(jax.jit, static_argnums=0)
def _probabilities(network: Network, params: Params, tokens_T: Any, length: Any, masks_P: Any) -> jax.Array:
    def at_masks(network: Network) -> jax.Array:
        return jax.nn.softmax(network.logits(network(tokens_T[None], jnp.array([length]))[0, masks_P]))

    return network.run(params, at_masks)


def fill_mask(model: ModelParts, texts: Sequence[str], top_k: int) -> list[list[list[dict[str, Any]]]]:
    tokenizer, context = model.tokenizer, model.config.context
    require(model.config.attention == "bidirectional", "Filling masks needs a bidirectional model; use generate.")
    require(1 <= top_k <= len(tokenizer), f"top_k is {top_k}; it must be from 1 to {len(tokenizer)}.")
    model.require_output_layer()
    mask, predictions = tokenizer.special("mask"), []
    for text in texts:
        # The space goes with the mask, since in BPE and SentencePiece it is part of the hidden token.
        parts = re.split(rf" ?(?:\[MASK\]|{re.escape(tokenizer.tokens([mask])[0])})", text)
        require(len(parts) > 1, f"There is no [MASK] in {text!r:.60}; write it where a token is to be guessed.")
        ids = [tokenizer.special("cls"), *(i for part in parts for i in [*tokenizer.encode(part), mask])]
        ids[-1] = tokenizer.special("end")
        require(
            len(ids) <= context, f"A text of {len(ids)} tokens is longer than the context of {context}; shorten it."
        )
        tokens_T = np.pad(ids, (0, padded_length(len(ids), context) - len(ids)))
        found_PV = np.asarray(
            _probabilities(model.network(), model.params, tokens_T, len(ids), np.flatnonzero(np.equal(ids, mask)))
        )
        predictions.append(
            [
                [{"token": tokenizer.decode([i]).strip(), "probability": float(found_V[i])} for i in ranked[:top_k]]
                for found_V, ranked in zip(
                    found_PV, np.argsort(-found_PV[:, : len(tokenizer)], kind="stable"), strict=True
                )
            ]
        )
    return predictions
