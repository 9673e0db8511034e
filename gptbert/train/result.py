"""A run's progress, its validation scores and its result."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptbert.console import note, short_scores
from gptbert.errors import require
from gptbert.model import Model
from gptbert.runs.spec import is_scoring
from gptbert.store.code import is_built_in
from gptbert.store.records import Difference
from gptbert.tasks.base import Objective, Supervised

if TYPE_CHECKING:
    from gptbert.train.trainer import Trainer

_GUESSING_MARGIN = 1.0  # nats. Fresh weights are a little worse than guessing too.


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


def with_remarks(validation: Validation, trainer: "Trainer") -> Validation:
    """Says in the protocol which model was scored, and if it is far from the run's best or worse than guessing."""
    progress, settings, remarks, details = trainer.progress, trainer.settings, [], validation.details
    last, best, loss = progress.step, progress.best_step, validation.metrics.get("loss", math.nan)
    if settings.keep == "best" and best is not None:
        which = f"the model of step {best:,} of {last:,}, chosen by {settings.keep_best}, so that score is optimistic; "
    elif last < trainer.steps:
        which = f"the last step's model (stopped early, at step {last:,} of {trainer.steps:,}); "
    else:
        which = "the last step's model; " * isinstance(trainer.task, Supervised)
    if settings.keep_best == "min:validation_loss" and progress.best_value is not None:
        lowest = -progress.best_value
        if loss - lowest > max(0.05, 0.02 * lowest):
            details = details | {"best": {"step": best, "loss": lowest}}
            remarks.append(f"its loss of {loss:.4g} is far above the {lowest:.4g} of the kept checkpoint {best:,}")
    if isinstance(trainer.task, Objective) and is_built_in(type(trainer.task)):
        shown, guessing = loss if validation.metrics else progress.loss or 0, math.log(trainer.model.config.vocab_size)
        if not shown < guessing + _GUESSING_MARGIN + math.log(2) * (not validation.metrics):  # the sentence task's
            remarks.append(f"its loss of {shown:.4g} is worse than the {guessing:.3g} of guessing")
    if remarks:
        note(f"The last model has overfitted or diverged: {', and '.join(remarks)}.")
    protocol = "; ".join([which + validation.protocol, *remarks])
    return dataclasses.replace(validation, protocol=protocol, details=details)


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
    flops: int | None = None  # None if a step was not counted
    is_stopping: bool = False

    def go_on(self, changes: list[Difference], kept_steps: list[int], steps: int) -> None:
        """With changed settings. A best score by another measure no longer counts. Scoring anew keeps the model."""
        only_scores = (self.is_stopping or self.step == steps) and all(map(is_scoring, changes))
        self.is_stopping, self.kept_steps = self.is_stopping and only_scores, [*self.kept_steps, *kept_steps]
        if any(is_scoring(each) or each.path[0] == "keep_best" for each in changes):
            self.kept_steps += [self.best_step] if self.best_step else []
            self.best_step, self.best_value, self.since_best = self.best_step if only_scores else None, None, 0

    def for_branch(self) -> "Progress":
        later = [step for step in self.kept_steps if step > self.step]
        return Progress(self.step, self.tokens, self.loss, self.skipped_steps, later, flops=self.flops)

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
            or recomputation. It is None if a step could not be counted.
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
