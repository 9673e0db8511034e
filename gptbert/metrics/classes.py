"""Scores of classification."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_CLASSES_SHOWN = 200


def confusion(gold: Sequence[int], predicted: Sequence[int], labels: Sequence[str]) -> dict[str, Any]:
    """`counts[i][j]` examples of class i were predicted as class j."""
    if len(labels) > _MOST_CLASSES_SHOWN:
        return {}
    cells = np.bincount(np.multiply(gold, len(labels)) + predicted, minlength=len(labels) ** 2)
    return {"confusion": {"labels": list(labels), "counts": cells.reshape(len(labels), -1).tolist()}}


def matthews(true_negative: Any, false_positive: Any, false_negative: Any, true_positive: Any) -> Any:
    """For two classes, from counts or arrays of them; 0 if either side is constant."""
    positive, negative = true_positive + false_negative, true_negative + false_positive
    spread = 1.0 * positive * negative * (true_positive + false_positive) * (true_negative + false_negative)
    return (true_positive * true_negative - false_positive * false_negative) / np.sqrt(np.maximum(spread, 1))
