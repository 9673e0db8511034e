"""Choosing among candidates: a sequence for each, and a softmax over their scores."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import softmax

from gptbert.data.datasets.choices import read_choices
from gptbert.data.datasets.examples import Example
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.metrics.classes import checked_for_collapse, confusion
from gptbert.metrics.scores import Scores, means
from gptbert.nn.network import Network
from gptbert.settings import setting
from gptbert.tasks.base import Batch, Layout, Row, Term
from gptbert.tasks.formats import Format, stacked
from gptbert.tasks.supervised.with_head import TaskWithHead, mean_over
from gptbert.text.tokenizer import needs_space


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice(TaskWithHead):
    """Multiple choice: each candidate is scored with its context, and a softmax compares them."""

    candidates: tuple[str, ...] = setting(
        (), "The columns of the answer choices, or one column that holds a list of them."
    )

    adjustable = ("candidates",)
    bert_recipe = (("batch_size", 16),)

    @property
    def width(self) -> int:
        return 1

    def read(self, source: Source) -> list[Example]:
        return read_choices(source, self.candidates)

    def example(self, given: Any, where: str) -> Example:
        """A context, or a passage and a question, and then a list of candidates; or one context and the rest."""
        texts = super().example(given, where).texts
        before = len(texts) - len(given[-1]) if isinstance(given[-1], list | tuple) else 1
        require(before in (1, 2) and len(texts) > before + 1, f"{where} must be a context and two or more candidates.")
        return Example((*texts[:before], *[""] * (2 - before), *texts[before:]), None, where)

    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        form, most, rows = Format(layout), max(len(example.texts) for example in examples) - 2, []
        space = " " * needs_space(layout.tokenizer)
        for number, example in enumerate(examples):
            passage, question, *candidates = map(str.strip, example.texts)
            ids = layout.tokenizer.encode_batch([passage, space * bool(passage and question) + question, *candidates])
            sequences = []
            for candidate in ids[2:]:  # the passage gives way, so that the question stays
                kept = max(0, form.room(2) - len(ids[1]) - min(len(candidate), form.room(2) // 2))
                sequence = form.row(np.concatenate([layout.tokenizer.usage.cut(ids[0], kept), ids[1]]), candidate)
                sequences.append(sequence._replace(truncated=sequence.truncated or kept < len(ids[0])))
            rows.append(stacked(sequences, most)._replace(example=number))
            if training:
                rows[-1].arrays["labels"] = np.int32(example.label)
        return rows

    def joined(self, x_BSF: Array) -> Array:
        return x_BSF

    def dropped(self, network: Network, x: Array) -> Array:
        """GPT-1 drops the same features of all the candidates."""
        shared = network.config.family == "gpt"
        return x * super().dropped(network, jnp.ones_like(x[:, :1])) if shared else super().dropped(network, x)

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        scores_BS = jnp.where(batch["sequence_lengths"] > 0, logits[..., 0], -1e30)
        return mean_over(
            optax.softmax_cross_entropy_with_integer_labels(scores_BS, batch["labels"]), batch["lengths"] > 0
        )

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        predictions = []
        for scores_S1, example in zip(logits, examples, strict=True):
            shares = softmax(scores_S1[: len(example.texts) - 2, 0].astype(np.float64))
            best = int(shares.argmax())
            predictions.append({"choice": best, "text": example.texts[2 + best], "probabilities": shares.tolist()})
        return predictions

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        gold, predicted = [example.label for example in examples], [each["choice"] for each in predictions]
        counts = [len(example.texts) - 2 for example in examples]
        chance = float(np.mean(np.divide(1, counts)))
        scores = means({"accuracy": np.equal(gold, predicted).tolist()}, f"chance is {chance:.3f}")
        scores.details["baseline"] = {"accuracy": chance}
        scores.details.update(confusion(gold, predicted, list(map(str, range(max(counts))))))
        return checked_for_collapse(scores, [f"candidate {index}" for index in predicted])
