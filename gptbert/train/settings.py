"""The settings of a run. Each is declared here once, for Python and the command line."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gptbert.data.io.files import is_location
from gptbert.data.io.table_settings import TableSettings
from gptbert.devices.mesh import MeshShape
from gptbert.errors import UsageError, require
from gptbert.model import Model
from gptbert.nn.config import Config, Kernel, Precision
from gptbert.runs.loggers import Logger
from gptbert.settings import check_fields, is_given, setting, usual
from gptbert.store.files import PathLike
from gptbert.store.records import describe
from gptbert.tasks.base import Objective, Supervised
from gptbert.tasks.supervised.classify import Classify
from gptbert.text.sentences import SentenceRule
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.words import Segmenter
from gptbert.train.optim import DecayShape, OptimizerName, OwnOptimizer, ScheduleName
from gptbert.train.tracking import LoggerName, chosen_loggers

Sources = PathLike | Sequence[PathLike | Mapping[str, Any]]

IN_MEMORY = "examples in memory"  # what a record has in their place


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(TableSettings):
    """The settings of every run, which are all that a `Trainer` needs. None means the default for the model."""

    arch: str | Config | None = setting(
        None,
        "An architecture preset, which starts from random weights: gpt-tiny, bert-base, ...",
        python="It may also be a `gptbert.Config`.",
        parse=str,
    )
    model: str | PathLike | Model | None = setting(
        None,
        "The trained weights to start from: a run, a model folder or a Hugging Face Hub name.",
        python="It may also be a `gptbert.Model`.",
        parse=str,
    )
    branch_from: str | PathLike | None = setting(
        None,
        "Start a branch from a checkpoint of this run, with its optimiser state, its step count and its place in the "
        "data. Settings that are not given are that run's.",
        parse=str,
    )
    branch_step: int | None = setting(None, "The checkpoint to branch from. The default is the last.", low=0)
    out: str | PathLike | None = setting(
        None, "The output folder. Running the same command on it again resumes the run.", parse=str
    )
    tokenizer: str | PathLike | Tokenizer | None = setting(
        None,
        "The tokenizer: bytes, a path or a Hub name. Give wordpiece, bpe or sentencepiece to train one on the data.",
        parse=str,
    )
    lowercase: bool | None = setting(
        None, "Train an uncased vocabulary. This is the default for a Transformer's WordPiece vocabulary."
    )
    encoding: str = setting(usual("utf-8"), "The character encoding of the text files.")
    limit: int | None = setting(None, "Train on only the first N documents or examples of each source.", low=1)
    seed: int = setting(
        usual(0), "The random seed for initial weights, data order, masks and dropout.", low=0, high=2**32 - 1
    )
    batch_size: int | None = setting(
        None,
        "The global batch size: the examples in one update, over all devices and gradient accumulation steps.",
        low=1,
    )
    seq_len: int | None = setting(None, "The maximum sequence length, in tokens.", low=1)
    dropout: float | None = setting(
        None, "The dropout rate for embeddings, hidden states, attention and heads.", low=0, high=0.999
    )
    attention_dropout: float | None = setting(
        None, "The dropout rate for attention alone. Fused attention kernels need 0.", low=0, high=0.999
    )

    optimizer: OptimizerName | OwnOptimizer | None = setting(
        None,
        "The optimiser. bert-adam is AdamW without bias correction, as in the original BERT.",
        python="It may also be a function from the learning rate to an Optax transformation, or a transformation.",
        parse=OptimizerName,
    )
    lr: float | None = setting(None, "The peak learning rate.", low=0)
    weight_decay: float | None = setting(
        None, "The decoupled weight decay, as in AdamW. Biases and norms are not decayed.", low=0
    )
    betas: tuple[float, ...] | None = setting(None, "Adam's beta1 and beta2.", low=0, high=0.999999)
    eps: float | None = setting(None, "Adam's epsilon.", low=0)
    clip: float = setting(usual(1.0), "Gradient clipping: the maximum global gradient norm. 0 turns it off.", low=0)
    schedule: ScheduleName | Callable[[int], float] | None = setting(
        None,
        "The learning rate schedule. wsd is warmup, a constant rate and then a decay. bert and gpt1 "
        "follow those papers' released code exactly.",
        python="It may also be a function from the step (from 0) to the learning rate, such as an Optax schedule.",
        parse=ScheduleName,
    )
    warmup: float | None = setting(
        None, "The number of warmup steps. A value below 1 is a warmup ratio: a fraction of all steps.", low=0
    )
    final_lr_ratio: float | None = setting(
        None, "The learning rate at the end of the decay, as a fraction of the peak.", low=0, high=1
    )
    decay_steps: int | None = setting(
        None, "The step at which the learning rate decay ends. The default is the last step.", low=1
    )
    cooldown: float | None = setting(
        None,
        "The number of steps in wsd's decay. A value below 1 is a fraction of all steps; the default is 0.2.",
        low=0,
    )
    cooldown_shape: DecayShape | None = setting(None, "wsd's decay is linear, 1 - t, by default. sqrt is 1 - sqrt(t).")
    lr_multipliers: Mapping[str, float] | None = setting(
        None,
        python="Learning rate multipliers by parameter pattern, such as {'^head/': 10}. A pattern is a regular "
        "expression that is searched for in paths like backbone/layer_0/mlp/up/kernel. The first match "
        "counts.",
    )
    weight_decays: Mapping[str, float] | None = setting(
        None,
        python="Weight decays by parameter pattern. For the parameters that match, they replace `weight_decay`.",
    )
    freeze: tuple[str, ...] = setting(usual(()), "Freeze the parameters whose paths match these regular expressions.")
    max_skipped: int = setting(
        3, "How many steps in a row may be skipped for a NaN or infinite loss or gradient before the run stops.", low=0
    )

    precision: Precision | None = setting(
        None, "The compute type. bfloat16 is mixed precision, which is the default on TPUs and recent GPUs."
    )
    mesh: MeshShape | None = setting(
        None,
        "The device mesh for sharding, such as data=2,fsdp=2,tensor=2. By default it is chosen from the model's size.",
        parse=str,
    )
    microbatches: int | None = setting(
        None,
        "Gradient accumulation steps: the batch is split into this many parts, and the batch size does not "
        "change. By default it is chosen to fit in memory.",
        low=1,
    )
    kernel: Kernel | None = setting(
        None, "The attention kernel. The default is the platform's fused (flash) kernel, where it can be used."
    )
    scan: bool | None = setting(
        None, "Compile one layer and loop over it, which compiles faster. This is the default above 24 layers."
    )
    remat: bool | None = setting(
        None, "Use gradient checkpointing in each layer. By default it is used if memory requires it."
    )
    logits_mib: float | None = setting(
        None, "The memory for logits on each device, in MiB. Larger logits are computed in chunks.", low=0
    )
    cache: str | PathLike | None = setting(
        None,
        "The folder for token caches. The default is GPTBERT_CACHE or ~/.cache/gptbert; for a run on a bucket, it is "
        ".gptbert-cache in that bucket.",
        parse=str,
    )

    log_every: int = setting(usual(10), "Log the training metrics every N steps.", low=1)
    logger: LoggerName | Logger | Sequence[LoggerName | Logger] | None = setting(
        None,
        "Also send the metrics to an experiment tracker: wandb is Weights & Biases. The default is GPTBERT_LOGGER.",
        python="It may also be a `gptbert.Logger`, such as `gptbert.Wandb(project=...)`, or a list of them.",
        parse=LoggerName,
    )
    log_norms: bool = setting(False, "Also log the norms of each layer's gradient and update.")
    profile: bool = setting(False, "Write a JAX trace of three steps into the run's profile/ folder.")
    validate_every: int | None = setting(
        None, "Evaluate on the validation data every N steps. 0 evaluates only at the end.", low=0
    )
    checkpoint_every: int | None = setting(None, "Save a checkpoint every N steps. 0 saves only at the end.", low=0)
    checkpoint_minutes: float | None = setting(
        None,
        "Also save a checkpoint this many minutes after the last one. The default is 30, unless "
        "checkpoint_every is given.",
        low=0,
    )
    keep_last: int = setting(usual(2), "How many of the newest checkpoints to keep.", low=1)
    keep_steps: tuple[int, ...] = setting(
        (), "Save checkpoints at these steps and never delete them. Step 0 is the initial weights.", low=0
    )
    keep_best: str | None = setting(
        None,
        "Also keep the best checkpoint by a metric, such as max:validation_accuracy. In pretraining the default is "
        "min:validation_loss.",
    )
    keep: Literal["last", "best"] = setting(
        usual("last"), "Which model to end with: the last one, or the best one on the (first) validation set."
    )
    patience: int | None = setting(
        None, "Early stopping: stop after this many evaluations in a row without a new best score.", low=1
    )
    callback: Callable[[Model, int], Mapping[str, float] | None] | None = setting(
        None,
        python="A function `callback(model, step)` that is called during training. Metrics that it returns are logged.",
    )
    callback_every: int | None = setting(None, python="Call `callback` every N steps, and after the last step.", low=1)
    allow_changes: bool = setting(False, "Resume the run even though settings that affect the results have changed.")

    def __post_init__(self) -> None:
        check_fields(self)
        chosen_loggers(self.logger)  # a missing package must not surface after hours of tokenising
        require(
            (self.arch is None) != (self.model is None) or (self.branch_from and self.arch is None),
            "Give either arch, for fresh weights of a preset such as gpt-tiny, or model, for trained weights.",
        )
        require(self.branch_from or self.branch_step is None, "branch_step needs a run; give branch_from.")
        require(
            self.validate_every != 0 or not (self.patience or self.keep == "best"),
            "keep and patience need validations; raise validate_every.",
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
    """The settings of `pretrain`: give `arch` to start from scratch, `model` to continue, or `branch_from`.

    None means the default for the model, or for a branch the value that its trunk had.
    """

    data: str | Sources | Mapping[PathLike, float] = setting(
        usual(()),
        "The training text: files, folders, globs, hf://datasets/OWNER/NAME/GLOB or tfds:NAME[:SPLIT]. It may also be "
        "token files (.bin), or the folder of a finished token cache.",
        python="It may also be a list of dictionaries, a data frame, a Hugging Face data set, or a dictionary from "
        "paths to weights.",
        parse=tuple[str, ...],
    )
    weights: tuple[float, ...] = setting(
        usual(()), "The sampling weight of each source. Without weights, the sources are concatenated.", low=0
    )
    objective: Objective | None = setting(
        None,
        python="The pretraining objective. The default is masked language modelling (MLM, `gptbert.Masked`) for a "
        "bidirectional model, and causal language modelling (`gptbert.Causal`) otherwise.",
    )
    steps: int = setting(usual(1000), "The number of training steps (optimiser updates).", low=1)
    tokens: float | None = setting(
        None, "Train on this many tokens, such as 2e9, instead of a number of steps. Padding does not count.", low=1
    )
    keep_tokens: tuple[float, ...] = setting((), "Like keep_steps: keep the checkpoints at these token counts.", low=0)
    ramp_steps: int = setting(
        usual(0), "Batch size warmup: the batch grows linearly to batch_size over this many steps, as in GPT-3.", low=0
    )
    ramp_from: int | None = setting(None, "The batch size at the start of ramp_steps. The default is 1.", low=1)
    text: str | None = setting(
        None, "The column that holds the text, in sources that have columns. The default is text."
    )
    documents: Literal["file", "paragraph", "line"] = setting(
        usual("file"),
        "What counts as one document: a whole file or record, a paragraph between blank lines, or a line.",
    )
    sentences: SentenceRule = setting(
        usual("prose"), "How sentences are split: by punctuation, or one sentence on each line."
    )
    segmenter: str | PathLike | Segmenter | None = setting(
        None, "A word list for Chinese word segmentation, to use instead of jieba.", parse=str
    )
    holdout: float | None = setting(
        None, "The fraction of the data that is held out for validation. The default is 0.02.", low=0, high=0.5
    )
    validation: str | Sources | Mapping[str, PathLike] | None = setting(
        None,
        "Validation corpora to use instead of a held-out fraction. Each is SOURCE or NAME=SOURCE.",
        parse=tuple[str, ...],
    )
    validation_tokens: int | None = setting(
        None, "Validate on at most this many tokens of each corpus. The default is 262,144.", low=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.tokens is None or not is_given(self, "steps"), "Give steps or tokens, not both.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetune(Training):
    """The settings of `finetune`. None means the default for the model and the task."""

    train: str | Any = setting(
        help="The training set of labelled examples: files, folders, globs, hf://datasets/... or tfds:NAME.",
        python="It may also be a list of dictionaries, a data frame or a Hugging Face data set.",
        parse=tuple[str, ...],
    )
    dev: str | Any = setting(
        None, "The dev (validation) set. Give several sets as SOURCE or NAME=SOURCE each.", parse=tuple[str, ...]
    )
    dev_limit: int | None = setting(None, "Score only the first N examples of each dev set.", low=1)
    test: str | Any = setting(
        None,
        "The test sets, given like the dev sets. They are scored once, with the model that is kept.",
        parse=tuple[str, ...],
    )
    sample: int | None = setting(None, "Train on N random examples, drawn by the seed and stratified by class.", low=1)
    task: Supervised = setting(
        Classify(),
        python="The fine-tuning task, such as `gptbert.Classify()`, `gptbert.Regress()` or `gptbert.Span()`.",
    )
    text: str | tuple[str, ...] = setting(
        (), "The column that holds the text, or the two columns of a text pair.", parse=tuple[str, ...]
    )
    label: str | None = setting(None, "The column that holds the label.")
    epochs: float = setting(usual(3), "The number of epochs (passes over the training set).", low=0)
    by_length: bool | None = setting(
        None,
        "Group examples of similar length into batches. That is faster on a CPU, but can cost accuracy. "
        "By default batches are random.",
    )
    freeze_layers: int | None = setting(None, "Freeze the embeddings and the lowest N layers.", low=0)
    freeze_backbone: bool = setting(
        False, "Freeze the backbone, and train only the head and any pooler on features computed once."
    )
    transfer_layers: int | None = setting(
        None, "Take only the embeddings and the lowest N layers of --model. The rest start from random weights.", low=0
    )
    word_vectors: str | PathLike | None = setting(
        None, "A GloVe file for --arch. Its words are added to the vocabulary, and their vectors are frozen.", parse=str
    )
    keep_head: bool = setting(
        False, "Continue with the head and labels of a fine-tuned --model, instead of a new head."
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
        require(self.branch_from is None, "Only pretraining can branch; to fine-tune a checkpoint, give it as model.")


def given_settings(settings: Training) -> dict[str, Any]:
    """For the run's record. Models, tokenizers and data in memory are covered by its fingerprints."""
    left_out = ("model", "tokenizer", "callback", "logger")
    given = {name: value for name, value in vars(settings).items() if name not in left_out}
    given |= {name: str(value) for name in ("model", "tokenizer") if (value := getattr(settings, name)) is not None}
    in_memory = [name for name in ("train", "dev", "test", "data", "validation") if _is_in_memory(given.get(name))]
    own = [
        name
        for name in ("optimizer", "schedule", "segmenter")
        if not isinstance(given.get(name), str | os.PathLike | None)
    ]
    return describe(given | dict.fromkeys(in_memory, IN_MEMORY) | {name: {"code": "your own"} for name in own})


def _is_in_memory(data: Any) -> bool:
    if isinstance(data, Mapping):
        return any(_is_in_memory(each) for each in data.values() if not isinstance(each, numbers.Real))
    return not (data is None or is_location(data) or (isinstance(data, list | tuple) and all(map(is_location, data))))
