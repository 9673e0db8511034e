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
from gptbert.errors import UsageError, require
from gptbert.metrics.scores import Scores, means
from gptbert.tasks.base import Batch, Row, Term
from gptbert.tasks.supervised.sequence_level import SequenceLevelTask
from gptbert.tasks.supervised.with_head import mean_over

_THOUSANDS = r"-?[1-9]\d{{0,2}}{}\d{{3}}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regress(SequenceLevelTask):
    @property
    def main_metric(self) -> str:
        return "spearman"

    @property
    def width(self) -> int:
        return 1

    def read(self, source: Source) -> list[Example]:
        examples = read_examples(source, ("score", "label", "similarity_score"))
        commas = [example for example in examples if isinstance(example.label, str) and "," in example.label]
        # 1,250 is a thousand and more, unless another number in the file shows that its commas are decimal.
        if all(re.fullmatch(_THOUSANDS.format(","), example.label) for example in commas):
            return examples
        for example in examples:
            doubtful = re.fullmatch(_THOUSANDS.format(r"\."), str(example.label))
            require(
                not doubtful, f"{example.where} has {example.label} among decimal commas; write it without the dot."
            )
        return [each._replace(label=str(each.label).replace(",", ".")) for each in examples]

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
        return dataclasses.replace(scores, metrics=correlations | scores.metrics)
