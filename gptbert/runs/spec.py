"""What a run is: plain, frozen data that holds everything that decides its result, and nothing about its devices.

A run is resumed, or counts as finished, if its stored spec equals the one that its settings resolve to now. A branch
is a spec with a parent. Code cannot be stored, so a spec holds what a user's code was seen to do.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from gptbert.errors import ChangedRunError, require
from gptbert.store.records import Difference, Json, describe, differences

CARRIED = "carried"  # the part of a data set's record that is kept for later starts, and is not compared

_UNCOMPARED = {"preset", "source", "defaults", "intervals", "rules", "versions"}
# These decide what a checkpoint's arrays mean, so they never change.
_FIXED = {
    "vocabulary", "vocabulary_fingerprint", "initial_weights", "parent", "labels", "freeze", "freeze_layers",
    "freeze_backbone", "transfer_layers", "keep_head",
}  # fmt: skip
_SCORING = {"validate", "validation", "validation_tokens", "dev", "scores"}
_LISTED = 20
_MEANINGS = {
    "program": "So your loss, block or optimiser, or something that it reads, has changed.",
    "samples": "So your batches or your schedule, or something that they read, have changed.",
    "replay": "So its first steps now give other numbers: your code or gptbert's has changed.",
    "scores": "So its weights now get other scores: your code or gptbert's has changed.",
}


class Parent(NamedTuple):
    """The checkpoint that a branch starts from."""

    run: str
    step: int
    fingerprint: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """Defaults that have no setting. A run keeps its own, and passes them on to its branches."""

    holds_out_files: bool = True  # a folder of training data does not give the files that are named as held out
    tokenised_by: str | None = None  # rules from `migration`, in place of the token cache's own
    validates_on_training_loss: bool = False  # with all its terms, and weighted by the mixture
    muon_matrices: str | None = None
    lamb_scales_vectors: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    # The model that it starts from.
    arch: Json
    vocabulary: list[Any] | None  # if it trains one: the kind, the size, and whether it is uncased
    vocabulary_fingerprint: str | None
    initial_weights: str | None
    parent: Parent | None

    # What it learns, and from what.
    task: Json
    data: Json  # from `Dataset.record`
    seed: int
    steps: int
    batch_size: int
    seq_len: int

    # How.
    optimizer: Any
    lr: float
    weight_decay: float
    betas: list[float]
    eps: float
    clip: float
    schedule: Any  # a name, or the values that a user's function gives
    warmup: float
    final_lr_ratio: float
    decay_steps: int | None
    cooldown: float
    cooldown_shape: str
    lr_multipliers: list[Any] | None
    weight_decays: list[Any] | None
    freeze: list[str]
    freeze_layers: int | None
    precision: str | None

    # Which model it keeps.
    keep: str
    keep_best: str | None
    patience: int | None
    validate_every: int | None  # only if validation can change the model
    validate: Json | None

    # A user's code.
    program: str | None  # a hash of what the loss, the block and the optimiser lower to
    hooks: Json  # a hash of the source and the fields of each
    record: Json  # `Trainer(record=...)`

    # Carried along, and not compared.
    preset: str | None
    source: list[str] | None  # of a model from the hub: its name, its commit, and how it was asked for
    defaults: list[str]  # the settings that the user did not give, which later starts take from here
    intervals: Json  # of validation, logs and checkpoints
    rules: Rules
    versions: Json  # `program` can be compared only with one that was lowered under the same

    @classmethod
    def read(cls, stored: Json) -> Self:
        typed: Json = {"parent": stored["parent"] and Parent(**stored["parent"]), "rules": Rules(**stored["rules"])}
        return cls(**stored | typed)

    @property
    def first_step(self) -> int:
        """How many steps its trunks took."""
        return self.parent.step if self.parent else 0

    def to_json(self) -> Json:
        return describe(vars(self) | {"parent": self.parent and self.parent._asdict(), "rules": vars(self.rules)})

    def compared(self) -> Json:
        """Moving a trunk or renaming a model changes nothing."""
        found = {name: value for name, value in self.to_json().items() if name not in _UNCOMPARED}
        found["arch"].pop("name")
        return found | {"parent": self.parent and list(self.parent[1:]), "data": _without_carried(found["data"])}

    def flat(self) -> Json:
        """All that decides the result, by dotted names such as `lr` and `task.rate`."""
        return dict(_leaves(self.compared() | {"rules": vars(self.rules)}))

    def changes_to(self, wanted: "Spec") -> list[Difference]:
        found = differences(self.compared(), wanted.compared())
        paths = {each.path for each in found}
        # A changed setting changes the program too, and a data set repeats some of the run's settings.
        is_explained = self.versions != wanted.versions or any(path[0] in ("arch", "task") for path in paths)
        return [
            each
            for each in found
            if not (each.path == ("program",) and is_explained)
            and not (each.path[0] == "data" and each.path[1:] in paths)
            and not ("samples" in each.path and None in (each.old, each.new))  # a step that only the longer run has
        ]


def is_length(change: Difference) -> bool:
    return change.path[-1] in ("steps", "epochs") and change.path[0] != "task"


def is_scoring(change: Difference) -> bool:
    return _setting_of(change) in _SCORING


def _setting_of(change: Difference) -> str:
    is_nested = change.path[:2] == ("task", "labels") or (change.path[0] == "data" and len(change.path) > 1)
    return change.path[is_nested]


def require_resumable(
    run: Any, changes: list[Difference], is_longer: bool, has_steps_left: bool, allowed: bool
) -> None:
    """Only more steps are accepted unless changes are `allowed`. With no step left, only the scoring can change."""
    refused = [each for each in changes if not (is_longer and is_length(each))]
    is_fixed = any(_setting_of(each) in _FIXED or not (has_steps_left or is_scoring(each)) for each in refused)
    remedy = "." if is_fixed else ", or pass --allow-changes to resume with these."
    lines = list(map(str, refused[:_LISTED])) + [f"and {len(refused) - _LISTED} more"] * (len(refused) > _LISTED)
    lines += [text for name, text in _MEANINGS.items() if any(name in each.path for each in refused)]
    require(
        not refused or (allowed and not is_fixed),
        f"The run in {run} was started with other settings or code:\n  " + "\n  ".join(lines) + "\n"
        f"Use another folder for a new run{remedy}",
        ChangedRunError,
    )


def _without_carried(record: Any) -> Any:
    is_branch = isinstance(record, dict)
    return {name: _without_carried(each) for name, each in record.items() if name != CARRIED} if is_branch else record


def _leaves(record: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
