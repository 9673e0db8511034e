"""Running a model over many rows, and a fine-tuned model's predictions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gptbert.console import note
from gptbert.data.examples import Example
from gptbert.devices.mesh import ROWS, row_shards
from gptbert.errors import UsageError
from gptbert.nn.network import Network
from gptbert.store.weights import Params
from gptbert.tasks.formats import collate, fill_rows
from gptbert.tasks.parts import ModelParts
from gptbert.tasks.protocol import Batch, Layout, Row, Supervised


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(network: Network, function: Any, params: Params, batch: Batch) -> jax.Array:
    method, *owner = function
    return network.run(params, functools.partial(method, *owner), batch)


def run_rows(
    network: Network, params: Params, function: Callable[..., Any], rows: Sequence[Row], limit: int, batch_size: int
) -> list[np.ndarray]:
    """`function(network, batch)` for each row, in the rows' order. Rows of like length share a batch."""
    mesh, shards = network.execution.mesh, row_shards(network.execution.mesh) if network.execution.mesh else 1
    size = -(-min(batch_size, 1 << (len(rows) - 1).bit_length()) // shards) * shards
    # A bound method is equal only to itself, so equal tasks would each compile it again.
    key = (function.__func__, function.__self__) if hasattr(function, "__func__") else (function,)  # type: ignore[attr-defined]
    order = np.argsort([row.arrays["tokens"].shape[-1] for row in rows], kind="stable")
    outputs: list[Any] = [None] * len(rows)
    for start in range(0, len(rows), size):
        indices = order[start : start + size]
        batch = fill_rows(collate([rows[index] for index in indices], limit), size)
        batch = jax.device_put(batch, mesh and NamedSharding(mesh, PartitionSpec(ROWS)))
        for index, output in zip(indices, np.asarray(_apply(network, key, params, batch)), strict=False):
            outputs[index] = output
    return outputs


def predict(model: ModelParts, texts: Sequence[str | Sequence[str]], batch_size: int) -> list[Any]:
    if not isinstance(model.task, Supervised):
        raise UsageError("This model has no task's head to predict with; fine-tune it first.")
    examples = [
        Example((text,) if isinstance(text, str) else tuple(text), None, f"Input {i + 1}")
        for i, text in enumerate(texts)
    ]
    length = model.seq_len or model.config.context
    rows = model.task.encode(examples, Layout(model.config, model.tokenizer, length))
    if truncated := sum(row.truncated for row in rows):
        note(f"{truncated:,} of {len(rows):,} inputs are cut to {length} tokens, as in fine-tuning.")
    return model.task.decode(
        run_rows(model.network(), model.params, model.task.outputs, rows, length, batch_size), examples
    )
