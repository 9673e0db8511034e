"""The split of a corpus into a training part and a held-out part. No seed is involved."""

import numpy as np

from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require

MANY_DOCUMENTS = 100
MOST_TAILS = 100_000
_MOST_RANGES = 1024
_MANY_GROUPS, _MOST_STRETCHES = 16, 256


def hold_out(cache: TokenCache, share: float, name: str = "The corpus") -> tuple[Stream, Stream]:
    """Whole documents, evenly spaced; or the tail of each, if they are few or very unequal."""
    if cache.reading is not None and (edges := stretches(len(cache.group_tokens) - 1)) is not None:
        train, held = _by_stretch(cache, share, edges)
    else:
        train, held = (_by_document if cache.documents >= MANY_DOCUMENTS else _by_tail)(cache, share)
    if len(held) > 2 * share * cache.tokens and cache.documents <= MOST_TAILS:
        tails = _by_tail(cache, share)
        train, held = tails if len(tails[1]) else (train, held)
    require(len(held), f"{name} is too small to hold out {share} of it; give more text, or set holdout to 0.")
    require(
        len(held) / cache.tokens < 3 * share + 0.05,
        f"{name} has documents so unequal that holding out {share} of them takes {len(held) / cache.tokens:.0%} of the "
        "text. Give --weights, so that each source is split on its own; or --documents paragraph; or --validation.",
    )
    return train, held


def stretches(groups: int) -> np.ndarray | None:
    """A corpus of many groups of files is divided at these, and the end of each stretch is held out.

    The start of a stretch is then known to be training text before any document has been counted.
    """
    count = min(groups, _MOST_STRETCHES)
    return np.arange(count + 1) * groups // count if groups >= _MANY_GROUPS else None


def held_documents(documents: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The edges of ranges of documents, and the first in each range that is held out."""
    held = max(2, round(share * documents))
    steps = np.arange(min(held, _MOST_RANGES) + 1)
    edges, counts = steps * documents // steps[-1], np.diff(steps * held // steps[-1])
    return edges, np.maximum(edges[1:] - counts, edges[:-1])


def _by_document(cache: TokenCache, share: float) -> tuple[Stream, Stream]:
    edges, firsts = held_documents(cache.documents, share)
    places, cuts = cache.document_starts(edges), cache.document_starts(firsts)
    held = max(2, round(share * cache.documents))
    train = Stream(cache, np.stack([places[:-1], cuts], 1), cache.documents - held)
    return train, Stream(cache, np.stack([cuts, places[1:]], 1), held)


def _by_tail(cache: TokenCache, share: float) -> tuple[Stream, Stream]:
    edges = cache.document_starts(np.arange(cache.documents + 1))
    starts, stops = edges[:-1], edges[1:]
    tails = (share * (stops - 1 - starts)).astype(np.int64)
    cuts = stops - 1 - tails
    heads_and_ends = np.stack([starts, cuts, stops - 1, stops], 1).reshape(-1, 2)  # both parts keep the end token
    return Stream(cache, heads_and_ends), Stream(cache, np.stack([cuts, stops], 1)[tails > 0], int((tails > 0).sum()))


def _by_stretch(cache: TokenCache, share: float, edges: np.ndarray) -> tuple[Stream, Stream]:
    """The cut moves on to the next document, unless that would take away over half of what is to be held out."""
    tokens, filled = cache.group_tokens[edges], np.diff(cache.group_tokens[edges]) > 0
    starts, stops, last_documents = tokens[:-1][filled], tokens[1:][filled], cache.group_documents[edges][1:][filled]
    wanted = stops - 1 - (share * (stops - 1 - starts)).astype(np.int64)
    documents = cache.documents_at(wanted)
    following = cache.document_starts(documents + 1)
    divided = following - 1 - wanted > (stops - wanted) / 2
    cuts, later = np.where(divided, wanted, following), int((last_documents - documents - 1).sum())
    heads_and_ends = np.stack([starts, cuts, following - divided, following], 1).reshape(-1, 2)
    train = Stream(cache, heads_and_ends, cache.documents - later)
    return train, Stream(cache, np.stack([cuts, stops], 1), later + int(divided.sum()))
