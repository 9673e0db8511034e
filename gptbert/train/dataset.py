"""What the trainer asks of a data set, and a mixture of several."""

import abc
import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gptbert.errors import ChangedRunError, require
from gptbert.model import Model
from gptbert.store.records import describe, digest
from gptbert.tasks.base import Batch, Task
from gptbert.tasks.batching import fill_rows
from gptbert.train.earlier import Earlier
from gptbert.train.result import Validation

if TYPE_CHECKING:
    from gptbert.train.trainer import Trainer

_SHARED = ("tokens", "lengths", "segments")


def sampled_steps(steps: int) -> list[int]:
    """The first ones, and then ever fewer. Those of a longer run begin with those of a shorter one."""
    chosen = [0]
    while (step := max(chosen[-1] + 1, int(chosen[-1] * 1.125))) < steps:
        chosen.append(step)
    return chosen


def batch_hash(batch: Batch) -> str:
    return digest({name: np.asarray(array) for name, array in batch.items()})


class Dataset(abc.ABC):
    """Gives a batch for each step. A subclass sets `batch_size` and defines `batch`. See also `gptbert.dataset`."""

    batch_size: int
    steps: int | None = None  # the length of a run, unless the trainer is told another
    model: Model | None = None  # the model to train, whose tokenizer made the batches
    task: Task | None = None  # the task that made the batches, with what it learned from them, such as the labels
    epoch_steps: int | None = None  # between validations, by default
    main_metric: str | None = None  # by which the best checkpoint is chosen, such as min:validation_loss
    keep_steps: tuple[int, ...] = ()  # whose checkpoints are kept, beside those that the settings name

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

    def example_shape(self) -> tuple[int, int]:
        """Returns the number of sequences in an example, and the most tokens in one."""
        shape = self.part(0, np.arange(1))["tokens"].shape
        return math.prod(shape[1:-1]), shape[-1]

    def record(self, steps: int) -> dict[str, Any]:
        """Returns plain JSON for all that decides the batches. A run is resumed or reused only if it is the same.

        By default it has hashes of some batches, and of the class's `fingerprint` property if there is one.
        What is under the key "carried" is not compared, and comes back in `for_run`.
        """
        own = {name: value for name, value in describe(self).items() if name in ("code", "fingerprint")}
        return own | {"samples": {str(step): batch_hash(self.batch(step)) for step in sampled_steps(steps)}}

    def for_run(self, earlier: Earlier | None) -> "Dataset":
        """Returns the data set that goes on from a stored run, or that starts a new one."""
        stored = earlier.spec.data.get("batch_size") if earlier and earlier.step else None
        require(
            stored in (None, self.batch_size),
            f"{type(self).__name__} cannot resume {earlier and earlier.folder} with another batch size, as it would "
            f"repeat or skip examples; give {stored} again, or use another folder.",
            ChangedRunError,
        )
        return self


def record_of(data: Dataset, steps: int) -> dict[str, Any]:
    record = data.record(steps)
    return {"batch_size": data.batch_size, "seq_len": record.get("seq_len") or data.example_shape()[1]} | record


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

    def example_shape(self) -> tuple[int, int]:
        return max(each.example_shape() for each in self.datasets.values())

    def record(self, steps: int) -> dict[str, Any]:
        parts = {name: record_of(each, steps) for name, each in self.datasets.items()}
        own = {} if type(self) is Mixture else {"samples": super().record(steps)["samples"]}
        return own | {"order": list(parts), "parts": parts, "seq_len": max(each["seq_len"] for each in parts.values())}

    def for_run(self, earlier: Earlier | None) -> "Mixture":
        mixed = copy.copy(self)
        mixed.datasets = {name: each.for_run(earlier and earlier.part(name)) for name, each in self.datasets.items()}
        mixed.batch_size += sum(mixed.datasets[name].batch_size - old.batch_size for name, old in self.datasets.items())
        return mixed
