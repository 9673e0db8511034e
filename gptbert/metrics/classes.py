"""Scores of classification."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.metrics.scores import Scores

_MOST_CLASSES_SHOWN = 200


def confusion(gold: Sequence[int], predicted: Sequence[int], labels: Sequence[str]) -> dict[str, Any]:
    """`counts[i][j]` examples of class i were predicted as class j."""
    if len(labels) > _MOST_CLASSES_SHOWN:
        return {}
    cells = np.bincount(np.multiply(gold, len(labels)) + predicted, minlength=len(labels) ** 2)
    return {"confusion": {"labels": list(labels), "counts": cells.reshape(len(labels), -1).tolist()}}


def checked_for_collapse(scores: Scores, predicted: Sequence[str]) -> Scores:
    """Warns if all the predictions are one, and marks the scores so that a table can."""
    if not len(set(predicted)) == 1 < len(predicted):
        return scores
    fault = f"every prediction is {predicted[0]}"
    note(f"Warning: {fault}.")
    return dataclasses.replace(
        scores, protocol=f"{scores.protocol}; {fault}", details=scores.details | {"collapsed": True}
    )


def matthews(true_negative: Any, false_positive: Any, false_negative: Any, true_positive: Any) -> Any:
    """For two classes, from counts or arrays of them; 0 if either side is constant."""
    positive, negative = true_positive + false_negative, true_negative + false_positive
    spread = 1.0 * positive * negative * (true_positive + false_positive) * (true_negative + false_negative)
    return (true_positive * true_negative - false_positive * false_negative) / np.sqrt(np.maximum(spread, 1))
