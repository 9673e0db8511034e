"""Choosing how a run is computed on the devices at hand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from gptbert.console import note, note_once
from gptbert.devices import hosts
from gptbert.devices.chips import has_fast_bfloat16, is_old_gpu
from gptbert.devices.mesh import device_of, make_mesh, row_shards
from gptbert.errors import require
from gptbert.model import Model
from gptbert.nn import footprint
from gptbert.nn.attention import choose_kernel
from gptbert.nn.config import Config, Execution
from gptbert.nn.network import count_parameters
from gptbert.store.code import is_built_in
from gptbert.tasks.base import Batch, coupling_class
from gptbert.train.hyperparameters import Hyperparameters
from gptbert.train.settings import Training
from gptbert.train.splitting import obstacle_to_splitting
from gptbert.train.step import StepConfig

_LOGITS_MIB = {"cpu": 8, "gpu": 4096, "tpu": 1024}
_MOST_UNROLLED = 24  # layers
_QUERY_CHUNK = Execution.query_chunk
_WIDE = 256  # the hidden size from which matrix products take most of a CPU's step


def make_step_config(
    settings: Training,
    model: Model,
    hyperparameters: Hyperparameters,
    example_shape: tuple[int, int],
    devices: Sequence[Any] | None = None,
    batch: Callable[[], Batch] | None = None,
) -> StepConfig:
    """For training on the model's task. `example_shape` is an example's sequences, and the most tokens in one.

    A user's loss is split for gradient accumulation only if that is shown to be exact, on the `batch`.
    """
    config, task, batch_size = model.config, model.task, hyperparameters.batch_size
    assert task is not None
    require(task.__hash__, f"Make {type(task).__name__} a frozen dataclass: compiled programs are kept under it.")
    execution = choose_execution(settings, config, example_shape[1], devices)
    rows = math.ceil(batch_size / row_shards(execution.mesh))
    coupled = (name := coupling_class(task, config)) and f"{name} couples the examples of a batch"
    is_split = (settings.microbatches or 1 + (_examples_that_fit(config, execution, example_shape) < rows)) > 1
    if is_split and batch and not coupled and not is_built_in(type(task), config):
        coupled = obstacle_to_splitting(model.network(execution), task, batch())
    require(
        not coupled or settings.microbatches in (None, 1),
        f"{coupled}, so gradient accumulation would change the loss; leave microbatches out.",
    )
    too_large = _examples_that_fit(config, execution, example_shape) < (rows if coupled else 1)
    if too_large and settings.remat is None and not config.backbone:
        execution = dataclasses.replace(execution, remat=True)
    require(
        (settings.microbatches or 1) <= batch_size,
        f"{settings.microbatches} gradient accumulation steps are more than the batch size of {batch_size}; "
        "lower microbatches.",
    )
    most = _examples_that_fit(config, execution, example_shape)
    # The fewest gradient accumulation steps that fit in memory and leave little of the last one empty.
    fewest = (k for k in range(math.ceil(rows / max(1, most)), rows) if -rows % k <= rows / 8)
    microbatches = settings.microbatches or (1 if coupled else next(fewest, rows))
    optimizer = hyperparameters.make_optimizer(execution)
    return StepConfig(model.network(execution), task, optimizer, microbatches, settings.freeze, settings.log_norms)


def layout_of(config: StepConfig) -> dict[str, Any]:
    execution = config.network.execution
    return {
        "mesh": dict(config.mesh.shape),
        "microbatches": config.microbatches,
        "devices": [device.device_kind for device in config.mesh.devices.flat],
        "hosts": hosts.count(),
        "scan": execution.scan,
        "remat": execution.remat,
        "compute": str(execution.dtype),
        "kernel": execution.kernel,
    }


def choose_execution(
    settings: Training, config: Config, length: int, devices: Sequence[Any] | None = None
) -> Execution:
    mesh = make_mesh(settings.mesh, footprint.STATE_BYTES * count_parameters(config), config.width, devices)
    device = device_of(mesh)
    dtype = jnp.dtype(
        settings.precision or ("float32" if device.platform == "cpu" or is_old_gpu(device) else "bfloat16")
    )
    if is_old_gpu(device):
        slow = "Training is in float32" if dtype == jnp.float32 else "bfloat16 will be slow"
        note(f"{slow}: a {device.device_kind} has no bfloat16 arithmetic.")
    if device.platform == "cpu" and config.width >= _WIDE and has_fast_bfloat16() and settings.precision is None:
        note_once("This processor has bfloat16 instructions; mixed precision (--precision bfloat16) should be faster.")
    kernel, reason = choose_kernel(settings.kernel, config, Execution(dtype=dtype, mesh=mesh))
    if reason:
        note(reason)
    require(
        not ((settings.scan or settings.remat) and config.backbone),
        "scan and remat (gradient checkpointing) apply to the built-in backbone's blocks; leave them out.",
    )
    scan = config.layers > _MOST_UNROLLED and not config.backbone if settings.scan is None else settings.scan
    # Each chunk of the logits passes over the output table's gradient, so much smaller chunks than that only cost time.
    logits_bytes = max(2**20 * _LOGITS_MIB[device.platform], 8 * config.vocab_size * config.width)
    if settings.logits_mib is not None:
        logits_bytes = int(2**20 * settings.logits_mib)
    stored = device.platform == "cpu" and length <= _QUERY_CHUNK  # small matrices, and a CPU is short of arithmetic
    return Execution(
        dtype=dtype,
        kernel=kernel,
        query_chunk=0 if stored else _QUERY_CHUNK,
        scan=scan,
        remat=bool(settings.remat),
        logits_bytes=logits_bytes,
        mesh=mesh,
    )


def _examples_that_fit(config: Config, execution: Execution, shape: tuple[int, int]) -> int:
    """How many examples fit in the memory of one device."""
    fixed, per_example = footprint.training(config, execution, shape, accumulates=True)
    fixed += footprint.logits_bytes(config, execution, 2**31)
    return footprint.Footprint(fixed, per_example).examples_that_fit(execution)
