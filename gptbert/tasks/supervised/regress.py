"""Predicting a number from one text or a pair, such as their similarity."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from jax import Array

from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require
from gptbert.metrics.scores import Scores, means
from gptbert.nn.config import Config
from gptbert.nn.heads import Head
from gptbert.settings import setting
from gptbert.tasks.base import Batch, Row, Term
from gptbert.tasks.supervised.sequence_level import SequenceLevelTask
from gptbert.tasks.supervised.with_head import mean_over

_THOUSANDS_OR_DECIMAL = r"-?[1-9]\d{{0,2}}{}\d{{3}}"
# Digits in groups, such as 1,250.5, 1.250.000 and 1 250. A lone comma or dot is not enough, since it may be decimal.
_GROUPED = re.compile(
    r"(?!-?\d+[.,]\d+$)-?\d{1,3}(?P<mark>[,.' \xa0\u202f])(?:\d{2,3}(?P=mark))*\d{3}(?:(?!(?P=mark))[.,]\d+)?"
)


_ACTIVATIONS = {None: lambda x: x, "sigmoid": jax.nn.sigmoid, "tanh": jax.nn.tanh}


class _ValueHead(Head):
    """Its output is in the labels' units, so a loss or a decoder of the user's needs no conversion."""

    activation: str | None = None
    label_mean: float = 0.0
    label_scale: float = 1.0

    def __call__(self, x_F: Array) -> Array:
        return self.label_mean + self.label_scale * _ACTIVATIONS[self.activation](self.linear(x_F))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regress(SequenceLevelTask):
    """Regression on a text or a text pair, with the mean squared error as its loss.

    The head learns standardised labels, and predicts in their own units. Similarity scores from 0 to 5, as in STS-B,
    are learned as they are.
    """

    label_mean: float | None = setting(
        None, python="Added to the head's output; by default the mean of the training labels."
    )
    label_scale: float | None = setting(
        None,
        python="Multiplies the head's output; by default the labels' standard deviation. 1 turns standardising off.",
    )
    activation: Literal["sigmoid", "tanh"] | None = setting(
        None, python="Applied to the head's output, as a released cross-encoder may declare."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.label_scale is None or self.label_scale > 0, "label_scale must be above 0.")

    @property
    def units(self) -> tuple[float, float]:
        """The labels' mean and scale, as the head applies them."""
        return self.label_mean or 0.0, self.label_scale or 1.0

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

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        """A new head's outputs are near 0, and fine-tuning is too short to move them far."""
        task = self.before_sampling(examples)
        mean, scale = task.units
        if not task.activation and (task.label_mean, task.label_scale) == (None, None):
            labels = np.array([self.target(example) for example in examples], np.float64)
            mean, scale = float(np.float32(labels.mean())), float(np.float32(labels.std())) or 1.0
        # In a fitted task, None stands for a mean of 0 and a scale of 1.
        units: dict[str, Any] = {"label_mean": mean or None, "label_scale": None if scale == 1 else scale}
        return dataclasses.replace(super().fitted(examples, config), **units)

    def before_sampling(self, examples: Sequence[Example]) -> Self:
        """STS-B's labels stay as they are. A sample might not show their range."""
        labels = np.array([self.target(example) for example in examples], np.float64)
        mean, scale = self.units
        if self.activation:
            low, high = mean - scale * (self.activation == "tanh"), mean + scale
            require(
                low <= labels.min() and labels.max() <= high,
                f"The head's {self.activation} gives values from {low:g} to {high:g}, but the labels go from "
                f"{labels.min():g} to {labels.max():g}; rescale them, or train a new head without that activation.",
            )
        is_sts = len(examples[0].texts) == 2 and 0 <= labels.min() < 1 and 4 <= labels.max() <= 5
        return dataclasses.replace(self, label_mean=mean, label_scale=scale) if is_sts else self

    def adjusted(self, changes: Mapping[str, Any], trains_on: bool) -> Self:
        """A kept head keeps its units."""
        return super().adjusted({**changes, "label_scale": self.units[1]} if trains_on else changes, trains_on)

    def head(self, config: Config) -> Head:
        plain, (mean, scale) = super().head(config), self.units
        return _ValueHead(config, 1, plain.mixed_layers, plain.lstm_width, self.activation, mean, scale, parent=None)

    def target(self, example: Example) -> np.float32:
        try:
            if math.isfinite(value := float(example.label)) and abs(value) < 1e18:
                return np.float32(value)
        except (TypeError, ValueError):
            pass
        raise UsageError(f"{example.where} has the label {example.label!r:.40}; give a number such as 1250 or 1.25.")

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        return mean_over(((logits[:, 0] - batch["labels"]) / self.units[1]) ** 2, batch["lengths"] > 0)

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [{"value": float(row[0])} for row in logits]

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        found = np.array([prediction["value"] for prediction in predictions])
        gold = np.array([self.target(example) for example in examples], np.float64)
        constant = not (np.ptp(found) and np.ptp(gold))
        alike = f"the {'label' if np.ptp(found) else 'prediction'}s are constant"
        scores = means(
            {"squared_error": ((found - gold) ** 2).tolist()},
            f"{alike}, so the correlations are given as 0" if constant else "tied values share a rank",
        )
        pairs = {"pearson": (found, gold), "spearman": (_ranks(found), _ranks(gold))}
        correlations = {name: 0.0 if constant else float(np.corrcoef(pair)[0, 1]) for name, pair in pairs.items()}
        scores.details["baseline"] = dict.fromkeys(pairs, 0.0) | {"squared_error": float(gold.var())}
        return dataclasses.replace(scores, metrics=correlations | scores.metrics)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. Importing scipy.stats for this would be a noticeable part of a short run."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
    return np.where(np.isnan(values), np.nan, ranks)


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
