"""Schedules of the learning rate and the batch's size. They run on the host, so changing one compiles nothing."""

import dataclasses
import functools
import itertools
import math
from typing import Literal

ScheduleName = Literal["cosine", "linear", "constant", "bert", "gpt1"]


@dataclasses.dataclass(frozen=True)
class Schedule:
    shape: ScheduleName
    peak: float
    warmup: float  # steps
    steps: int  # where the decay ends
    floor: float = 0.0  # the rate from there on, as a share of the peak

    def __call__(self, done: int) -> float:
        """The rate of the update that follows `done` others."""
        left = max(0.0, 1 - done / self.steps)
        if self.shape == "gpt1":  # the released code multiplies the two ramps
            return self.peak * (min(1, done / self.warmup) if self.warmup else 1) * left
        warmup = int(self.warmup + 1e-9)
        if self.shape == "bert":  # the released code decays from step 0, so the rate drops when warm-up ends
            return self.peak * (done / warmup if done < warmup else left)
        if done < warmup:
            return self.peak * (done + 1) / warmup
        gone = min(1, (done - warmup) / max(1, self.steps - warmup))
        height = {"cosine": (1 + math.cos(math.pi * gone)) / 2, "linear": 1 - gone, "constant": 1}[self.shape]
        return self.peak * (self.floor + (1 - self.floor) * height)


@dataclasses.dataclass(frozen=True)
class Ramp:
    """A batch that grows. Its shape does not: the rows that it lacks are zeros, and count for nothing."""

    first: int
    full: int
    steps: int
    # If the run had another batch size before: the step at which this one took over, and that one.
    start: int = 0
    before: "Ramp | None" = None

    def size(self, done: int) -> int:
        if self.before and done < self.start:
            return self.before.size(done)
        return self._size(done)

    def _size(self, done: int) -> int:
        return self.full if done >= self.steps else self.first + (self.full - self.first) * done // self.steps

    def rows_before(self, done: int) -> int:
        if self.before and done < self.start:
            return self.before.rows_before(done)
        seen = self.before.rows_before(self.start) if self.before else 0
        return seen + self._rows(done) - self._rows(self.start)

    def _rows(self, done: int) -> int:
        return self._totals[min(done, self.steps)] + max(0, done - self.steps) * self.full

    @functools.cached_property
    def _totals(self) -> list[int]:
        return list(itertools.accumulate(map(self._size, range(self.steps)), initial=0))
