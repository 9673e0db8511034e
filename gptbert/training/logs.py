"""metrics.jsonl and TensorBoard's files, and the clock behind their speeds."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptbert.store.files import finite_or_none, write_whole


class MetricsLog:
    def __init__(self, folder: Path, resumed_from: int) -> None:
        """Forgets what was logged after the checkpoint, since those steps are about to be taken again."""
        from tensorboardX import SummaryWriter

        path = folder / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a kill may have cut the last one short
        write_whole(path, b"".join(line + b"\n" for line in lines if json.loads(line)["step"] <= resumed_from))
        self._file = path.open("a")
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_from + 1, flush_secs=10)

    def write(self, entry: dict[str, Any]) -> None:
        print(json.dumps(finite_or_none(entry)), file=self._file, flush=True)
        for name, value in entry.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                self._board.add_scalar(name, value, entry["step"])

    def close(self) -> None:
        self._file.close()
        self._board.close()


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
