"""The settings of a run. Each is declared here once, for Python and the command line."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gptbert.data.io.files import is_location
from gptbert.data.io.table_settings import TableSettings
from gptbert.devices.mesh import MeshShape
from gptbert.errors import UsageError, require
from gptbert.model import Model
from gptbert.nn.config import Config, Kernel, Precision
from gptbert.settings import check_fields, setting
from gptbert.store.files import PathLike
from gptbert.store.records import describe
from gptbert.tasks.base import Objective, Supervised
from gptbert.tasks.supervised.classify import Classify
from gptbert.text.sentences import SentenceRule
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.words import Segmenter
from gptbert.train.optim import OptimizerName, OwnOptimizer, ScheduleName

Sources = PathLike | Sequence[PathLike | Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(TableSettings):
    """What every run has, and all that a `Trainer` needs. A setting left at None takes the default for the model."""

    arch: str | Config | None = setting(None, "A preset, with fresh weights: gpt-tiny, bert-base, ...", parse=str)
    model: str | PathLike | Model | None = setting(None, "Trained weights: a run, a folder or a hub name.", parse=str)
    out: str | PathLike | None = setting(None, "The run's folder. The same command on it resumes the run.", parse=str)
    tokenizer: str | PathLike | Tokenizer | None = setting(
        None, "bytes, a path or a hub name; or wordpiece, bpe or sentencepiece to train one on the data.", parse=str
    )
    lowercase: bool | None = setting(
        None, "Train an uncased vocabulary; by default, if it is a Transformer's WordPiece."
    )
    encoding: str = setting("utf-8", "The text files' encoding.")
    limit: int | None = setting(None, "Train on only the first N documents or examples of each source.", low=1)
    seed: int = setting(0, "Decides initial weights, order, masks and dropout.", low=0, high=2**32 - 1)
    batch_size: int | None = setting(
        None, "Examples in one update, over all devices and gradient accumulation steps.", low=1
    )
    seq_len: int | None = setting(None, "The sequence length, in tokens.", low=1)
    dropout: float | None = setting(None, "Every kind of dropout at once.", low=0, high=0.999)
    attention_dropout: float | None = setting(None, "Attention's alone; fused kernels need 0.", low=0, high=0.999)

    optimizer: OptimizerName | OwnOptimizer | None = setting(
        None, "bert-adam has no bias correction.", parse=OptimizerName
    )
    lr: float | None = setting(None, "The peak learning rate.", low=0)
    weight_decay: float | None = setting(None, "Decoupled; biases and norms are exempt.", low=0)
    betas: tuple[float, ...] | None = setting(None, "Adam's two decay rates.", low=0, high=0.999999)
    eps: float | None = setting(None, "Adam's epsilon.", low=0)
    clip: float = setting(1.0, "The largest global gradient norm; 0 for no clipping.", low=0)
    # Or any function from the number of updates done to the learning rate, such as an Optax schedule.
    schedule: ScheduleName | Callable[[int], float] | None = setting(
        None, "Of the learning rate. bert and gpt1 are those papers' released code, quirks and all.", parse=ScheduleName
    )
    warmup: float | None = setting(None, "Steps of warm-up, or below 1 a share of the steps.", low=0)
    final_lr_ratio: float | None = setting(None, "Where the decay ends, as a share of the peak.", low=0, high=1)
    decay_steps: int | None = setting(None, "The step at which the decay ends; by default the last.", low=1)
    # Patterns are regular expressions, searched for in paths like backbone/layer_0/mlp/up/kernel. The first counts.
    lr_multipliers: Mapping[str, float] | None = setting(None, later=True)
    weight_decays: Mapping[str, float] | None = setting(None, later=True)
    freeze: tuple[str, ...] = setting((), "Do not train the parameters whose paths match these patterns.", later=True)
    max_skipped: int = setting(3, "Non-finite steps in a row that are skipped before the run stops.", low=0)

    precision: Precision | None = setting(None, "bfloat16 is mixed precision, the default on TPUs and recent GPUs.")
    mesh: MeshShape | None = setting(None, "Such as data=2,fsdp=2,tensor=2; by default as the size needs.", parse=str)
    microbatches: int | None = setting(
        None, "Gradient accumulation: the parts a batch is computed in; by default as memory requires.", low=1
    )
    kernel: Kernel | None = setting(None, "Attention kernel; by default the platform's fused one where it can serve.")
    scan: bool | None = setting(None, "Compile one layer and loop over it; by default above 24 layers.")
    remat: bool | None = setting(None, "Gradient checkpointing of each layer; by default if memory requires.")
    logits_mib: float | None = setting(None, "Memory for logits on a device, past which they come in chunks.", low=0)
    cache: str | PathLike | None = setting(
        None, "For token caches; by default GPTBERT_CACHE or ~/.cache/gptbert.", parse=str
    )

    log_every: int = setting(10, "Steps between lines of metrics.jsonl.", low=1)
    profile: bool = setting(False, "Write a JAX trace of three steps into the run's profile/ folder.")
    validate_every: int | None = setting(None, "Steps between validations; 0 for only at the end.", low=0)
    checkpoint_every: int | None = setting(None, "Steps between checkpoints; 0 for only at the end.", low=0)
    checkpoint_minutes: float | None = setting(
        None, "Also save this long after the last one; by default 30, unless checkpoint_every is given.", low=0
    )
    keep_last: int = setting(2, "How many of the newest checkpoints to keep.", low=1)
    keep_steps: tuple[int, ...] = setting((), "Steps to save and keep for good; 0 is the initial weights.", low=0)
    keep_best: str | None = setting(
        None, "Also keep the best checkpoint: min:validation_loss, max:validation_accuracy."
    )
    callback: Callable[[Model, int], Mapping[str, float] | None] | None = setting(None)
    callback_every: int | None = setting(None, low=1)
    allow_changes: bool = setting(False, "Resume even though settings that change the results differ.")

    def __post_init__(self) -> None:
        check_fields(self)
        require(
            (self.arch is None) != (self.model is None),
            "Give either arch, for fresh weights of a preset such as gpt-tiny, or model, for trained weights.",
        )
        require(
            self.model is None or (self.tokenizer is None),
            "A trained model keeps its own vocabulary; leave tokenizer out.",
        )
        for name in ("lr_multipliers", "weight_decays"):
            values = getattr(self, name) or {}
            require(
                isinstance(values, Mapping)
                and all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in values.values()),
                f"{name} is {values!r:.80}; give a dictionary from patterns to numbers of 0 or more.",
            )
        for pattern in (*self.freeze, *(self.lr_multipliers or ()), *(self.weight_decays or ())):
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise UsageError(f"The pattern {pattern!r} is not a regular expression ({error}).") from error
        require(self.betas is None or len(self.betas) == 2, f"betas is {self.betas}; give two numbers.")
        require(self.callback or not self.callback_every, "callback_every is set but there is no callback; give one.")
        require(
            self.keep_best is None or self.keep_best.startswith(("min:", "max:")),
            f"keep_best is {self.keep_best!r}; give min: or max: and a metric, such as min:validation_loss.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretrain(Training):
    # Also records in memory: a list of dictionaries, a data frame or a Hugging Face data set.
    data: str | Sources | Mapping[PathLike, float] = setting(
        (), "Files, folders, globs or tfds:NAME[:SPLIT].", parse=tuple[str, ...]
    )
    weights: tuple[float, ...] = setting(
        (), "Each source's share of the sequences; without, the sources are joined.", low=0
    )
    objective: Objective | None = setting(None)  # by default masked under bidirectional attention, else causal
    steps: int = setting(1000, "Optimiser updates.", low=1)
    ramp_steps: int = setting(0, "Steps over which the batch grows linearly to batch_size, as GPT-3's does.", low=0)
    ramp_from: int | None = setting(None, "The batch size in the first of them; by default 1.", low=1)
    text: str | None = setting(None, "The column that holds the text, in sources that have columns; by default text.")
    documents: Literal["file", "paragraph", "line"] = setting(
        "file", "A document is a whole file or record, a stretch between blank lines, or a line."
    )
    sentences: SentenceRule = setting("prose", "Sentences are found by punctuation, or are given one to a line.")
    segmenter: str | PathLike | Segmenter | None = setting(
        None, "A word list for Chinese, in place of jieba.", parse=str
    )
    holdout: float | None = setting(None, "The share held out for validation; by default 0.02.", low=0, high=0.5)
    validation: str | Sources | Mapping[str, PathLike] | None = setting(
        None, "Validation corpora in place of a held-out share, each SOURCE or NAME=SOURCE.", parse=tuple[str, ...]
    )
    validation_tokens: int | None = setting(
        None, "Validate on at most this many tokens of each corpus; by default 262,144.", low=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetune(Training):
    train: str | Any = setting(help="Labelled examples: files, folders, globs or tfds:NAME.", parse=tuple[str, ...])
    dev: str | Any = setting(
        None, "Labelled examples to score; several sets are each SOURCE or NAME=SOURCE.", parse=tuple[str, ...]
    )
    dev_limit: int | None = setting(None, "Score only the first N examples of each dev set.", low=1)
    test: str | Any = setting(
        None,
        "Test sets, scored once with the model that is kept; given as for --dev.",
        parse=tuple[str, ...],
        later=True,
    )
    sample: int | None = setting(
        None, "Train on N random examples, drawn by the seed and stratified by class.", low=1, later=True
    )
    task: Supervised = setting(Classify())
    text: str | tuple[str, ...] = setting((), "The column of the text, or the two of a pair.", parse=tuple[str, ...])
    label: str | None = setting(None, "The column of the label.")
    epochs: float = setting(3, "Passes over the training set.", low=0)
    by_length: bool = setting(True, "Batch examples of like length, which saves padding; otherwise batches are random.")
    freeze_layers: int | None = setting(None, "Do not train the embeddings and the lowest N layers.", low=0)
    freeze_backbone: bool = setting(False, "Train only the head and any pooler, on features computed once.")
    transfer_layers: int | None = setting(None, "Take only the embeddings and the lowest N layers of --model.", low=0)
    word_vectors: str | PathLike | None = setting(
        None, "A GloVe file for --arch. Its words join the vocabulary, and their vectors are not trained.", parse=str
    )
    keep_head: bool = setting(False, "Go on with the head and labels of a fine-tuned --model, not with new ones.")
    keep: Literal["last", "best"] = setting("last", "The model to keep: the last, or the best on the first dev set.")
    patience: int | None = setting(
        None, "Early stopping: stop after this many validations in a row that bring no new best.", low=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.train, list) and len(self.train) == 1 and isinstance(self.train[0], str):
            object.__setattr__(self, "train", self.train[0])
        require(
            isinstance(self.task, Supervised), f"task is {self.task!r:.60}; give a task such as gptbert.Classify()."
        )
        require(
            not (self.word_vectors and self.model), "A trained model keeps its own vectors; leave word_vectors out."
        )
        require(self.epochs > 0, "epochs must be above 0.")
        require(
            not self.freeze_backbone or self.freeze_layers is None, "Give freeze_layers or freeze_backbone, not both."
        )
        require(
            self.model is not None or self.transfer_layers is None, "transfer_layers needs a trained model; give one."
        )
        require(
            self.validate_every != 0 or not (self.patience or self.keep == "best"),
            "keep and patience need validations; raise validate_every.",
        )


def shared_intervals(settings: Training) -> dict[str, Any]:
    """What hosts would hang over if it differed between them."""
    intervals = ("validate_every", "checkpoint_every", "callback_every", "keep_last", "keep_steps")
    return {name: getattr(settings, name) for name in (*intervals, "scan", "remat", "kernel")}


def given_settings(settings: Training) -> dict[str, Any]:
    """For the run's record. Models, tokenizers and data in memory are covered by its fingerprints."""
    given = {name: value for name, value in vars(settings).items() if name not in ("model", "tokenizer", "callback")}
    given |= {name: str(value) for name in ("model", "tokenizer") if (value := getattr(settings, name)) is not None}
    in_memory = [name for name in ("train", "dev", "test", "data", "validation") if _is_in_memory(given.get(name))]
    return describe(given | dict.fromkeys(in_memory, "examples in memory"))


def _is_in_memory(data: Any) -> bool:
    if isinstance(data, Mapping):
        return any(_is_in_memory(each) for each in data.values() if not isinstance(each, numbers.Real))
    return not (data is None or is_location(data) or (isinstance(data, list | tuple) and all(map(is_location, data))))
