"""Running a model over many rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gptbert.console import progress
from gptbert.devices.mesh import platform_of, row_shards
from gptbert.devices.sharding import by_rows
from gptbert.errors import require
from gptbert.nn.network import Network
from gptbert.store.weights import Params, on_host
from gptbert.tasks.batching import bucket_lengths, collate, fill_rows, padded_rows, row_lengths
from gptbert.tasks.parts import ModelParts
from gptbert.tasks.protocol import Batch, Row

Function = Callable[[Network, Batch], Any]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(network: Network, function: Any, params: Params, batch: Batch) -> Any:
    method, *owner = function
    batch = {name: by_rows(array, network.execution.mesh) for name, array in batch.items()}
    return network.run(params, functools.partial(method, *owner), batch)


@dataclasses.dataclass(frozen=True)
class Runner:
    model: ModelParts
    batch_size: int | None = None  # by default as many rows as make a good number of tokens

    def __post_init__(self) -> None:
        require(self.batch_size is None or self.batch_size >= 1, f"batch_size is {self.batch_size}; give 1 or more.")

    @functools.cached_property
    def network(self) -> Network:
        return self.model.network()

    def batches(self, lengths: Sequence[int], limit: int, sequences: int = 1) -> Iterator[tuple[np.ndarray, int, int]]:
        """Which rows share a batch, and its padded size and length. Each length has one size, so one compilation."""
        mesh, padded = self.model.execution.mesh, bucket_lengths(lengths, limit)
        shards, tokens = row_shards(mesh), 1024 if platform_of(mesh) == "cpu" else 16384
        for length in np.unique(padded)[::-1].tolist():  # the longest first, so that a lack of memory shows at once
            indices = np.flatnonzero(padded == length)
            most = self.batch_size or max(1, tokens * shards // (length * sequences))
            size = padded_rows(len(indices), most, shards)
            yield from ((indices[start : start + size], size, length) for start in range(0, len(indices), size))

    def each_output(self, function: Function, rows: Sequence[Row]) -> Iterator[tuple[int, Any]]:
        """Each row's number, and its part of `function(network, batch)`. Sequence axes come back padded."""
        # A bound method is equal only to itself, so equal tasks would each compile it again.
        key = (function.__func__, function.__self__) if hasattr(function, "__func__") else (function,)  # type: ignore[attr-defined]
        if not rows:
            return
        sequences, done = int(np.prod(rows[0].arrays["tokens"].shape[:-1])), 0
        with progress("Running", len(rows), transient=True) as show:
            for indices, size, length in self.batches(row_lengths(rows), self.model.config.context, sequences):
                batch = fill_rows(collate([rows[index] for index in indices], length), size)
                leaves, structure = jax.tree.flatten(on_host(_apply(self.network, key, self.model.params, batch)))
                for place, index in enumerate(indices.tolist()):
                    yield index, jax.tree.unflatten(structure, [leaf[place] for leaf in leaves])
                show(done := done + len(indices), f"{done:,} of {len(rows):,} rows")

    def outputs(self, function: Function, rows: Sequence[Row]) -> list[Any]:
        found = dict(self.each_output(function, rows))
        return [found[index] for index in range(len(rows))]
