"""Default hyperparameters: the papers' for the papers' models, and our own for small ones."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import optax

from gptbert.errors import require
from gptbert.nn.config import Config, Execution
from gptbert.presets import PRESETS
from gptbert.tasks.base import Supervised, Task
from gptbert.train.optim import Optimizer, Schedule
from gptbert.train.settings import Training

_SMALL_WIDTH = 256
_MODERN_TINY_RATES = {"gpt": 1.4e-2, "bert": 7e-3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    lr: float
    batch_size: int = 32
    seq_len: int
    optimizer: Any = "adamw"
    weight_decay: float = 0.01
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    clip: float = 1.0
    schedule: Any = "linear"
    warmup: float = 0.1
    final_lr_ratio: float = 0.0
    decay_steps: int | None = None
    lr_multipliers: Mapping[str, float] | None = None
    weight_decays: Mapping[str, float] | None = None

    def overridden(self, settings: Training, config: Config) -> "Hyperparameters":
        given = {field.name: getattr(settings, field.name) for field in dataclasses.fields(self)}
        given = {name: value for name, value in given.items() if value is not None}
        chosen = replace(self, **given)
        unused: dict[str, str] = {}
        if callable(chosen.schedule):
            unused |= dict.fromkeys(
                ["lr", "warmup", "final_lr_ratio", "decay_steps"],
                "a schedule of your own, which gives the learning rate itself",
            )
        elif chosen.schedule not in ("cosine", "linear"):
            unused["final_lr_ratio"] = f"the {chosen.schedule} schedule"
        if chosen.schedule == "constant":
            unused["decay_steps"] = "the constant schedule"
        if not isinstance(chosen.optimizer, str):
            unused |= dict.fromkeys(["weight_decay", "weight_decays", "betas", "eps"], "an optimiser of your own")
        if not chosen.follows_schedule:
            reason = "a finished Optax transformation (pass a function of the learning rate, such as `optax.lion`)"
            unused |= dict.fromkeys(["lr", "schedule", "warmup", "final_lr_ratio", "decay_steps"], reason)
        for name, cause in unused.items():
            require(name not in given, f"{name} has no effect with {cause}; leave it out.")
        require(
            chosen.seq_len <= config.context,
            f"seq_len {chosen.seq_len} is longer than the model's context of {config.context}; "
            "shorten it, or give a fresh architecture a larger context.",
        )
        return chosen

    def for_batches(self, settings: Training, config: Config, batch_size: int, seq_len: int) -> "Hyperparameters":
        """Takes the batch size and the sequence length from the data set."""
        for name, value in {"batch_size": batch_size, "seq_len": seq_len}.items():
            given = getattr(settings, name)
            require(given in (None, value), f"{name} is {given}, but the data set's is {value}; leave it out.")
        return replace(self, batch_size=batch_size, seq_len=seq_len).overridden(settings, config)

    def summary(self, steps: int) -> str:
        built_in = self.follows_schedule and not callable(self.schedule)
        rate = f", at a peak learning rate of {self.lr:.3g}" * built_in
        warning = f" The run ends before its {self.warmup:g} warmup steps do." * (self.warmup > steps)
        return f"{steps:,} steps of {self.batch_size} x {self.seq_len} tokens{rate}.{warning}"

    @property
    def follows_schedule(self) -> bool:
        return not isinstance(self.optimizer, optax.GradientTransformation)

    def make_optimizer(self, execution: Execution) -> Optimizer:
        by_pattern = (tuple((values or {}).items()) for values in (self.lr_multipliers, self.weight_decays))
        return Optimizer(self.optimizer, self.betas, self.eps, self.clip, execution, *by_pattern)

    def make_schedule(self, steps: int) -> Callable[[int], float]:
        if callable(self.schedule):
            return self._own_schedule
        warmup = self.warmup * steps if self.warmup < 1 else self.warmup
        return Schedule(self.schedule, self.lr, warmup, self.decay_steps or steps, self.final_lr_ratio)

    def _own_schedule(self, step: int) -> float:
        cpu = None
        with suppress(RuntimeError):  # an Optax schedule computes with JAX, and must not wait behind the training step
            cpu = jax.local_devices(backend="cpu")[0]
        with jax.default_device(cpu):
            lr = float(self.schedule(step))
        require(0 <= lr < math.inf, f"The schedule gives a learning rate of {lr} at step {step}; it must be 0 or more.")
        return lr

    def record(self) -> dict[str, Any]:
        """The order of patterns counts, and a dictionary's would not be compared."""
        return {
            name: list(value.items()) if isinstance(value, Mapping) else value for name, value in vars(self).items()
        }


def defaults_for(config: Config, task: Task) -> Hyperparameters:
    return finetuning_defaults(config, task) if isinstance(task, Supervised) else pretraining_defaults(config)


# GPT-3's Table 2.1, by hidden size: the peak learning rate and millions of tokens a batch. GPT-2's are unpublished.
_GPT3_TABLE = {
    768: (6e-4, 0.5),
    1024: (3e-4, 0.5),
    1600: (2.5e-4, 0.5),
    2048: (2e-4, 1),
    2560: (1.6e-4, 1),
    4096: (1.2e-4, 2),
    5120: (1e-4, 2),
    12288: (0.6e-4, 3.2),
}


def _origin(config: Config) -> Config:
    """The preset that an architecture began as. An ablation must not change the hyperparameters along with a field."""
    return PRESETS.get(config.origin or "", config)


def _is_small(config: Config) -> bool:
    return config.origin != "released" and _origin(config).token_width <= _SMALL_WIDTH


def pretraining_defaults(config: Config) -> Hyperparameters:
    """Warmup is a fraction of the run, so that a short run with a paper's model is not all warmup."""
    width, length = _origin(config).width, config.context if config.family == "gpt" else min(128, config.context)
    origin = config.origin or ""
    if origin in ("bert-base", "bert-large"):
        return Hyperparameters(lr=1e-4, batch_size=256, seq_len=length, optimizer="bert-adam", eps=1e-6, warmup=0.01)
    if not config.attends:
        small_lr = getattr(config.backbone, "small_learning_rate", 1e-2)
        return (
            Hyperparameters(lr=small_lr, seq_len=min(64, length), warmup=0.05)
            if _is_small(config)
            else Hyperparameters(lr=1e-3, batch_size=64, seq_len=length, warmup=0.01)
        )
    if origin == "gpt1":
        return Hyperparameters(lr=2.5e-4, batch_size=64, seq_len=length, schedule="cosine", warmup=0.01)
    if origin.startswith(("gpt2-", "gpt3-")):
        lr, millions = next(row for widest, row in _GPT3_TABLE.items() if width <= widest)
        batch_size = 512 if origin.startswith("gpt2-") else round(millions * 512)
        decay: dict[str, Any] = {"schedule": "cosine", "warmup": 0.01, "final_lr_ratio": 0.1, "weight_decay": 0.1}
        return Hyperparameters(lr=lr, batch_size=batch_size, seq_len=length, betas=(0.9, 0.95), **decay)
    if "-modern" in origin:
        lr, rows = (_MODERN_TINY_RATES[config.family], 32) if _is_small(config) else (1.5e-3, 256)
        if origin == "gpt-modern-mini":  # for longer runs than the tiny presets'
            lr, rows = 7e-3, 64
        shape: dict[str, Any] = {"batch_size": rows, "seq_len": min(length, 64) if _is_small(config) else length}
        return Hyperparameters(lr=lr, optimizer="muon", betas=(0.9, 0.95), weight_decay=0.1, warmup=0.02, **shape)
    if _is_small(config):
        lr = {"gpt": 0.4, "bert": 0.25}[config.family] / max(width, 128)
        return Hyperparameters(lr=lr, seq_len=min(config.context, max(64, width // 2)), betas=(0.9, 0.98), warmup=0.05)
    return Hyperparameters(lr=1e-4, seq_len=length)


def finetuning_defaults(config: Config, task: Supervised) -> Hyperparameters:
    length = min(task.default_length(config), config.context)
    if not config.attends:
        return Hyperparameters(lr=2e-3 if _is_small(config) else 5e-4, seq_len=length)
    if _is_small(config):
        return Hyperparameters(lr=0.064 / max(_origin(config).width, 128), seq_len=length)
    if config.family == "bert":
        return replace(
            Hyperparameters(lr=2e-5, seq_len=length, optimizer="bert-adam", eps=1e-6), **dict(task.bert_recipe)
        )
    return Hyperparameters(lr=6.25e-5, seq_len=length, schedule="gpt1", warmup=0.002)
