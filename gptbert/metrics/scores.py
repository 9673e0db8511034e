"""Scores, and how far another sample of examples would move them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_RESAMPLES = 500


@dataclasses.dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    protocol: str  # what the metrics mean
    standard_errors: dict[str, float] = dataclasses.field(default_factory=dict)  # NaN from a single example
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # plain JSON, such as a confusion matrix


def means(columns: Mapping[str, Sequence[float]], protocol: str) -> Scores:
    """Each column holds a value for each example."""
    errors = {
        name: float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else math.nan
        for name, values in columns.items()
    }
    return Scores({name: float(np.mean(values)) for name, values in columns.items()}, protocol, errors)


def of_sums(counts_NK: Any, metrics: Callable[..., Mapping[str, float]], protocol: str) -> Scores:
    """`metrics` takes the sums of the columns. The errors come from resampling the rows, always in the same way."""
    counts_NK, draws = np.asarray(counts_NK, np.float64), np.random.default_rng(0)
    size, values = len(counts_NK), {name: float(value) for name, value in metrics(*counts_NK.sum(axis=0)).items()}
    with np.errstate(all="ignore"):
        samples = [
            metrics(*np.bincount(draws.integers(size, size=size), minlength=size) @ counts_NK)
            for _ in range(_RESAMPLES)
        ]
        errors = {
            name: float(np.std([each[name] for each in samples], ddof=1)) if size > 1 else math.nan for name in values
        }
    return Scores(values, protocol, errors)
