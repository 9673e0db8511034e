"""What pretraining and fine-tuning hand to the loop, and what they get back."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gptbert.model import Model
from gptbert.store.weights import Params
from gptbert.tasks.base import Batch, Task
from gptbert.train.hyperparameters import Hyperparameters
from gptbert.train.step import StepConfig


@dataclasses.dataclass(frozen=True)
class Validation:
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    count: int = 0  # rows or examples
    protocol: str = "no validation data"
    standard_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    predictions: Sequence[Any] = ()  # for each dev set


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    start: Model  # with no parameters, for fresh weights
    task: Task
    recipe: Hyperparameters
    steps: int
    batch: Callable[..., Batch]  # after that many updates, whole or only the rows numbered; a pure function
    row_shape: tuple[int, int]  # sequences in a row, and the most tokens in one
    validate: Callable[[StepConfig, Params], Validation] = lambda program, params: Validation()
    validate_every: int = 0  # unless the settings say otherwise
    # What else decides the results: fingerprints of the data and the initial weights.
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    frozen: str | None = None  # a pattern for the paths of parameters that are used but not trained
    patience: int | None = None
    keep_best: str | None = None  # unless the settings say otherwise
    keeps_best: bool = False  # as the finished model
    conclude: Callable[[StepConfig, Model, Validation], tuple[Model, Validation]] | None = None  # on the model to be kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    model: Model = dataclasses.field(repr=False)
    out: Path
    step: int  # the last
    model_step: int  # that of `model` and `metrics`
    loss: float | None  # of the last batch
    metrics: dict[str, float]  # on the validation data
    standard_errors: dict[str, float]
    count: int
    protocol: str
    details: dict[str, Any]  # such as a confusion matrix
    tokens: int  # trained on, without padding
    skipped_steps: list[int]
    best_step: int | None
    resumed_from: int | None
    mesh: dict[str, int]
    microbatches: int

    @property
    def validation_loss(self) -> float | None:
        return self.metrics.get("loss")

    def summary(self) -> dict[str, Any]:
        """Everything but the model, as plain JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "model"}
        return fields | {"out": str(self.out), "validation_loss": self.validation_loss}
