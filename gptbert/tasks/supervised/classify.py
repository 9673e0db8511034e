"""Classifying one text or a pair."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import optax
from jax import Array
from scipy.special import softmax

from gptbert.console import note
from gptbert.data.datasets.examples import Example
from gptbert.errors import require
from gptbert.metrics.classes import checked_for_collapse, confusion
from gptbert.metrics.scores import Scores, means
from gptbert.nn.config import Config
from gptbert.settings import setting
from gptbert.tasks.base import Batch, Row, Term
from gptbert.tasks.supervised.labels import Classes, WithClasses, classes_in, listed, refuse_several
from gptbert.tasks.supervised.sequence_level import SequenceLevelTask
from gptbert.tasks.supervised.with_head import mean_over


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classify(WithClasses, SequenceLevelTask):
    """Classification of a text or a text pair, with one label for each example."""

    labels: tuple[str, ...] = setting((), "The classes, in order; by default those of the training set, sorted.")
    positive: str | None = setting(None, "The class whose F1 is reported: 1, or the second of two that are listed.")

    adjustable = ("positive",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self._classes.names) != 1, f"labels is {self.labels}; give at least two classes.")
        require(
            not (self.labels and self.positive) or self.positive in self._classes,
            f"positive is {self.positive!r}; it must be among {', '.join(self.labels)}.",
        )

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        declared, positive = self.labels or examples[0].classes, self.positive
        if not declared:
            refuse_several((example.label, example.where) for example in examples)
        labels = declared or classes_in((example.label, example.where) for example in examples)
        if positive is None and len(labels) == 2:
            positive = "1" if set(labels) == {"0", "1"} else labels[1] if declared else None
        task = dataclasses.replace(super().fitted(examples, config), labels=labels, positive=positive)
        counts = np.bincount([task.target(example) for example in examples], minlength=len(labels))
        shown = listed([f"{label} ({count:,})" for label, count in zip(labels, counts, strict=True)])
        note(f"{len(labels)} classes: {shown}")
        return task

    def strata(self, examples: Sequence[Example]) -> list[str]:
        classes = Classes(self.labels or examples[0].classes)
        return [classes.key(example.label) for example in examples]

    def target(self, example: Example) -> np.int32:
        return np.int32(self._classes.index(example.label, example.where, example.classes))

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        return mean_over(optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]), batch["lengths"] > 0)

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [
            {"label": self.labels[row.argmax()], "probabilities": dict(zip(self.labels, row.tolist(), strict=True))}
            for row in softmax(np.array(logits, np.float64), axis=1)
        ]

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        from sklearn import metrics

        gold = [int(self.target(example)) for example in examples]
        predicted = [self._classes.index(prediction["label"]) for prediction in predictions]
        scored = [self._classes.index(self.positive)] if self.positive else None
        protocol = f"f1 is that of class {self.positive}" if scored else "f1 is the mean over the classes that occur"
        if any(example.label not in self._classes for example in examples):
            kind = "the data set's classes" if examples[0].classes else "integer labels"
            protocol += f"; {kind} were read as indices into {', '.join(self.labels)}"
        scores = means({"accuracy": np.equal(gold, predicted).tolist()}, protocol)
        commonest = np.full(len(gold), np.bincount(gold).argmax())
        with warnings.catch_warnings(action="ignore"):  # of a single class, which is reported below
            scores.metrics["f1"], trivial_f1 = (
                float(metrics.f1_score(gold, each, labels=scored, average="macro", zero_division=0))
                for each in (predicted, commonest)
            )
            scores.metrics["matthews"] = float(metrics.matthews_corrcoef(gold, predicted))
        scores.details["baseline"] = {"accuracy": float(np.mean(commonest == gold)), "f1": trivial_f1, "matthews": 0.0}
        scores.details.update(confusion(gold, predicted, self.labels))
        return checked_for_collapse(scores, [repr(self.labels[index]) for index in predicted])
