"""Default hyperparameters: the papers' for the papers' models, and our own for small ones."""

import dataclasses
from dataclasses import replace
from typing import Any

import optax

from gptbert.errors import require
from gptbert.nn.config import Config, Execution
from gptbert.presets import PRESETS
from gptbert.tasks.base import Supervised
from gptbert.train.optim import Optimizer
from gptbert.train.schedules import Schedule, ScheduleName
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
    schedule: ScheduleName = "linear"
    warmup: float = 0.1
    final_lr_ratio: float = 0.0
    decay_steps: int | None = None

    def overridden(self, settings: Training, config: Config) -> "Hyperparameters":
        given = {field.name: getattr(settings, field.name) for field in dataclasses.fields(self)}
        given = {name: value for name, value in given.items() if value is not None}
        recipe, unused = replace(self, **given), {}
        if recipe.schedule not in ("cosine", "linear"):
            unused["final_lr_ratio"] = f"the {recipe.schedule} schedule"
        if recipe.schedule == "constant":
            unused["decay_steps"] = "the constant schedule"
        if not isinstance(recipe.optimizer, str):
            unused |= dict.fromkeys(["weight_decay", "betas", "eps"], "an optimiser of your own")
        if not recipe.follows_schedule:
            reason = (
                "a finished Optax transformation (pass a function of the rate, such as `lambda lr: optax.lion(lr)`)"
            )
            unused |= dict.fromkeys(["lr", "schedule", "warmup", "final_lr_ratio", "decay_steps"], reason)
        for name, cause in unused.items():
            require(name not in given, f"{name} has no effect with {cause}; leave it out.")
        require(
            recipe.seq_len <= config.context,
            f"seq_len {recipe.seq_len} is longer than the model's context of {config.context}; "
            "shorten it, or give a fresh architecture a larger context.",
        )
        return recipe

    @property
    def follows_schedule(self) -> bool:
        return not isinstance(self.optimizer, optax.GradientTransformation)

    def make_optimizer(self, execution: Execution) -> Optimizer:
        return Optimizer(self.optimizer, self.betas, self.eps, self.clip, execution)

    def make_schedule(self, steps: int) -> Schedule:
        warmup = self.warmup * steps if self.warmup < 1 else self.warmup
        return Schedule(self.schedule, self.lr, warmup, self.decay_steps or steps, self.final_lr_ratio)


# GPT-3's Table 2.1, by width: the peak rate and millions of tokens in a batch. GPT-2's rates were not published.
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
    """The preset that an architecture began as. An ablation must not change the recipe along with a field."""
    return PRESETS.get(config.origin or "", config)


def _is_small(config: Config) -> bool:
    return config.origin != "released" and _origin(config).token_width <= _SMALL_WIDTH


def pretraining_defaults(config: Config) -> Hyperparameters:
    """Warm-up is a share of the run, so that a short run with a paper's model is not all warm-up."""
    width, length = _origin(config).width, config.context if config.family == "gpt" else min(128, config.context)
    origin = config.origin or ""
    if origin in ("bert-base", "bert-large"):
        return Hyperparameters(lr=1e-4, batch_size=256, seq_len=length, optimizer="bert-adam", eps=1e-6, warmup=0.01)
    if not config.attends:
        small_lr = 4e-3 if config.filters else 1e-2  # at the higher rate ELMo learns little but word frequencies
        return (
            Hyperparameters(lr=small_lr, seq_len=min(64, length), warmup=0.05)
            if _is_small(config)
            else Hyperparameters(lr=1e-3, batch_size=64, seq_len=length, warmup=0.01)
        )
    if origin == "gpt1":
        return Hyperparameters(lr=2.5e-4, batch_size=64, seq_len=length, schedule="cosine", warmup=0.01)
    if origin.startswith(("gpt2-", "gpt3-")):
        lr, millions = next(row for widest, row in _GPT3_TABLE.items() if width <= widest)
        rows = 512 if origin.startswith("gpt2-") else round(millions * 512)
        decay: dict[str, Any] = {"schedule": "cosine", "warmup": 0.01, "final_lr_ratio": 0.1, "weight_decay": 0.1}
        return Hyperparameters(lr=lr, batch_size=rows, seq_len=length, betas=(0.9, 0.95), **decay)
    if "-modern" in origin:
        lr, rows = (_MODERN_TINY_RATES[config.family], 32) if _is_small(config) else (1.5e-3, 256)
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
        return replace(Hyperparameters(lr=2e-5, seq_len=length, optimizer="bert-adam", eps=1e-6), **dict(task.bert_recipe))
    return Hyperparameters(lr=6.25e-5, seq_len=length, schedule="gpt1", warmup=0.002)
