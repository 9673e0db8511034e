"""Results as text for a terminal."""

import math
from typing import Any

_MOST_CLASSES = 12


def score_lines(result: Any) -> list[str]:
    errors = {
        name: f" ± {error:.4f}" for name, error in result.standard_errors.items() if math.isfinite(error or math.nan)
    }
    lines = [f"{name}: {value:.4f}{errors.get(name, '')}" for name, value in result.metrics.items()]
    lines += [f"  {name}: {value:.4f}" for name, value in result.details.get("paradigms", {}).items()]
    if (confusion := result.details.get("confusion")) and len(labels := confusion["labels"]) <= _MOST_CLASSES:
        table = [
            ["true \\ predicted", *labels],
            *([label, *map(str, row)] for label, row in zip(labels, confusion["counts"], strict=True)),
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["  ".join(map(str.rjust, row, widths)) for row in table]
    return [*lines, f"({result.protocol})"]


def prediction_line(prediction: dict[str, Any]) -> str:
    if "label" in prediction:
        return f"{prediction['label']}\t{prediction['probabilities'][prediction['label']]:.4f}"
    if "labels" in prediction:
        return ",".join(prediction["labels"]) or "(no label)"
    if "choice" in prediction:
        return f"{prediction['choice']}\t{max(prediction['probabilities']):.4f}\t{prediction['text']}"
    if "value" in prediction:
        return f"{prediction['value']:.4f}"
    if "answer" in prediction:
        return f"{prediction['answer']}\t{prediction['probability']:.4f}" if prediction["answer"] else "(no answer)"
    if "entities" in prediction:
        found = [f"{each['text']} ({each['type']} {each['start']}:{each['end']})" for each in prediction["entities"]]
        return "\t".join(found) or "(no entity)"
    if "tags" in prediction:
        return " ".join(map("/".join, zip(prediction["words"], prediction["tags"], strict=True)))
    return prediction["text"]


def visible(token: str) -> str:
    """White space is shown in quotes."""
    return token.strip() or repr(token)
