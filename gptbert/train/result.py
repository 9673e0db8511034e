"""A run's progress, its validation scores and its result."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptbert.console import short_scores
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
    """Converts a dictionary of metrics or an `Evaluation`."""
    if isinstance(found, Mapping):
        return Validation({str(name): float(value) for name, value in found.items()}, 0, "by a function of your own")
    require(hasattr(found, "standard_errors"), f"validate returned {found!r:.60}; return a dictionary of metrics.")
    fields = (found.metrics, found.count, found.protocol, found.standard_errors, found.details)
    return found if isinstance(found, Validation) else Validation(*fields)


@dataclasses.dataclass
class Progress:
    """The counters that a checkpoint holds. They are kept on the host, where integers do not overflow."""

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
    """The trained model of a run, with its scores.

    Fields:
        model: The trained model.
        out: The run's folder.
        step: The last training step.
        model_step: The step that `model` and `metrics` come from. It is earlier if the best model was kept.
        loss: The training loss of the last batch.
        metrics: The validation scores, and any test scores under names that begin with `test_`.
        standard_errors: The standard errors of those metrics that have one.
        count: The number of validation examples or sequences.
        protocol: What was scored, and how.
        details: Further results, such as a confusion matrix.
        tokens: The number of tokens trained on, without padding.
        skipped_steps: The steps that were skipped for a NaN or infinite loss or gradient.
        best_step: The step with the best validation score, if the run tracked one.
        resumed_from: The step that this call resumed from, or None.
        mesh: The size of each axis of the device mesh.
        microbatches: The number of gradient accumulation steps.
        flops: The training FLOPs up to `step`: matrix products and attention, forward and backward, without padding
            or recomputation (see `gptbert.train.flops`). It is None with a block, backbone or loss of your own, an
            LSTM, frozen parameters or a head on lower layers, and for runs that began before FLOPs were recorded.
    """

    model: Model = dataclasses.field(repr=False)
    out: Path
    step: int
    model_step: int
    loss: float | None
    metrics: dict[str, float]
    standard_errors: dict[str, float]
    count: int
    protocol: str
    details: dict[str, Any]
    tokens: int
    skipped_steps: list[int]
    best_step: int | None
    resumed_from: int | None
    mesh: dict[str, int]
    microbatches: int
    flops: int | None = None

    def __repr__(self) -> str:
        scores = f", {short_scores(self.metrics)}" if self.metrics else ""
        loss = "" if self.loss is None else f", training loss {self.loss:.4g}"
        kept = f" (the model of step {self.model_step:,})" * (self.model_step != self.step)
        return f"<Result in {self.out}: {self.step:,} steps{loss}{kept}{scores}>"

    @property
    def validation_loss(self) -> float | None:
        return self.metrics.get("loss")

    def summary(self) -> dict[str, Any]:
        """Returns everything except the model, as plain JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "model"}
        return fields | {"out": str(self.out), "validation_loss": self.validation_loss}
