"""A prompt and its answer as tokens, for prompting and for fine-tuning alike."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gptbert.errors import UsageError, require
from gptbert.text.tokenizer import Tokenizer, document_opening, matching, prompt_opening
from gptbert.text.words import UNSPACED

SPECIAL_TOKENS_HELP = "Whether a prompt that spells a special token, such as <|endoftext|>, means it or its letters."


class Request(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...]
    truncated: bool = False
    partial: bool = False  # the continuation is cut too


def spaced(prompt: str, answer: str) -> str:
    """The answer as it follows the prompt: after a space, unless one is there, it is a stop, or the script has none."""
    join = prompt[-1:] + answer[:1]
    if not prompt or re.search(r"\s|[\u3000-\u303f\uff00-\uff65]", join) or UNSPACED.match(prompt[-1]):
        return answer
    return answer if re.match(r"[.,;:!?](?!\w)", answer) else " " + answer


def spelt_special(tokenizer: Tokenizer, texts: Iterable[str]) -> str | None:
    """A special token that one of the texts spells, if there is one."""
    tokens = sorted(tokenizer.tokens(np.flatnonzero(tokenizer.is_control)), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
    return next((found[0] for found in map(pattern.search, texts) if found), None)


def for_prompts(tokenizer: Tokenizer, prompts: Iterable[str], special_tokens: bool | None) -> Tokenizer:
    """The tokenizer that reads the prompts as the user chose. A prompt that has two readings needs that choice."""
    if special_tokens is None and (token := spelt_special(tokenizer, prompts)):
        raise UsageError(
            f"The prompt spells the special token {token}. Give --special-tokens to read it as that token, or "
            "--no-special-tokens to read its letters. In Python: special_tokens=True or False."
        )
    return matching(tokenizer) if special_tokens else tokenizer


def require_plain_data(tokenizer: Tokenizer, texts: Iterable[str], where: str) -> None:
    """A template's special tokens are found after it is filled, so its cells must not spell any."""
    token = spelt_special(tokenizer, texts)
    require(not token, f"{where} spells the special token {token}, which only a template may do; remove it there.")


def encode_pair(
    tokenizer: Tokenizer,
    context: str,
    continuation: str = "",
    room: int | None = None,
    cut: int = 0,
    opened: bool = True,
) -> Request:
    """The two are tokenised as one text, and the spaces at the join, or a token across it, go to the continuation.

    Past `room` tokens, the context loses those before character `cut`, and then its first. Last, the
    continuation loses its first.
    If `opened`, the context begins as the model's texts do, and an empty one is what opens a document.
    """
    ids, offsets, _ = tokenizer.encode_flat([context + continuation])
    end = len(context.rstrip(" "))
    beyond = np.flatnonzero((offsets[:, 1] > end) | (offsets[:, 0] >= end))
    join = beyond[0] if continuation and len(beyond) else len(ids)
    opening = (prompt_opening if join else document_opening)(tokenizer) if opened else ()
    require(join or opening or not opened, "This model has no token that opens a text; give it a context.")
    if join and tuple(ids[: len(opening)]) == opening:  # the prompt spelt it
        opening = ()
    before, after = [*opening, *ids[:join].tolist()], tuple(ids[join:].tolist())
    if room is None or (over := len(before) + len(after) - room) <= 0:
        return Request(tuple(before), after)
    require(room > (opened and bool(after)), "The context length leaves no room for a prompt and its answer; raise it.")
    if len(after) >= room:
        return Request(after[-room:][:opened], after[-room:][opened:], True, len(after) + opened > room)
    stop = len(opening) + int(np.sum(offsets[:join, 1] <= cut)) if cut else 0
    del before[max(len(opening), stop - over) : stop]
    return Request(tuple(before[len(after) - room :]), after, True)
