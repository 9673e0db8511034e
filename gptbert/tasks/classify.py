"""Classifying one text or a pair."""

import dataclasses
import functools
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gptbert.console import note
from gptbert.data.examples import Example
from gptbert.errors import UsageError, require
from gptbert.nn.config import Config
from gptbert.nn.layers import initializer
from gptbert.nn.network import Network
from gptbert.settings import check_fields, setting
from gptbert.tasks.formats import format_texts
from gptbert.tasks.protocol import Batch, Layout, Row, Scores, Supervised, Term

_MOST_LABELS = 10_000
_NO_LABEL = re.compile(r"-|nan|null|-?inf|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)  # SNLI's, pandas' and spreadsheets'


class LinearHead(nn.Module):
    config: Config
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(self.features, kernel_init=initializer(self.config), name="linear")(x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classify(Supervised):
    labels: tuple[str, ...] = setting((), "The classes, in order; by default those of the training set, sorted.")
    positive: str | None = setting(None, "The class whose F1 is reported: 1, or the second of two that are listed.")
    lm_weight: float | None = setting(None, "Weight of the auxiliary LM loss: 0.5 for GPT, else 0.", low=0)
    texts: int | None = None  # in each example; learned from the training set

    def __post_init__(self) -> None:
        check_fields(self)
        require(len(self._indices) == len(self.labels), f"The labels {self.labels} name a class twice.")
        require(
            not (self.labels and self.positive) or _label_name(self.positive).casefold() in self._indices,  # type: ignore[union-attr]
            f"positive is {self.positive!r}; it must be among {', '.join(self.labels)}.",
        )

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {_label_name(label).casefold(): index for index, label in enumerate(self.labels)}

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        declared = self.labels or examples[0].classes
        labels = declared or _classes_in(examples)
        require(len(labels) > 1, f"Every training example has the label {labels[0]!r}; give at least two classes.")
        require(
            len(labels) <= _MOST_LABELS, f"There are {len(labels):,} different labels; is --label the right column?"
        )
        one_way = config.attention != "bidirectional"
        lm_weight = 0.5 * (one_way and config.family == "gpt") if self.lm_weight is None else self.lm_weight
        require(
            one_way or not lm_weight, "With bidirectional attention the LM loss sees its targets; set lm_weight to 0."
        )
        positive = self.positive
        if positive is None and len(labels) == 2:
            positive = "1" if set(labels) == {"0", "1"} else labels[1] if declared else None
        task = dataclasses.replace(
            self, labels=labels, positive=positive, lm_weight=lm_weight, texts=len(examples[0].texts)
        )
        counts = np.bincount([task._index(example) for example in examples], minlength=len(labels))
        shown = ", ".join(f"{label} ({count:,})" for label, count in zip(labels[:20], counts, strict=False))
        note(f"{len(labels)} classes: {shown}{', ...' * (len(labels) > 20)}")
        return task

    def head(self, config: Config) -> nn.Module:
        return LinearHead(config, len(self.labels), parent=None)

    def encode(self, examples: Sequence[Example], layout: Layout) -> list[Row]:
        rows = format_texts(examples, layout)
        for row, example in zip(rows, examples, strict=True):
            if self.texts not in (None, len(example.texts)):
                raise UsageError(f"{example.where} has {len(example.texts)} text(s); the model takes {self.texts}.")
            if example.label is not None:
                row.arrays["labels"] = np.int32(self._index(example))
        return rows

    def _index(self, example: Example) -> int:
        name = _label_name(example.label)
        if name.casefold() in self._indices:
            return self._indices[name.casefold()]
        if self._are_indices and name.isdecimal() and int(name) < len(self.labels):
            return int(name)
        raise UsageError(
            f"{example.where} has the label {name!r}, which is not among {', '.join(self.labels[:20])}; "
            "mend it, or list every class with --labels."
        )

    @functools.cached_property
    def _are_indices(self) -> bool:
        """Whether integers can stand for classes: only if no class is itself named by one."""
        return not any(map(str.isdecimal, self._indices))

    def _logits(self, network: Network, states_BTD: Array, batch: Batch) -> Array:
        pooled_BD = network.dropout(network.pool(states_BTD, batch["lengths"]), network.config.dropout, "head")
        return network.head(pooled_BD)  # type: ignore[misc]

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        states_BTD, real_B = network(batch["tokens"], batch["lengths"], batch.get("segments")), batch["lengths"] > 0
        logits_BC = self._logits(network, states_BTD, batch)
        losses_B = optax.softmax_cross_entropy_with_integer_labels(logits_BC, batch["labels"])
        terms = {"label_loss": Term((losses_B * real_B).sum(), real_B.sum())}
        if self.lm_weight:
            terms["token_loss"] = auxiliary_lm(network, states_BTD, batch, self.lm_weight)
        return terms

    def outputs(self, network: Network, batch: Batch) -> Array:
        states_BTD = network(batch["tokens"], batch["lengths"], batch.get("segments"))
        return jax.nn.softmax(self._logits(network, states_BTD, batch))

    def decode(self, outputs: Sequence[np.ndarray], examples: Sequence[Example]) -> list[dict[str, Any]]:
        return [
            {"label": self.labels[row.argmax()], "probabilities": dict(zip(self.labels, row.tolist(), strict=True))}
            for row in outputs
        ]

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        from sklearn import metrics

        gold = [self._index(example) for example in examples]
        predicted = [self._indices[_label_name(prediction["label"]).casefold()] for prediction in predictions]
        scored = [self._indices[_label_name(self.positive).casefold()]] if self.positive else None
        with warnings.catch_warnings(action="ignore"):  # of a single class, which the protocol reports
            values = {
                "accuracy": metrics.accuracy_score(gold, predicted),
                "f1": metrics.f1_score(gold, predicted, labels=scored, average="macro", zero_division=0),
                "matthews": metrics.matthews_corrcoef(gold, predicted),
            }
        protocol = f"f1 is that of class {self.positive}" if scored else "f1 is the mean over the classes that occur"
        if any(_label_name(example.label).casefold() not in self._indices for example in examples):
            protocol += f"; integer labels were read as indices into {', '.join(self.labels)}"
        if len(set(predicted)) == 1:
            protocol += f"; every prediction is {self.labels[predicted[0]]!r}"
        return Scores({name: float(value) for name, value in values.items()}, protocol)


def auxiliary_lm(network: Network, states_BTD: Array, batch: Batch, weight: float) -> Term:
    """GPT-1's: the mean over each sequence's targets, then over the sequences."""
    tokens_BT, lengths_B = batch["tokens"], batch["lengths"]
    if network.config.attention == "causal":
        states_BTD, targets_BT = states_BTD[:, :-1], tokens_BT[:, 1:]
    else:
        states_BTD, targets_BT = states_BTD[:, 1:], tokens_BT[:, :-1]
    counts_B1 = lengths_B[:, None] - 1
    weights_BT = (jnp.arange(targets_BT.shape[1]) < counts_B1) / jnp.maximum(counts_B1, 1)
    return Term(network.token_losses(states_BTD, targets_BT, weights_BT)[0], (lengths_B > 1).sum(), weight)


def _classes_in(examples: Sequence[Example]) -> tuple[str, ...]:
    """Sorted by number or by name. Of spellings that differ in case, the one in lower case stands."""
    first = {_label_name(example.label): example for example in reversed(examples)}
    names = sorted({name.casefold(): name for name in sorted(first)}.values(), key=str.casefold)
    for name, example in first.items():
        require(np.isscalar(example.label), f"{example.where} has the label {name:.40}; give one name or number.")
        require(
            not _NO_LABEL.fullmatch(name) and not (name == "-1" and "2" in first and "-2" not in first),
            f"{example.where} has the label {name}, which usually means none; remove it, or list it in --labels.",
        )
    return tuple(sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else names)


def _label_name(label: Any) -> str:
    """A spreadsheet may save 1 as 1.0 or 1,00, and a Chinese keyboard types it full-width."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", unicodedata.normalize("NFKC", str(label)))
