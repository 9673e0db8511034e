"""What classification and regression share: one label for a whole text or pair."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gptbert.data.datasets.examples import Example
from gptbert.errors import UsageError, require
from gptbert.nn.config import Config
from gptbert.settings import setting
from gptbert.tasks.base import Layout, Row
from gptbert.tasks.formats import Format, stacked
from gptbert.tasks.supervised.with_head import TaskWithHead


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceLevelTask(TaskWithHead):
    both_orders: bool | None = setting(
        None,
        "Encode a pair in both orders and add the hidden states; the default for GPT on similarity, MRPC and QQP.",
    )
    texts: int | None = None  # in each example; learned from the training set

    @abc.abstractmethod
    def target(self, example: Example) -> Any: ...

    def is_similarity(self, example: Example) -> bool:
        return example.unordered

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        texts, both_orders = len(examples[0].texts), self.both_orders
        require(texts == 2 or not both_orders, "both_orders needs pairs of texts; leave it out.")
        if both_orders is None:
            both_orders = config.family == "gpt" and texts == 2 and self.is_similarity(examples[0])
        return dataclasses.replace(super().fitted(examples, config), texts=texts, both_orders=both_orders)

    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        encoded = iter(layout.tokenizer.encode_batch([text.strip() for example in examples for text in example.texts]))
        form, rows = Format(layout), []
        for number, example in enumerate(examples):
            texts = [next(encoded) for _ in example.texts]
            if len(texts) not in ((self.texts,) if self.texts else (1, 2)) or len(texts) > 2:
                takes = self.texts if self.texts in (1, 2) else "one, or a pair"
                advice = " In Python, give a list of pairs, as in [(first, second)]." * (self.texts == 2)
                raise UsageError(f"{example.where} has {len(texts)} text(s); the model takes {takes}.{advice}")
            row = stacked([form.row(*texts), form.row(*texts[::-1])], 2) if self.both_orders else form.row(*texts)
            target: Any = None if example.label is None else self.target(example)  # refuses a bad label early
            if training and np.ndim(target):  # its axis is not the sequence's, so it must not be padded
                row = row._replace(fixed={**row.fixed, "labels": target})
            elif training:
                row.arrays["labels"] = target
            rows.append(row._replace(example=number))
        return rows
