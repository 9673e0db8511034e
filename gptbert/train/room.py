"""Refusing a run that cannot fit in memory, before it fills the memory.

The estimate in `footprint` may be too high as well as too low. So a run is refused only by a lower bound on it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from gptbert.devices.chips import capacity_of
from gptbert.devices.mesh import device_of, make_mesh, platform_of, row_shards
from gptbert.errors import UsageError
from gptbert.nn import footprint
from gptbert.nn.config import Config, Execution
from gptbert.nn.network import parameter_shapes
from gptbert.store.code import is_built_in
from gptbert.tasks.base import Task
from gptbert.train.hyperparameters import batch_shape, defaults_for
from gptbert.train.settings import Finetune, Pretrain, Training
from gptbert.train.step import StepConfig

_SURE_SHARE = 1 / 2  # of the estimated activations
_SHORT = 8  # tokens, for examples that have not been read yet


@dataclasses.dataclass(frozen=True)
class Demand:
    """What decides the memory that a run needs."""

    settings: Training
    config: Config
    task: Task | None  # None is the usual objective
    execution: Execution
    batch_size: int
    shape: tuple[int, int]  # an example's sequences, and the most tokens in one
    microbatches: int

    @classmethod
    def of_settings(cls, settings: Training, config: Config) -> "Demand":
        """For `pretrain` or `finetune`, before any text is tokenised."""
        if not isinstance(settings, Pretrain):
            return cls.least(settings, config, getattr(settings, "task", None), settings.batch_size or 1)
        return cls.least(settings, config, settings.objective, *batch_shape(settings, config, None))

    @classmethod
    def of_step(cls, settings: Training, step: StepConfig, batch_size: int, shape: tuple[int, int]) -> "Demand":
        return cls(
            settings, step.network.config, step.task, step.network.execution, batch_size, shape, step.microbatches
        )

    @classmethod
    def least(
        cls, settings: Training, config: Config, task: Task | None, batch_size: int, length: int = _SHORT
    ) -> "Demand":
        """Whatever is yet to be chosen is chosen to need the least memory."""
        mesh = make_mesh(settings.mesh, math.inf, config.width)
        dtype = jnp.dtype(settings.precision or ("float32" if platform_of(mesh) == "cpu" else "bfloat16"))
        execution = Execution(dtype=dtype, kernel="splash", remat=settings.remat is not False, mesh=mesh)
        shape = (1, min(length, settings.seq_len or length, config.context))
        return cls(settings, config, task, execution, batch_size, shape, settings.microbatches or batch_size)

    def require_room(self) -> None:
        device, parts = device_of(self.execution.mesh), self.parts()
        if (capacity := capacity_of(device)) and sum(parts.values()) > capacity:
            raise UsageError(
                f"This run needs more than {sum(parts.values()) / 2**30:,.1f} GiB of memory on each device, and one "
                f"{device.device_kind} has {capacity / 2**30:,.1f} GiB. "
                f"The largest part is {max(parts, key=parts.__getitem__)}."
            )

    def parts(self) -> dict[str, float]:
        """The fewest bytes on one device, each under its cause and remedy."""
        config, rows = self.config, math.ceil(self.batch_size / row_shards(self.execution.mesh))
        at_once = math.ceil(rows / self.microbatches)
        model = (
            f"the model, which has {config.layers} layer(s), a width of {config.width:,} and a context of "
            f"{config.context:,}. Choose a smaller one, or put more devices on the mesh's fsdp axis"
        )
        batch = (
            f"the batch of {self.batch_size:,} example(s). Lower batch_size: a device holds its whole share of the "
            "batch, even with gradient accumulation"
        )
        activations = f"the activations of {at_once:,} example(s) at once. " + (
            "Raise microbatches (gradient accumulation), or lower batch_size"
            if at_once > 1
            else f"Lower seq_len from {self.shape[1]:,}"
        )
        kept, gradients = self._state_bytes()
        return {
            model: kept + gradients,
            batch: footprint.batch_bytes(rows, self.shape),
            activations: max(0, at_once * self._example_bytes() - gradients),  # the gradients take their place
        }

    @property
    def _freezes(self) -> bool:
        """If so, nearly everything may be frozen."""
        given = self.settings
        return bool(given.freeze) or (
            isinstance(given, Finetune)
            and bool(given.freeze_backbone or given.word_vectors or given.freeze_layers is not None)
        )

    def _state_bytes(self) -> tuple[float, float]:
        """Of the weights with their moments, and of the gradients. A task need not use the heads."""
        shapes, mesh = parameter_shapes(self.config), self.execution.mesh
        parameters = sum(leaf.size for leaf in jax.tree.leaves([shapes.get("tokens"), shapes.get("backbone")]))
        optimizer = self.settings.optimizer or defaults_for(self.config).optimizer  # fine-tuning's has no fewer
        moments = (1 if optimizer == "muon" else 2) if isinstance(optimizer, str) else 0  # a user's may keep none
        weights = 4 * parameters / (mesh.shape["fsdp"] * mesh.shape["tensor"] if mesh else 1)
        return (weights, 0) if self._freezes else ((1 + moments) * weights, weights)

    def _example_bytes(self) -> float:
        """The estimate is for a backward pass through whole built-in blocks. Any other run holds one layer's states."""
        config, execution = self.config, self.execution
        own_code = config.block or config.backbone or (self.task and not is_built_in(type(self.task)))
        if own_code or self._freezes or config.layers == 1:  # a last layer may compute only one position
            return execution.dtype.itemsize * config.width * math.prod(self.shape)
        if platform_of(execution.mesh) != "cpu":  # its compiler recomputes what it has no room for
            execution = dataclasses.replace(execution, remat=True)
        return _SURE_SHARE * footprint.training(config, execution, self.shape, accumulates=False).per_example
