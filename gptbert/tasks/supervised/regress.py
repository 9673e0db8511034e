"""Predicting a number from one text or a pair, such as their similarity."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from gptbert.console import note
from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.io.source import Source
from gptbert.errors import UsageError
from gptbert.metrics.scores import Scores, means
from gptbert.tasks.base import Batch, Row, Term
from gptbert.tasks.supervised.sequence_level import SequenceLevelTask
from gptbert.tasks.supervised.with_head import mean_over

_THOUSANDS_OR_DECIMAL = r"-?[1-9]\d{{0,2}}{}\d{{3}}"
# Digits in groups, such as 1,250.5, 1.250.000 and 1 250. A lone comma or dot is not enough, since it may be decimal.
_GROUPED = re.compile(
    r"(?!-?\d+[.,]\d+$)-?\d{1,3}(?P<mark>[,.' \xa0\u202f])(?:\d{2,3}(?P=mark))*\d{3}(?:(?!(?P=mark))[.,]\d+)?"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regress(SequenceLevelTask):
    """Regression on a text or a text pair, with the mean squared error as its loss."""

    @property
    def main_metric(self) -> str:
        return "spearman"

    @property
    def width(self) -> int:
        return 1

    def read(self, source: Source) -> list[Example]:
        examples = read_examples(source, ("score", "label", "similarity_score"))
        return _with_decimal_points(examples) if source.labelled else examples

    def is_similarity(self, example: Example) -> bool:
        return True

    def target(self, example: Example) -> np.float32:
        try:
            if math.isfinite(value := float(example.label)) and abs(value) < 1e18:
                return np.float32(value)
        except (TypeError, ValueError):
            pass
        raise UsageError(f"{example.where} has the label {example.label!r:.40}; give a number such as 1250 or 1.25.")

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        return mean_over((logits[:, 0] - batch["labels"]) ** 2, batch["lengths"] > 0)

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [{"value": float(row[0])} for row in logits]

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        from scipy import stats

        found = np.array([prediction["value"] for prediction in predictions])
        gold = np.array([self.target(example) for example in examples], np.float64)
        constant = not (np.ptp(found) and np.ptp(gold))
        if constant and len(gold) > 1:
            note(f"Warning: every {'label' if np.ptp(found) else 'prediction'} is the same.")
        scores = means(
            {"squared_error": ((found - gold) ** 2).tolist()},
            "one side is constant, so the correlations are given as 0" if constant else "tied values share a rank",
        )
        measures = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
        correlations = {name: 0.0 if constant else float(measure(found, gold)[0]) for name, measure in measures.items()}
        scores.details["baseline"] = dict.fromkeys(measures, 0.0) | {"squared_error": float(gold.var())}
        return dataclasses.replace(scores, metrics=correlations | scores.metrics)


def _with_decimal_points(examples: list[Example]) -> list[Example]:
    """1,250 may be a thousand and more, unless another number in the file shows that its commas are decimal."""
    written = [example for example in examples if isinstance(example.label, str)]
    for example in written:
        if grouped := _GROUPED.fullmatch(example.label):
            plain = example.label.replace(grouped["mark"], "")
            raise UsageError(f"{example.where} has {example.label}, with a thousands separator; write it as {plain}.")
    commas = [example for example in written if re.fullmatch(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?", example.label)]
    if not commas:
        return examples
    decimal = not all(re.fullmatch(_THOUSANDS_OR_DECIMAL.format(","), example.label) for example in commas)
    for example in written:
        if re.fullmatch(_THOUSANDS_OR_DECIMAL.format(r"\." if decimal else ","), label := example.label):
            whole, fraction = re.split("[.,]", label)
            raise UsageError(
                f"{example.where} has {label}{' among decimal commas' * decimal}, which may have a thousands separator "
                f"or a decimal one; write {whole}{fraction} or {whole}{',' if decimal else '.'}{fraction}."
            )
    return [each._replace(label=str(each.label).replace(",", ".")) for each in examples]
