"""How far a run is, what a validation gives, and what the run gives."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptbert.errors import require
from gptbert.model import Model


@dataclasses.dataclass(frozen=True)
class Validation:
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    count: int = 0  # sequences or examples
    protocol: str = "no validation data"
    standard_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    predictions: Sequence[Any] = ()  # for each dev set

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictions"}


def as_validation(found: Any) -> Validation:
    """From a dictionary of metrics, or an `Evaluation`."""
    if isinstance(found, Mapping):
        return Validation({str(name): float(value) for name, value in found.items()}, 0, "by a function of your own")
    require(hasattr(found, "standard_errors"), f"validate returned {found!r:.60}; return a dictionary of metrics.")
    fields = (found.metrics, found.count, found.protocol, found.standard_errors, found.details)
    return found if isinstance(found, Validation) else Validation(*fields)


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds beside arrays. It is counted on the host, where integers do not overflow."""

    step: int = 0
    tokens: int = 0
    loss: float | None = None
    skipped_steps: list[int] = dataclasses.field(default_factory=list)
    kept_steps: list[int] = dataclasses.field(default_factory=list)
    best_step: int | None = None
    best_value: float | None = None
    since_best: int = 0  # validations
    flops: int | None = None  # None if a step could not be counted, or the checkpoint is older than the count

    def summary(self) -> dict[str, Any]:
        names = ("step", "tokens", "flops", "loss", "skipped_steps", "best_step")
        return {name: getattr(self, name) for name in names}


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
    flops: int | None = None  # of training, up to `step`; `gptbert.train.flops` states the convention

    @property
    def validation_loss(self) -> float | None:
        return self.metrics.get("loss")

    def summary(self) -> dict[str, Any]:
        """Everything but the model, as plain JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "model"}
        return fields | {"out": str(self.out), "validation_loss": self.validation_loss}
