"""What the loop asks of a pretraining objective or a fine-tuning task. It knows none of them by name."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import flax.linen as nn
import flax.struct
import numpy as np
from jax import Array

from gptbert.data.examples import Example
from gptbert.data.order import Windows
from gptbert.data.stream import Stream
from gptbert.nn.config import Config
from gptbert.nn.network import Network
from gptbert.text.tokenizer import Tokenizer

Batch = dict[str, Any]  # arrays with rows first; `tokens` and `lengths` are among them


@flax.struct.dataclass
class Term:
    """A part of a loss, as a sum and a count, so that micro-batches and devices add up exactly.

    The loss is the sum of `weight * total / count` over the terms. A term of weight 0 is only reported.
    """

    total: Array
    count: Array
    weight: float = flax.struct.field(pytree_node=False, default=1.0)


class Layout(NamedTuple):
    """What rows are made for."""

    config: Config
    tokenizer: Tokenizer
    seq_len: int


class Task(abc.ABC):
    """Subclass as a frozen dataclass: equal tasks share a compiled step, and a run records the fields."""

    def head(self, config: Config) -> nn.Module | None:
        """Layers of the task's own, which `loss` reaches as `network.head`."""
        return None

    @abc.abstractmethod
    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        """Rows of all zeros fill a batch that the devices do not divide. They must add to no total or count."""


class Objective(Task):
    """A task whose rows come from windows of running text."""

    def check(self, layout: Layout, stream: Stream) -> None:
        """Refuses a model, vocabulary or corpus that the objective cannot serve."""
        return

    def stride(self, seq_len: int) -> int:
        """How many tokens of the stream a row covers."""
        return seq_len

    @abc.abstractmethod
    def batch(self, windows: Windows, layout: Layout) -> Batch:
        """A row must depend on its own window alone, and take its chance from `windows.uniform`."""

    def uncorrupted(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """For `inspect`: the tokens before any masking, and which were chosen."""
        return batch["tokens"], np.zeros(batch["tokens"].shape, bool)


class Row(NamedTuple):
    arrays: dict[str, Any]  # scalars, and arrays whose last axis is the sequence
    truncated: bool = False


@dataclasses.dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    protocol: str  # what the metrics mean


class Supervised(Task):
    """A task whose rows come from labelled examples."""

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        """The task with whatever it learns from the training set, such as the names of the labels."""
        return self

    @abc.abstractmethod
    def encode(self, examples: Sequence[Example], layout: Layout) -> list[Row]:
        """A row for each example. An example to predict has no label."""

    @abc.abstractmethod
    def outputs(self, network: Network, batch: Batch) -> Array:
        """What `decode` needs of the model, rows first."""

    @abc.abstractmethod
    def decode(self, outputs: Sequence[np.ndarray], examples: Sequence[Example]) -> list[Any]:
        """A prediction for each example."""

    @abc.abstractmethod
    def score(self, predictions: Sequence[Any], examples: Sequence[Example]) -> Scores:
        """Computed once, over all the examples."""
