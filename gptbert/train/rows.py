"""An objective's rows, by number."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from gptbert.data.tokens.order import Windows, interleave, window_count
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require
from gptbert.tasks.base import Batch, Layout, Objective


@dataclasses.dataclass(frozen=True)
class Rows:
    objective: Objective
    layout: Layout

    @property
    def stride(self) -> int:
        return self.objective.stride(self.layout.seq_len)

    def training(self, mixture: list[tuple[Stream, float]], seed: int, numbers: np.ndarray) -> Batch:
        sources, counts = interleave(numbers, [weight for _, weight in mixture])
        parts = [
            self._batch(mixture[source][0], counts[sources == source], seed, f"training {source}")
            for source in np.unique(sources)
        ]
        if len(parts) == 1:
            return parts[0]
        in_order = np.argsort(np.argsort(sources, kind="stable"))
        return {name: np.concatenate([part[name] for part in parts])[in_order] for name in parts[0]}

    def validation(self, stream: Stream, tokens: int, batch_size: int) -> Iterator[Batch]:
        """The same rows and masks every time, whatever the run's seed and batch size."""
        rows = min(window_count(stream, self.stride), -(-tokens // self.stride))
        for first in range(0, rows, batch_size):
            yield self._batch(stream, np.arange(first, min(rows, first + batch_size)), 0, "validation")

    def _batch(self, stream: Stream, counts: np.ndarray, seed: int, purpose: str) -> Batch:
        batch = self.objective.batch(Windows.numbered(stream, self.stride, counts, seed, purpose), self.layout)
        require({"tokens", "lengths"} <= batch.keys(), "An objective's batch must hold `tokens` and `lengths`.")
        self.layout.tokenizer.checked(batch["tokens"])
        return batch
