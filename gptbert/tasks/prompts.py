"""A prompt and its answer as tokens, for prompting and for fine-tuning alike."""

import re
from typing import NamedTuple

import numpy as np

from gptbert.errors import require
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.words import UNSPACED


class Request(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...]
    truncated: bool = False


def spaced(prompt: str, answer: str) -> str:
    """The answer as it follows the prompt: after a space, unless one is there, it is a stop, or the script has none."""
    join = prompt[-1:] + answer[:1]
    if not prompt or re.search(r"\s|[\u3000-\u303f\uff00-\uff65]", join) or UNSPACED.match(prompt[-1]):
        return answer
    return answer if re.match(r"[.,;:!?](?!\w)", answer) else " " + answer


def encode_pair(
    tokenizer: Tokenizer,
    context: str,
    continuation: str = "",
    room: int | None = None,
    cut: int = 0,
    opened: bool = True,
) -> Request:
    """The two are tokenised as one text, and a token that spans the join goes to the continuation.

    Past `room` tokens, the context loses those before character `cut`, and then its first.
    If `opened`, an empty context is the end token, which also opens a document.
    """
    ids, offsets, _ = tokenizer.encode_flat([context + continuation])
    beyond = np.flatnonzero((offsets[:, 1] > len(context)) | (offsets[:, 0] >= len(context)))
    join = beyond[0] if continuation and len(beyond) else len(ids)
    if join == 0 and opened:
        require("end" in tokenizer.specials, "This model has no token that opens a text; give it a context.")
    before, after = ids[:join].tolist() or [tokenizer.special("end") for _ in range(opened)], tuple(ids[join:].tolist())
    if room is None or (over := len(before) + len(after) - room) <= 0:
        return Request(tuple(before), after)
    require(over < len(before), f"{continuation!r:.50} leaves no room for its context in {room:,} tokens; shorten it.")
    stop = min(int(np.sum(offsets[:join, 1] <= cut)), len(before)) if cut else 0
    del before[max(0, stop - over) : stop]
    return Request(tuple(before[len(after) - room :]), after, True)
