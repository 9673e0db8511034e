"""What the loop needs a clock for: its speed, and when to save or stop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gptbert.devices import hosts, stopping

_SECONDS_BETWEEN_VOTES = 0.25


class Speedometer:
    """Speed over the steps since it was last read, leaving out compiling, validating and saving."""

    def __init__(self) -> None:
        self._since, self._steps, self._real, self._padded = time.perf_counter(), 0, 0, 0

    def count(self, real_tokens: int, padded_tokens: int) -> None:
        self._steps, self._real, self._padded = self._steps + 1, self._real + real_tokens, self._padded + padded_tokens

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._since
        speeds = {
            "seconds": seconds / self._steps,
            "tokens_per_second": self._real / seconds,
            "padded_tokens_per_second": self._padded / seconds,
        }
        self._since, self._steps, self._real, self._padded = self._since + seconds, 0, 0, 0
        return speeds

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start


class Vote:
    """Whether to stop, by any host's signal; whether to save, by the first host's clock; and whether saving is over."""

    def __init__(self, minutes: float) -> None:
        self._seconds, self._next, self._gap = 60 * minutes, 0, 1
        self._saved = self._voted = time.monotonic()

    def saved(self) -> None:
        self._saved = time.monotonic()

    def take(self, step: int, is_saving: bool) -> tuple[bool, bool, bool]:
        if step < self._next:
            return False, False, False
        now = time.monotonic()
        # Quick steps share a vote, so that hosts do not spend their time waiting for each other.
        gap = min(2 * self._gap, 1 + int(self._gap * _SECONDS_BETWEEN_VOTES / (now - self._voted + 1e-9)))
        signals, due, saving, gaps = zip(
            *hosts.exchange([stopping.asked(), 0 < self._seconds <= now - self._saved, is_saving, gap]), strict=True
        )
        self._gap, self._voted = gaps[0] if len(gaps) > 1 else 1, now
        self._next = step + self._gap
        return any(signals), due[0], not any(saving)
