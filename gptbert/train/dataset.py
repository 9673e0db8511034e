"""What the trainer asks of a data set, and a mixture of several."""

import abc
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gptbert.errors import require
from gptbert.model import Model
from gptbert.runs.folder import RunFolder
from gptbert.tasks.base import Batch, Task
from gptbert.tasks.batching import fill_rows
from gptbert.train.result import Validation

if TYPE_CHECKING:
    from gptbert.train.trainer import Trainer

BatchHistory = list[list[Any]]  # each batch size that a run has had: [its first step, the size, its ramp]

_SHARED = ("tokens", "lengths", "segments")


class Dataset(abc.ABC):
    """Gives a batch for each step. A subclass sets `batch_size` and defines `batch`. See also `gptbert.dataset`."""

    batch_size: int
    steps: int | None = None  # the length of a run, unless the trainer is told another
    model: Model | None = None  # the model to train, whose tokenizer made the batches
    task: Task | None = None  # the task that made the batches, with what it learned from them, such as the labels
    _epoch_steps: int | None = None  # between validations, by default

    @abc.abstractmethod
    def batch(self, step: int) -> Batch:
        """Returns NumPy arrays, including `tokens` and `lengths`, with at most `batch_size` examples on axis 0.

        `step` counts from 0. The batch must depend on nothing else: that is what lets a run resume.
        """

    def part(self, step: int, examples: np.ndarray) -> Batch:
        """Returns the examples of a batch that one host needs. Override it to avoid building the whole batch."""
        batch = self.batch(step)
        require({"tokens", "lengths"} <= batch.keys(), "A batch must hold `tokens` and `lengths`.")
        sizes = {len(array) for array in batch.values()}
        require(
            len(sizes) == 1 and max(sizes) <= self.batch_size,
            f"The arrays of batch {step} have {sorted(sizes)} examples; all need the same, at most {self.batch_size}.",
        )
        return {name: np.asarray(array)[examples[examples < len(array)]] for name, array in batch.items()}

    def validate(self, trainer: "Trainer") -> Any:
        """Returns the scores on the data set's own held-out examples, if it has any."""
        return Validation()

    @property
    def _example_shape(self) -> tuple[int, int]:
        """An example's sequences, and the most tokens in one."""
        shape = self.batch(0)["tokens"].shape
        return math.prod(shape[1:-1]), shape[-1]

    @property
    def _seq_len(self) -> int:
        return self._example_shape[1]

    def _record(self) -> dict[str, Any]:
        """What decides the batches, to be compared when a run is resumed."""
        return {"data": self}

    def _sources_of_batches(self) -> dict[str, Any]:
        """Those of the trainer's `seed`, `task` and `steps` of which the data set has its own."""
        return {}

    def _for_run(self, folder: RunFolder) -> "Dataset":
        """The data set as that run reads it, if the run has begun: by its rules, its defaults and its commits."""
        return self

    def _resized(self, history: BatchHistory) -> "Dataset":
        """The data set, continuing after the examples that were seen with earlier batch sizes."""
        require(
            len(history) == 1,
            f"{type(self).__name__} cannot resume with another batch size, as it would repeat or skip examples; "
            f"give {history[0][1]} again, or use another folder.",
        )
        return self


class Mixture(Dataset):
    """Each batch holds a batch of every data set, so their batch sizes are their weights.

    `tokens`, `lengths` and `segments` are padded to one length and shared. Any other key becomes `NAME/key`, with zeros
    for the other data sets' examples. `batch[NAME]` is true for that data set's real examples.
    """

    def __init__(self, datasets: Mapping[str, Dataset]) -> None:
        require(datasets and not datasets.keys() & set(_SHARED), f"Name one or more data sets, and none {_SHARED}.")
        self.datasets = dict(datasets)
        self.batch_size = sum(each.batch_size for each in datasets.values())
        models = [each.model for each in datasets.values() if each.model]
        require(
            len({each.tokenizer.fingerprint for each in models}) < 2,
            "The data sets have different vocabularies; build each from the `model` of the first.",
        )
        self.model = models[0] if models else None

    def batch(self, step: int) -> Batch:
        batches = {name: fill_rows(each.batch(step), each.batch_size) for name, each in self.datasets.items()}
        require(
            len({batch["tokens"].shape[1:-1] for batch in batches.values()}) == 1,
            "The data sets' examples have different numbers of sequences; set both_orders to False.",
        )
        length, first = max(batch["tokens"].shape[-1] for batch in batches.values()), 0
        mixed: Batch = {}
        for name, batch in batches.items():
            own_length, size = batch["tokens"].shape[-1], len(batch["tokens"])
            arrays = {key if key in _SHARED else f"{name}/{key}": array for key, array in batch.items()}
            for key, array in (arrays | {name: batch["lengths"] > 0}).items():
                if array.ndim > 1 and array.shape[-1] == own_length:  # it has a value for each position
                    array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - own_length)])
                mixed.setdefault(key, np.zeros((self.batch_size, *array.shape[1:]), array.dtype))
                mixed[key][first : first + size] = array
            first += size
        return mixed

    @property
    def _example_shape(self) -> tuple[int, int]:
        return max(each._example_shape for each in self.datasets.values())

    def _for_run(self, folder: RunFolder) -> "Mixture":
        self.datasets = {name: each._for_run(folder) for name, each in self.datasets.items()}
        return self

    def _record(self) -> dict[str, Any]:
        return {
            "data": [
                [name, each.batch_size, each._seq_len, each._sources_of_batches(), each._record()]
                for name, each in self.datasets.items()
            ]
        }
