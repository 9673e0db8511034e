"""A seeded random subset of a training set."""

import collections
from collections.abc import Hashable, Sequence

import numpy as np

from gptbert.data.datasets.examples import Example
from gptbert.data.tokens.order import hashed
from gptbert.errors import require


def sampled(examples: Sequence[Example], count: int, seed: int, strata: Sequence[Hashable] | None) -> list[Example]:
    """Keeps the order. Each class keeps its proportion and at least one example. One seed's samples are nested."""
    require(count <= len(examples), f"sample is {count:,}, but there are only {len(examples):,} training examples.")
    strata = [None] * len(examples) if strata is None else strata
    sizes = collections.Counter(strata)
    require(count >= len(sizes), f"sample is {count}, but there are {len(sizes)} classes; give at least as many.")
    order = np.argsort(hashed("sample", seed, np.arange(len(examples))), kind="stable")
    taken: collections.Counter[Hashable] = collections.Counter()
    due = []  # for each example in `order`, the share of the whole set at which its stratum needs it
    for stratum in (strata[index] for index in order):
        due.append((taken[stratum] + 0.5) / sizes[stratum] if taken[stratum] else 0)
        taken[stratum] += 1
    return [examples[index] for index in np.sort(order[np.argsort(due, kind="stable")[:count]])]
