"""A run's hyperparameters: as given, or else as the run or its trunk had them, or else from the model's recipe."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import optax

from gptbert.errors import require
from gptbert.nn.config import Config, Execution, as_tuples
from gptbert.presets import recipe_of
from gptbert.settings import is_given
from gptbert.tasks.base import Supervised, Task
from gptbert.train.earlier import Earlier
from gptbert.train.optim import DecayShape, Optimizer, Schedule
from gptbert.train.settings import Training

_OF_SCHEDULES = ("lr", "warmup", "final_lr_ratio", "decay_steps", "cooldown", "cooldown_shape")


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
    cooldown: float = 0.2
    cooldown_shape: DecayShape = "linear"
    lr_multipliers: Mapping[str, float] | None = None
    weight_decays: Mapping[str, float] | None = None

    def overridden(self, settings: Training) -> "Hyperparameters":
        given = {name: getattr(settings, name) for name in NAMES if is_given(settings, name)}
        chosen = dataclasses.replace(self, **given)
        for name, cause in chosen.unused().items():
            require(name not in given, f"{name} has no effect with {cause}; leave it out.")
        return chosen

    def unused(self) -> dict[str, str]:
        """Those that have no effect, each with the reason."""
        unused: dict[str, str] = {}
        if callable(self.schedule):
            unused |= dict.fromkeys(_OF_SCHEDULES, "a schedule of your own, which gives the learning rate itself")
        else:
            names = ["final_lr_ratio"] * (self.schedule not in ("cosine", "linear", "wsd"))
            names += ["decay_steps"] * (self.schedule == "constant")
            names += ["cooldown", "cooldown_shape"] * (self.schedule != "wsd")
            unused |= dict.fromkeys(names, f"the {self.schedule} schedule")
        if not isinstance(self.optimizer, str):
            unused |= dict.fromkeys(["weight_decay", "weight_decays", "betas", "eps"], "an optimiser of your own")
        if not self.follows_schedule:
            reason = "a finished Optax transformation (pass a function of the learning rate, such as `optax.lion`)"
            unused |= dict.fromkeys([*_OF_SCHEDULES, "schedule"], reason)
        return unused

    def summary(self, steps: int) -> str:
        rate = f", at a peak learning rate of {self.lr:.3g}" * ("lr" not in self.unused())
        warning = f" The run ends before its {self.warmup:g} warmup steps do." * (self.warmup > steps)
        return f"{steps:,} steps of {self.batch_size} x {self.seq_len} tokens{rate}.{warning}"

    @property
    def follows_schedule(self) -> bool:
        return not isinstance(self.optimizer, optax.GradientTransformation)

    def make_optimizer(self, execution: Execution) -> Optimizer:
        multipliers, decays = (tuple((values or {}).items()) for values in (self.lr_multipliers, self.weight_decays))
        return Optimizer(self.optimizer, self.betas, self.eps, self.clip, execution, multipliers, decays)

    def make_schedule(self, steps: int) -> Callable[[int], float]:
        if callable(self.schedule):
            return self._own_schedule
        end = self.decay_steps or steps
        cooling = end - round(_in_steps(self.cooldown, end))
        warmup = _in_steps(self.warmup, steps)
        return Schedule(self.schedule, self.lr, warmup, end, self.final_lr_ratio, cooling, self.cooldown_shape)

    def _own_schedule(self, step: int) -> float:
        cpu = None
        with suppress(RuntimeError):  # an Optax schedule computes with JAX, and must not wait behind the training step
            cpu = jax.local_devices(backend="cpu")[0]
        with jax.default_device(cpu):
            lr = float(self.schedule(step))
        require(0 <= lr < math.inf, f"The schedule gives a learning rate of {lr} at step {step}; it must be 0 or more.")
        return lr


NAMES = tuple(field.name for field in dataclasses.fields(Hyperparameters))


def _in_steps(length: float, steps: int) -> float:
    return length * steps if length < 1 else length


def defaults_for(config: Config, task: Task | None = None) -> Hyperparameters:
    """For pretraining, unless the task is a fine-tuning task."""
    recipe = recipe_of(config)
    if not isinstance(task, Supervised):
        chosen = {"seq_len": config.context if config.family == "gpt" else 128, **recipe.pretraining}
    elif recipe.finetuning:
        chosen = {"seq_len": task.default_length(config), **recipe.finetuning}
    elif config.family == "bert":
        paper = {"lr": 2e-5, "optimizer": "bert-adam", "eps": 1e-6}
        chosen = {"seq_len": task.default_length(config), **paper, **dict(task.bert_recipe)}
    else:
        chosen = {"seq_len": task.default_length(config), "lr": 6.25e-5, "schedule": "gpt1", "warmup": 0.002}
    chosen["seq_len"] = min(chosen["seq_len"], config.context)
    chosen["lr"] *= min(1, (recipe.width or config.width) / config.width)
    return Hyperparameters(**{name: as_tuples(value) for name, value in chosen.items()})


def batch_shape(settings: Training, config: Config, task: Task | None) -> tuple[int, int]:
    """The batch size and the sequence length, which a data set chooses."""
    usual = defaults_for(config, task)
    return settings.batch_size or usual.batch_size, settings.seq_len or usual.seq_len


def require_within_context(seq_len: int, config: Config) -> None:
    require(
        seq_len <= config.context,
        f"seq_len {seq_len} is longer than the model's context of {config.context}; shorten it, or raise the context.",
    )


def _kind(optimizer: Any) -> str:
    return optimizer if isinstance(optimizer, str) else "one of your own"


def inherited_hyperparameters(settings: Training, earlier: Earlier, steps: int) -> dict[str, Any]:
    spec = earlier.spec
    taken = earlier.inherited(settings, {name: getattr(spec, name) for name in NAMES}, spec.defaults)
    taken |= {name: dict(taken[name]) for name in ("lr_multipliers", "weight_decays") if taken.get(name)}
    if not earlier.is_trunk:
        return taken
    require(
        "optimizer" in taken or _kind(settings.optimizer) == _kind(spec.optimizer),
        f"A branch takes over the state of its trunk's optimiser, {_kind(spec.optimizer)}. For another, give model.",
    )
    if is_given(settings, "schedule") and settings.schedule != spec.schedule:
        taken.pop("decay_steps", None)
    require(
        steps == spec.steps
        or steps <= (taken.get("decay_steps") or steps)
        or settings.final_lr_ratio
        or spec.final_lr_ratio,
        f"The trunk's learning rate is 0 from step {spec.decay_steps} on; give the branch its own decay_steps.",
    )
    require(
        settings.warmup in (None, 0, spec.warmup) or _in_steps(settings.warmup or 0, steps) > earlier.step,
        f"warmup counts from the trunk's start, so it would end before this branch begins, at step {earlier.step}.",
    )
    if "warmup" in taken and steps != spec.steps:  # a longer branch must not fall back into the warmup
        taken["warmup"] = int(_in_steps(spec.warmup, spec.steps) + 1e-9)
    schedule = settings.schedule or spec.schedule
    decays_anew = schedule == "wsd" and (steps, schedule) != (spec.steps, spec.schedule)
    if "cooldown" in taken and decays_anew and _in_steps(spec.cooldown, steps) > steps - earlier.step:
        taken["cooldown"] = steps - earlier.step  # the decay cannot begin before the branch does
    return taken
