"""Masked language model (MLM) predictions: filling masks, and pseudo-log-likelihoods."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.errors import require
from gptbert.inference.caching import Ids
from gptbert.inference.runner import Runner
from gptbert.inference.scoring import Likelihood, judge
from gptbert.nn.network import Network
from gptbert.tasks.base import Batch, Row
from gptbert.tasks.batching import power_of_two
from gptbert.tasks.formats import frame_of
from gptbert.tasks.objectives.masked import predicting_states
from gptbert.tasks.parts import ModelParts, require_fits, require_output_layer
from gptbert.tasks.prompts import for_prompts
from gptbert.text.tokenizer import mask_takes_space, matching


@dataclasses.dataclass(frozen=True)
class _Guesser:
    known: int
    mask: int
    top_k: int = 0

    def likeliest(self, network: Network, batch: Batch) -> tuple[Array, Array]:
        states_BPD = predicting_states(network.config, network(batch["tokens"], batch["lengths"]), batch["masks"])
        return jax.lax.top_k(jax.nn.softmax(network.logits(states_BPD)[..., : self.known]), self.top_k)  # type: ignore[return-value]

    def hiding_one(self, network: Network, batch: Batch) -> tuple[Array, Array]:
        tokens_BT, hidden = batch["tokens"], (jnp.arange(len(batch["tokens"])), batch["hidden"])
        states_BTD = network(tokens_BT.at[hidden].set(self.mask), batch["lengths"])
        states_B1D = predicting_states(network.config, states_BTD, batch["hidden"][:, None])
        return judge(network, states_B1D[:, 0], tokens_BT[hidden], self.known)


def _arrays(model: ModelParts, ids: Sequence[int]) -> dict[str, Any]:
    frame = frame_of(model.tokenizer, model.config)
    require(
        frame.opening or not model.config.masks_from_previous,
        "This model predicts from the position before, and no token opens its texts; use with_config(family='bert').",
    )
    tokens_T = np.array([*frame.opening, *ids, *frame.closing], np.int32)
    require_fits(model, len(tokens_T))
    return {"tokens": tokens_T, "lengths": np.int32(len(tokens_T))}


def fill_mask(runner: Runner, texts: Sequence[str], top_k: int, special_tokens: bool | None) -> list[Any]:
    model, tokenizer = runner.model, runner.model.tokenizer
    require(model.config.attention == "bidirectional", "Filling masks needs a bidirectional model; use generate.")
    require(1 <= top_k <= len(tokenizer), f"top_k is {top_k}; it must be from 1 to {len(tokenizer)}.")
    require_output_layer(model)
    (spelling,), mask = tokenizer.tokens([tokenizer.special("mask")]), tokenizer.special("mask")
    space = " ?" * mask_takes_space(tokenizer)
    split = [re.split(rf"{space}(?:\[MASK\]|{re.escape(spelling)})", text) for text in texts]
    reader = for_prompts(tokenizer, itertools.chain(*split), special_tokens)
    reader = reader if special_tokens else matching(tokenizer, frozenset([mask]))
    encoded = []
    for parts in split:
        ids = reader.encode(spelling.join(parts))
        # SentencePiece may put a space before a text, and that too belongs to the hidden token.
        encoded.append(_arrays(model, ids[ids.index(mask) :] if len(parts) > 1 and not parts[0] else ids))
    places = [np.flatnonzero(arrays["tokens"] == mask) for arrays in encoded]
    for text, at in zip(texts, places, strict=True):
        require(len(at), f"There is no [MASK] in {text!r:.60}; write it where a token is to be predicted.")
    most = power_of_two(max(map(len, places)))
    rows = [
        Row(arrays, fixed={"masks": np.pad(at, (0, most - len(at)))})
        for arrays, at in zip(encoded, places, strict=True)
    ]
    return [
        [
            [
                {"token": text.strip() or text, "id": int(i), "probability": float(share)}
                for share, i in zip(*pair, strict=True)
                for text in [tokenizer.decode([i])]
            ]
            for pair in zip(shares_PK[: len(at)], ids_PK, strict=False)
        ]
        for (shares_PK, ids_PK), at in zip(
            runner.outputs(_Guesser(len(tokenizer), mask, top_k).likeliest, rows), places, strict=True
        )
    ]


def pseudo_likelihoods(runner: Runner, requests: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
    """Each token of a continuation is hidden in turn, with all the others in view (Salazar et al. 2020)."""
    model, rows = runner.model, []
    require(model.config.attends, "This model reads both ways and was not trained on masks, so it gives text no score.")
    require_output_layer(model)
    start = len(frame_of(model.tokenizer, model.config).opening)
    for context, continuation in requests:
        arrays = _arrays(model, context + continuation)
        rows += [Row(arrays | {"hidden": np.int32(start + len(context) + at)}) for at in range(len(continuation))]
    found = runner.outputs(_Guesser(len(model.tokenizer), model.tokenizer.special("mask")).hiding_one, rows)
    cuts = np.cumsum([len(continuation) for _, continuation in requests])[:-1]
    return list(map(Likelihood, *(np.split(np.array(part), cuts) for part in zip(*found, strict=True))))
