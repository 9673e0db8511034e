"""Giving a text or a pair any number of labels."""

import ast
import collections
import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import optax
from jax import Array
from scipy.special import expit

from gptbert.console import note
from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.io.records import Record
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require
from gptbert.metrics.classes import checked_for_collapse
from gptbert.metrics.scores import Scores, of_sums
from gptbert.nn.config import Config
from gptbert.settings import setting
from gptbert.tasks.base import Batch, Row, Term
from gptbert.tasks.supervised.labels import LABEL_SEPARATORS, Classes, WithClasses, classes_in, label_name, listed
from gptbert.tasks.supervised.sequence_level import SequenceLevelTask
from gptbert.tasks.supervised.with_head import mean_over

# NumPy prints no commas between items.
_QUOTED_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=['"\d.])\s+(?=['"\d-])""")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLabel(WithClasses, SequenceLevelTask):
    """Multi-label classification: an example has any number of labels."""

    labels: tuple[str, ...] = setting((), "The labels, in order; by default those of the training set, sorted.")
    threshold: float | None = setting(
        None, "A label is predicted above this probability; by default 0.5.", low=0, high=1
    )

    adjustable = ("threshold",)

    @property
    def main_metric(self) -> str:
        return "micro_f1"

    def read(self, source: Source) -> list[Example]:
        return read_examples(source, ("labels", "label"), _labels_in)

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        labels = self._labels_of(examples)
        task = dataclasses.replace(super().fitted(examples, config), labels=labels)
        counts = np.sum([task.target(example) for example in examples], axis=0)
        shown = listed([f"{label} ({count:,.0f})" for label, count in zip(labels, counts, strict=True)])
        note(f"{len(labels)} labels: {shown}")
        return task

    def _labels_of(self, examples: Sequence[Example]) -> tuple[str, ...]:
        named = [(label, example.where) for example in examples for label in example.label]
        require(named, "No training example has a label; is --label the right column?")
        return self.labels or examples[0].classes or classes_in(named)

    def strata(self, examples: Sequence[Example]) -> list[str]:
        """An example's rarest label."""
        classes = Classes(self.labels or examples[0].classes)
        labels = [sorted(map(classes.key, example.label)) for example in examples]
        counts = collections.Counter(label for own in labels for label in own)
        return [min(own, key=counts.__getitem__, default="") for own in labels]

    def before_sampling(self, examples: Sequence[Example]) -> Self:
        return dataclasses.replace(self, labels=self._labels_of(examples))

    def target(self, example: Example) -> np.ndarray:
        present_C = np.zeros(self.width, np.float32)
        present_C[[self._classes.index(label, example.where, example.classes) for label in example.label]] = 1
        return present_C

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        return mean_over(
            optax.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean(axis=-1), batch["lengths"] > 0
        )

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        found = [dict(zip(self.labels, row.tolist(), strict=True)) for row in expit(np.array(logits, np.float64))]
        return [
            {"labels": [label for label, share in each.items() if share > self._threshold], "probabilities": each}
            for each in found
        ]

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        gold_NC = np.array([self.target(example) for example in examples]) > 0
        found_NC = np.array([[label in each["labels"] for label in self.labels] for each in predictions])

        def metrics(examples: float, exact: float, *sums: float) -> dict[str, float]:
            right_C, named_C = np.reshape(sums, (2, -1))
            return {
                "micro_f1": 2 * right_C.sum() / max(1, named_C.sum()),
                "macro_f1": np.mean(2 * right_C / np.maximum(1, named_C)),
                "exact_match": exact / examples,
            }

        columns = [
            np.ones(len(examples)),
            (gold_NC == found_NC).all(axis=1),
            gold_NC & found_NC,
            1 * gold_NC + found_NC,
        ]
        protocol = f"labels above a probability of {self._threshold:g}; macro_f1 is over all {self.width} labels"
        scores = of_sums(np.column_stack(columns), metrics, protocol)
        return checked_for_collapse(scores, [str(each["labels"]) for each in predictions])

    @property
    def _threshold(self) -> float:
        return 0.5 if self.threshold is None else self.threshold


def _labels_in(record: Record, column: str) -> tuple[str, ...]:
    """A list, a list as pandas writes one into a cell, or names between commas, semicolons or bars."""
    value = record.get(column)
    if isinstance(value, str | bytes):
        value = text = record.text(column).strip()
        if text.startswith(("[", "(", "{")):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = ast.literal_eval(_QUOTED_OR_GAP.sub(lambda found: found[1] or ",", text))
        else:
            value = re.split(LABEL_SEPARATORS, text)
    value = value.tolist() if hasattr(value, "tolist") else value
    items = [] if value is None or value != value else [value] if isinstance(value, int | float) else value
    if not isinstance(items, list | tuple | set) or not all(
        isinstance(each, str | bytes | int | float) for each in items
    ):
        raise UsageError(f"{record.where} has {value!r:.40} in {column!r}; give a list of labels, like joy,fear.")
    labels = [label_name(each.decode() if isinstance(each, bytes) else each).strip() for each in items]
    labels = sorted(filter(None, labels)) if isinstance(items, set) else list(filter(None, labels))
    repeated = len(set(labels)) < len(labels) and {label.removesuffix(".0") for label in labels} <= {"0", "1"}
    require(
        not repeated, f"{record.where} has a 0 or 1 for every label in {column!r}; list the names of those that apply."
    )
    return tuple(labels)
