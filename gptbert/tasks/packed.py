"""Training rows as a few flat arrays, which take little memory and are stored and read at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.tasks.base import Row


class PackedRows(Sequence[Row]):
    """The rows lose their `origin`, which only prediction needs."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays, self._bounds = arrays, np.concatenate([[0], np.cumsum(arrays["row/length"])])
        self._names = [(key, *key.split("/", 1)) for key in sorted(arrays) if not key.startswith("row/")]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "PackedRows":
        """All rows must have the same arrays, of the same shape but for the length of the sequence."""
        arrays = {
            "row/length": np.array([row.arrays["tokens"].shape[-1] for row in rows]),
            "row/example": np.array([row.example for row in rows]),
            "row/truncated": np.array([row.truncated for row in rows], bool),
        }
        for name, first in rows[0].arrays.items():
            values = [row.arrays[name] for row in rows]
            if np.ndim(first):
                arrays[f"sequence/{name}"] = np.ascontiguousarray(np.concatenate(values, axis=-1))
                assert arrays[f"sequence/{name}"].shape[-1] == arrays["row/length"].sum()
            else:
                arrays[f"scalar/{name}"] = np.array(values)
        return cls(arrays | {f"fixed/{name}": np.array([row.fixed[name] for row in rows]) for name in rows[0].fixed})

    @property
    def lengths(self) -> list[int]:
        return self.arrays["row/length"].tolist()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[each] for each in index]
        span = slice(*self._bounds[index : index + 2])
        arrays: dict[str, Any] = {}
        fixed: dict[str, Any] = {}
        for key, kind, name in self._names:
            values = self.arrays[key]
            (fixed if kind == "fixed" else arrays)[name] = values[..., span] if kind == "sequence" else values[index]
        return Row(arrays, int(self.arrays["row/example"][index]), bool(self.arrays["row/truncated"][index]), fixed)
