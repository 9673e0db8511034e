"""What the trainer asks of a pretraining objective or a fine-tuning task. It knows none of them by name."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import flax.linen as nn
import numpy as np

from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.io.source import Source
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require
from gptbert.metrics.scores import Scores
from gptbert.nn.config import Config
from gptbert.nn.network import Network
from gptbert.nn.terms import Term as Term
from gptbert.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gptbert.tasks.parts import ModelParts

Batch = dict[str, Any]  # arrays with rows first; `tokens` and `lengths` are among them


class Layout(NamedTuple):
    """The model and the sequence length that a task encodes its inputs for."""

    config: Config
    tokenizer: Tokenizer
    seq_len: int

    def row(self, first: str, second: str | None = None) -> "Row":
        """A text or a pair with special tokens, cut to `seq_len`: `tokens`, `lengths` and perhaps `segments`."""
        from gptbert.tasks.formats import Format

        return Format(self).row(*self.tokenizer.encode_batch([first] if second is None else [first, second]))


@dataclasses.dataclass(frozen=True)
class Auxiliary:
    """A second model that a loss runs, such as a teacher or a generator. A `Config` gives it fresh weights.

    It shares the run's precision and mesh. A trained one also has dropout, and is saved with the task's head.
    """

    model: "ModelParts | Config"
    _: dataclasses.KW_ONLY
    frozen: bool = False
    tie_embeddings: bool = False  # it uses, and trains, the main model's token embeddings

    def __post_init__(self) -> None:
        require(
            not (self.frozen and (self.tie_embeddings or isinstance(self.model, Config))),
            "A frozen auxiliary model needs trained weights, embeddings included; give a Model, and no tie_embeddings.",
        )


class Task(abc.ABC):
    """Subclass as a frozen dataclass: a run records its fields and its code."""

    # Set it if an example's loss depends on the others in its batch, as with in-batch negatives.
    couples_examples: ClassVar[bool] = False

    def head(self, config: Config) -> nn.Module | None:
        """Layers of the task's own, which `loss` reaches as `network.head`."""
        return None

    def auxiliary_models(self, config: Config) -> Mapping[str, Auxiliary]:
        """Other models by name, which `loss` reaches as `network.model(name)`."""
        return {}

    @abc.abstractmethod
    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        """Rows of all zeros fill a batch that the devices do not divide. They must add to no total or count."""


class Objective(Task):
    """A pretraining task, whose sequences are windows of running text."""

    uses_boundaries: ClassVar[bool] = True  # of words and sentences

    def needs_boundaries(self) -> bool:
        """Override it if some settings can do without them, and so can train on token files."""
        return self.uses_boundaries

    def adapt(self, model: "ModelParts") -> "ModelParts":
        """The starting model as the objective trains it, made with `with_config` and `add_special_tokens`.

        It is called before the text is tokenised, and again on its own result, which it must leave as it is.
        """
        return model

    def check(self, layout: Layout, stream: Stream) -> None:
        """Refuses a model, vocabulary or corpus that the objective cannot serve."""
        return

    def stride(self, seq_len: int) -> int:
        """How many tokens of the stream a row covers."""
        return seq_len

    @abc.abstractmethod
    def batch(self, windows: Windows, layout: Layout) -> Batch:
        """A row must depend on its own window alone, and draw its random numbers from `windows.uniform`."""

    def uncorrupted(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """For `inspect`: the tokens before any masking, and which were chosen."""
        return batch["tokens"], np.zeros(batch["tokens"].shape, bool)


def check_objective(objective: Objective, layout: Layout, stream: Stream) -> None:
    require(
        stream.cache.has_boundaries or not objective.needs_boundaries(),
        f"This objective needs the boundaries of words or sentences, which {stream.cache.source} does not have: token "
        "files and caches that were prepared for causal LM hold only ids. Give the text. Masked LM can do without, "
        "with --masking token --sentence-task none; so can an objective that sets uses_boundaries = False.",
    )
    objective.check(layout, stream)


class Row(NamedTuple):
    """One input sequence: an encoded example, or one window of a long one."""

    arrays: dict[str, Any]  # scalars, and arrays whose last axis is the sequence, which is padded with zeros
    example: int = 0  # whose row it is
    truncated: bool = False
    fixed: Mapping[str, np.ndarray] = {}  # arrays of one shape in every row, which are not padded
    origin: Any = None  # stays on the host: what decoding needs to find its way back to the text


class Inference(Protocol):
    """A model at work, as a task sees it when it predicts."""

    def outputs(self, function: Callable[[Network, Batch], Any], rows: Sequence[Row]) -> list[Any]:
        """`function(network, batch)`, row by row."""

    def complete(self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop: Sequence[str]) -> list[str]:
        """Greedy continuations."""


class Supervised(Task):
    """A fine-tuning task, whose sequences come from labelled examples."""

    adjustable: ClassVar[tuple[str, ...]] = ()  # fields that may be changed after training, if not at their default
    extra_columns: ClassVar[tuple[str, ...]] = ()  # numbers in the training set, such as weights, that reach the batch
    reads_aligned_files: ClassVar[bool] = False  # so several files are one set, and not a set each
    bert_recipe: ClassVar[tuple[tuple[str, Any], ...]] = ()  # default settings for BERT, where they differ from GLUE's

    @property
    def main_metric(self) -> str:
        """Its highest value chooses the best model."""
        return "accuracy"

    def read(self, source: Source) -> list[Example]:
        """The examples of a training, dev or test set. By default each is one or two texts and a label."""
        return read_examples(source)

    def example(self, given: Any, where: str) -> Example:
        """An input to `predict`: a text, or several in a tuple, the last of which may be a list of them."""
        texts = [given] if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)
        if texts and isinstance(texts[-1], list | tuple):
            texts[-1:] = texts[-1]
        require(texts and all(isinstance(text, str) for text in texts), f"{where} is {given!r:.60}; give texts.")
        return Example(tuple(texts), None, where)

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        """The task with whatever it learns from the training set, such as the names of the labels."""
        return self

    def strata(self, examples: Sequence[Example]) -> Sequence[Hashable] | None:
        """Each example's class, if a sample should keep the classes' shares."""
        return None

    def before_sampling(self, examples: Sequence[Example]) -> Self:
        """The task with what it must learn from the whole training set, since a sample may lack a rare label."""
        return self

    def default_length(self, config: Config) -> int:
        """The `seq_len` of a run that gives none."""
        return 128 if config.family == "bert" else 512

    def vocabulary(self, tokenizer: Tokenizer, config: Config) -> Tokenizer:
        """The tokenizer with any special tokens that the task's format adds. By default those of `Layout.row`."""
        from gptbert.tasks.formats import with_format_tokens

        return with_format_tokens(tokenizer, config)

    @abc.abstractmethod
    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        """One or more rows for each example, in order. Only rows for training hold targets."""

    def sized(self, rows: Sequence[Row], layout: Layout) -> Self:
        """The task with whatever it learns from the training rows, such as how long an answer may be."""
        return self

    @abc.abstractmethod
    def predict(self, model: Inference, rows: Sequence[Row], examples: Sequence[Example]) -> list[Any]:
        """A prediction for each example, as plain JSON."""

    @abc.abstractmethod
    def score(self, predictions: Sequence[Any], examples: Sequence[Example]) -> Scores | Mapping[str, float]:
        """The metrics by name, computed once over all the examples."""

    def calibrated(self, predictions: Sequence[Any], examples: Sequence[Example]) -> Self:
        """The task with whatever it tunes on the dev set after training, such as a threshold."""
        return self

    def adjusted(self, changes: Mapping[str, Any], trains_on: bool) -> Self:
        """A trained task with some fields changed. If it `trains_on`, what was calibrated no longer holds."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def changed_fields(own: Any, given: Any) -> dict[str, Any]:
    """Where `given` departs both from its defaults and from a model's own task."""
    values = {field: getattr(given, field.name) for field in dataclasses.fields(given)}
    return {
        field.name: value for field, value in values.items() if value not in (field.default, getattr(own, field.name))
    }


def coupling_class(task: Task, config: Config) -> str | None:
    """The name of the task, block or backbone that compares the examples of a batch with each other, if one does."""
    named = [(type(task), task), (config.block, config.block), (config.backbone, config.backbone)]
    return next((kind.__name__ for kind, part in named if kind and getattr(part, "couples_examples", False)), None)
