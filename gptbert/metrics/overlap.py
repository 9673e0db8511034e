"""How many of the examples that are scored were not held out."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gptbert.metrics.scores import Scores

Overlap = Mapping[str, int]  # the number of `examples`, and how many of them each other set has too


def text_hashes(inputs: Iterable[Sequence[str]]) -> np.ndarray:
    """One for each example's texts. Case and spacing do not count, since a model may not see them."""
    plain = ("\0".join(" ".join(text.split()) for text in texts) for texts in inputs)
    encoded = (unicodedata.normalize("NFKC", text).casefold().encode(errors="surrogatepass") for text in plain)
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in encoded), "<u8")


def overlap_of(hashes: np.ndarray, others: Mapping[str, np.ndarray]) -> Overlap:
    """Empty if no example is shared."""
    counts = {name: count for name, other in others.items() if (count := int(np.isin(hashes, other).sum()))}
    return {"examples": len(hashes)} | counts if counts else {}


def in_words(overlap: Overlap) -> str:
    return "; ".join(
        f"{count:,} of the {overlap['examples']:,} examples are also in the {name} set"
        for name, count in overlap.items()
        if name != "examples"
    )


def with_overlap(scores: Scores, overlap: Overlap) -> Scores:
    if not overlap:
        return scores
    protocol = f"{scores.protocol}; {in_words(overlap)}"
    return dataclasses.replace(scores, protocol=protocol, details=scores.details | {"overlap": dict(overlap)})


def overlaps_by_metric(metrics: Iterable[str], details: Mapping[str, Any]) -> dict[str, Overlap]:
    """For each metric of a result whose set, dev or test, has an overlap. `accuracy/NAME` is of the set NAME."""
    of_test = details["test"] if isinstance(details.get("test"), Mapping) else details
    found = {
        name: (of_test if name.startswith("test_") else details).get("".join(["overlap", *name.partition("/")[1:]]))
        for name in metrics
    }
    return {name: overlap for name, overlap in found.items() if isinstance(overlap, Mapping)}
