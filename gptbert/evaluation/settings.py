"""What `evaluate` is asked, and what it answers."""

import dataclasses
from typing import Any

from gptbert.console import short_scores
from gptbert.data.io.table_settings import TableSettings
from gptbert.devices.mesh import MeshShape
from gptbert.errors import require
from gptbert.model import Model
from gptbert.nn.config import Precision
from gptbert.prompting.engine import Benchmark
from gptbert.settings import check_fields, setting
from gptbert.store.files import PathLike
from gptbert.tasks.base import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(TableSettings):
    """The settings of `evaluate`."""

    model: str | PathLike | Model = setting(help="A run, a model folder or a Hugging Face Hub name.", parse=str)
    data: str | Any = setting(
        help="The data to score: files, folders, globs or tfds:NAME[:SPLIT].", parse=tuple[str, ...]
    )
    task: str | Task | Benchmark | None = setting(
        None, python="A task, a benchmark or its name. By default, the task that the model was fine-tuned for."
    )
    text: str | tuple[str, ...] = setting((), "The column of the text, or the two of a pair.", parse=tuple[str, ...])
    label: str | None = setting(None, "The column of the label.")
    encoding: str = setting("utf-8", "The text files' encoding.")
    limit: int | None = setting(
        None, "Score only the first N examples or documents, or the first N minimal pairs of each paradigm.", low=1
    )
    seq_len: int | None = setting(
        None, "The maximum sequence length in tokens; by default the longest pretrained on.", low=1
    )
    batch_size: int | None = setting(None, "The batch size; it changes no result.", low=1)
    seed: int = setting(0, "The seed for few-shot examples, sampling and masking.", low=0, high=2**32 - 1)
    shots: int = setting(0, "The number of few-shot examples before each item of a benchmark.", low=0)
    shared_shots: bool = setting(False, "Use the same few-shot examples for every item, which is much faster.")
    train: str | Any = setting(None, "The source of the few-shot examples; by default --data.", parse=tuple[str, ...])
    mesh: MeshShape | None = setting(
        None, "The device mesh, such as data=2,fsdp=2,tensor=2; by default chosen from the model's size.", parse=str
    )
    precision: Precision | None = setting(None, "The data type for computation; by default float32.")
    out: str | PathLike | None = setting(None, "Write every input and answer to this .jsonl file.", parse=str)

    def __post_init__(self) -> None:
        check_fields(self)


def refuse_unused(settings: Evaluate, *names: str, because: str) -> None:
    fields = {field.name: field.default for field in dataclasses.fields(settings)}
    given = [
        name
        for name in names
        if getattr(settings, name) is not fields[name] and (name == "train" or getattr(settings, name) != fields[name])
    ]
    require(not given, f"{', '.join(given)}: no effect {because}; leave it out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The scores of a model on a data set.

    Fields:
        metrics: The scores. Accuracies and similar scores are fractions.
        standard_errors: The standard errors of those metrics that have one.
        count: The number of examples or tokens that were scored.
        protocol: What was scored, and how.
        details: Further results, such as a confusion matrix or the accuracy for each paradigm.
        records: Every input, with the model's answer.
    """

    metrics: dict[str, float]
    standard_errors: dict[str, float]
    count: int
    protocol: str
    details: dict[str, Any]
    records: list[dict[str, Any]] = dataclasses.field(repr=False)

    def __repr__(self) -> str:
        return f"<Evaluation of {self.count:,}: {short_scores(self.metrics)}>"

    def summary(self) -> dict[str, Any]:
        """Everything but the records, as plain JSON."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "records"}
