"""Running a model over many examples, in batches."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gptbert.console import progress
from gptbert.data.io.prefetch import one_ahead
from gptbert.devices.mesh import platform_of, row_shards
from gptbert.devices.sharding import by_rows
from gptbert.errors import require
from gptbert.nn import footprint
from gptbert.nn.network import Network, tokens_per_compile
from gptbert.store.weights import Params, on_host
from gptbert.tasks.base import Batch, Row
from gptbert.tasks.batching import (
    bucket_lengths,
    collate,
    fill_rows,
    fixed_lengths,
    padded_rows,
    row_lengths,
    worth_compiling,
)
from gptbert.tasks.parts import ModelParts, frozen_models

Function = Callable[[Network, Batch], Any]

_MANY_ROWS = 4096  # past which an accelerator gains from compiling three lengths


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(network: Network, function: Any, params: Params, batch: Batch) -> Any:
    method, *owner = function
    batch = {name: by_rows(array, network.execution.mesh) for name, array in batch.items()}
    return network.run(params, functools.partial(method, *owner), batch)


@dataclasses.dataclass(frozen=True)
class Runner:
    model: ModelParts
    batch_size: int | None = None  # by default enough examples to keep the device busy, if they fit in memory
    longest: int = 0  # of the rows of several calls, which on an accelerator then share one compilation
    passes: int | None = None  # how often the same rows will be run, if that is known

    def __post_init__(self) -> None:
        require(self.batch_size is None or self.batch_size >= 1, f"batch_size is {self.batch_size}; give 1 or more.")

    @functools.cached_property
    def network(self) -> Network:
        return self.model.network()

    @functools.cached_property
    def params(self) -> Params:
        """With those of the task's frozen models."""
        return self.model.params | frozen_models(self.model, self.model.execution.mesh)

    @property
    def compiles_slowly(self) -> bool:
        return platform_of(self.model.execution.mesh) != "cpu"

    def most_rows(self, usual: int, length: int, sequences: int = 1, cached: bool = False) -> int:
        """The batch size: `usual` rows on each device, or as many as its memory holds."""
        execution = self.model.execution
        fitting = footprint.inference(self.model.config, execution, length, cached).examples_that_fit(execution)
        return self.batch_size or max(1, min(usual, fitting // sequences)) * row_shards(execution.mesh)

    def batch_rows(self, rows: int, most: int) -> int:
        one_shape = self.longest and self.compiles_slowly
        return padded_rows(most if one_shape else rows, most, row_shards(self.model.execution.mesh))

    def batches(
        self, lengths: Sequence[int], limit: int, sequences: int = 1, cached: int | None = None
    ) -> Iterator[tuple[np.ndarray, int, int]]:
        """Which rows share a batch, and its padded size and length. Each length has one size, so one compilation.

        If the rows go through a key-value cache, `cached` tokens are in it before them.
        """
        padded, tokens = bucket_lengths(lengths, limit), 1024
        if self.compiles_slowly:
            shapes, tokens = 3 if len(lengths) > _MANY_ROWS else 1, 16384
            padded = fixed_lengths([max(length, self.longest) for length in lengths], limit, shapes)
        elif self.passes:
            padded = worth_compiling(padded, tokens_per_compile(self.model.config) / (self.passes * sequences))
        for length in np.unique(padded)[::-1].tolist():  # the longest first, so that a lack of memory shows at once
            indices = np.flatnonzero(padded == length)
            usual = tokens // (length * sequences)
            size = self.batch_rows(
                len(indices), self.most_rows(usual, length + (cached or 0), sequences, cached is not None)
            )
            yield from ((indices[start : start + size], size, length) for start in range(0, len(indices), size))

    def each_output(self, function: Function, rows: Sequence[Row]) -> Iterator[tuple[int, Any]]:
        """Each row's number, and its part of `function(network, batch)`. Sequence axes come back padded."""
        # A bound method is equal only to itself, so equal tasks would each compile it again.
        key = (function.__func__, function.__self__) if hasattr(function, "__func__") else (function,)  # type: ignore[attr-defined]
        if not rows:
            return
        sequences, done = int(np.prod(rows[0].arrays["tokens"].shape[:-1])), 0
        started = (
            (
                indices,
                _apply(self.network, key, self.params, fill_rows(collate([rows[i] for i in indices], length), size)),
            )
            for indices, size, length in self.batches(row_lengths(rows), self.model.config.context, sequences)
        )
        with progress("Running", len(rows), transient=True) as show:
            for indices, outputs in one_ahead(started):
                leaves, structure = jax.tree.flatten(on_host(outputs))
                for place, index in enumerate(indices.tolist()):
                    yield index, jax.tree.unflatten(structure, [leaf[place] for leaf in leaves])
                show(done := done + len(indices), f"{done:,} of {len(rows):,} inputs")

    def outputs(self, function: Function, rows: Sequence[Row]) -> list[Any]:
        found = dict(self.each_output(function, rows))
        return [found[index] for index in range(len(rows))]
