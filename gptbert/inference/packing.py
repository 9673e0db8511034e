"""Packing short texts into full sequences, so that a CPU computes no padding and compiles one shape."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.inference.runner import Runner
from gptbert.nn.network import Network
from gptbert.tasks.base import Batch, Row
from gptbert.tasks.batching import row_lengths
from gptbert.tasks.supervised.with_head import chosen_layers

_LENGTH = 64  # up to here attention costs little beside the dense layers
_FEWEST = 64  # texts


def worth_packing(runner: Runner, rows: Sequence[Row]) -> list[int]:
    """Returns the indices of the rows to pack. A user's own block might mix nearby positions, so it gets none."""
    config = runner.model.config
    if runner.compiles_slowly or runner.batch_size or config.block or config.backbone or config.context < _LENGTH:
        return []
    short = [index for index, length in enumerate(row_lengths(rows)) if length <= _LENGTH]
    return short if len(short) >= _FEWEST else []


def packed_states(
    runner: Runner, rows: Sequence[Row], indices: Sequence[int], layers: tuple[int, ...]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each of those rows' number, and the states of its tokens in `layers`, side by side."""
    lengths = row_lengths(rows)
    groups = _groups(indices, lengths)
    packed = [_joined([rows[index] for index in group]) for group in groups]
    for number, states_TF in runner.each_output(_States(layers).compute, packed):
        ends = np.cumsum([lengths[index] for index in groups[number]])
        yield from zip(groups[number], np.split(states_TF, ends), strict=False)


@dataclasses.dataclass(frozen=True)
class _States:
    layers: tuple[int, ...]

    def compute(self, network: Network, batch: Batch) -> Array:
        kept: list[Array] = []
        places = {"documents_BT": batch["documents"], "positions_BT": batch["positions"]}
        last_BTD = network(batch["tokens"], None, batch.get("segments"), kept=kept, **places)
        return jnp.concatenate(chosen_layers([*kept, last_BTD], self.layers), axis=-1)


def _groups(indices: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
    """Each takes the longest text that still fits, again and again."""
    waiting: list[list[int]] = [[] for _ in range(_LENGTH + 1)]
    for index in indices:
        waiting[lengths[index]].append(index)
    groups: list[list[int]] = []
    while any(waiting):
        groups.append([])
        room = _LENGTH
        while length := next((each for each in range(room, 0, -1) if waiting[each]), 0):
            groups[-1].append(waiting[length].pop())
            room -= length
    return groups


def _joined(rows: Sequence[Row]) -> Row:
    """The padding is document 0."""
    lengths = row_lengths(rows)
    names = [name for name in ("tokens", "segments") if name in rows[0].arrays]
    parts: dict[str, Any] = {name: [row.arrays[name] for row in rows] for name in names}
    parts["documents"] = [np.repeat(np.arange(1, len(rows) + 1), lengths)]
    parts["positions"] = list(map(np.arange, lengths))
    padding = np.zeros(_LENGTH - sum(lengths), np.int32)
    return Row({name: np.concatenate([*each, padding], dtype=np.int32) for name, each in parts.items()})
