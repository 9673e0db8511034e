"""Which sequence of which source each step of pretraining reads, over all the phases of a run and its trunks."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gptbert.data.tokens.order import hashed, interleave, rows_given, shuffled

_RESHUFFLED_TOKENS = 2**27  # at a time, so that a large corpus is still read a part at a time


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phase:
    """What a run reads from `step` on. A batch's shape is fixed: during the ramp, its missing sequences are zeros."""

    step: int
    seed: int
    weights: Mapping[str, float]  # of the sources, each named by its content and the sequence length
    batch_size: int
    ramp_steps: int  # the batch grows from `ramp_from`, over the run's first steps
    ramp_from: int
    length: float  # the mean number of tokens in a sequence, without padding

    def size(self, step: int) -> int:
        growth = self.batch_size - self.ramp_from
        return self.batch_size if step >= self.ramp_steps else self.ramp_from + growth * step // self.ramp_steps

    def rows(self, step: int) -> int:
        """How many sequences the phase has read before `step`."""
        return self._rows_since_start(step) - self._rows_since_start(self.step)

    def _rows_since_start(self, step: int) -> int:
        return self._ramp[min(step, self.ramp_steps)] + max(0, step - self.ramp_steps) * self.batch_size

    @functools.cached_property
    def _ramp(self) -> list[int]:
        return list(itertools.accumulate(map(self.size, range(self.ramp_steps)), initial=0))


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a source has been read, and in which order."""

    seed: int
    order: str
    count: int = 0
    later_seeds: Sequence[Sequence[int]] = ()  # each with the count from which it shuffles what was still unread

    def with_seed(self, seed: int) -> "Position":
        current = self.later_seeds[-1][1] if self.later_seeds else self.seed
        later = [*self.later_seeds, [self.count, seed]]
        return self if seed == current else dataclasses.replace(self, later_seeds=later)

    def in_order(self, counts: np.ndarray, windows: int, stride: int) -> np.ndarray:
        """Where those rows lie in the source's first order. An epoch has that many `windows`."""
        part = max(1, _RESHUFFLED_TOKENS // stride)
        for first, seed in reversed(self.later_seeds):
            epoch_starts = counts // windows * windows
            unread = np.maximum(first, epoch_starts)
            starts = unread + (counts - unread) // part * part
            sizes, counts = np.minimum(part, epoch_starts + windows - starts), counts - starts
            for size in np.unique(sizes).tolist():
                counts[sizes == size] = shuffled(counts[sizes == size], size, hashed(seed, starts)[sizes == size])
            counts += starts
        return counts


class Reading:
    """`start` has the positions that the model's earlier pretraining reached. Every source reads on from there."""

    def __init__(self, start: Mapping[str, Any], phases: Sequence[Mapping[str, Any]]) -> None:
        self.phases = [Phase(**each) for each in phases]
        positions, row, before = {name: Position(**each) for name, each in start.items()}, 0, None
        self._starts: list[tuple[int, dict[str, Position]]] = []  # of each phase: its first row, and the positions
        for phase in self.phases:
            if before:
                positions = self._reached(len(self._starts) - 1, phase.step)
                same_mixture = list(before.weights.items()) == list(phase.weights.items())
                row = row + before.rows(phase.step) if same_mixture else 0
            # A new order has a new name, so that a source which is read at another length does not begin alike.
            suffix = f" after {len(positions)}" if positions else ""
            positions = positions | {
                name: positions.get(name, Position(phase.seed, f"training {index}{suffix}")).with_seed(phase.seed)
                for index, name in enumerate(phase.weights)
            }
            self._starts.append((row, positions))
            before = phase

    def _index(self, step: int) -> int:
        return bisect.bisect_right(self.phases, step, key=lambda phase: phase.step) - 1

    def at(self, step: int) -> Phase:
        return self.phases[self._index(step)]

    def _reached(self, index: int, step: int) -> dict[str, Position]:
        phase, (row, positions) = self.phases[index], self._starts[index]
        weights = list(phase.weights.values())
        read = rows_given(row + phase.rows(step), weights) - rows_given(row, weights)
        return positions | {
            name: dataclasses.replace(positions[name], count=positions[name].count + count)
            for name, count in zip(phase.weights, read.tolist(), strict=True)
        }

    def positions(self, step: int) -> dict[str, Any]:
        """After that many steps, as plain JSON."""
        return {name: dataclasses.asdict(each) for name, each in self._reached(self._index(step), step).items()}

    def rows(self, step: int, examples: np.ndarray) -> Iterator[tuple[str, Position, np.ndarray, np.ndarray]]:
        """For each source in those examples of a batch: its name and position, which examples, and their counts."""
        phase, (row, positions) = self.at(step), self._starts[self._index(step)]
        names, weights = list(phase.weights), list(phase.weights.values())
        sources, counts = interleave(row + phase.rows(step) + examples, weights)
        counts -= rows_given(row, weights)[sources]
        for source in np.unique(sources):
            position, places = positions[names[source]], np.flatnonzero(sources == source)
            yield names[source], position, places, position.count + counts[places]

    def tokens(self, step: int) -> float:
        """How many the steps before `step` hold."""
        begun = [each for each in self.phases if each.step < step]
        ends = [*(each.step for each in begun[1:]), step]
        return sum(each.rows(end) * each.length for each, end in zip(begun, ends, strict=False))

    def steps_for(self, tokens: float) -> int:
        """The fewest steps that hold that many tokens."""
        return bisect.bisect_left(range(2**32), tokens, key=self.tokens)


def positions_after(carried: Mapping[str, Any], step: int) -> dict[str, Any]:
    """From what a run's record carries of its data. Only pretraining has positions."""
    return Reading(carried["positions"], carried["phases"]).positions(step) if "positions" in carried else {}
