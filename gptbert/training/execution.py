"""Choosing how a run is computed on the devices at hand."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from gptbert.console import note
from gptbert.devices.chips import memory_of
from gptbert.devices.mesh import make_mesh, platform_of, row_shards
from gptbert.errors import require
from gptbert.nn.attention import choose_kernel
from gptbert.nn.config import Config, Execution
from gptbert.nn.network import count_parameters
from gptbert.training.job import Job
from gptbert.training.settings import Training
from gptbert.training.step import Program

_LOGITS_MIB = {"cpu": 8, "gpu": 4096, "tpu": 1024}
_STATE_BYTES = 16  # for a parameter: its value, its gradient and two moments
_MOST_UNROLLED = 24  # layers


def make_program(settings: Training, job: Job, devices: Sequence[Any] | None = None) -> Program:
    require(job.task.__hash__, f"Make {type(job.task).__name__} a frozen dataclass: a compiled step is kept under it.")
    config, batch_size, row_shape = job.start.config, job.recipe.batch_size, job.row_shape
    execution = choose_execution(settings, config, devices)
    if settings.remat is None and not config.backbone and not _rows_that_fit(config, execution, row_shape):
        execution = dataclasses.replace(execution, remat=True)
    require(
        (settings.microbatches or 1) <= batch_size,
        f"{settings.microbatches} micro-batches are more than the batch's {batch_size} rows; ask for fewer.",
    )
    rows, most = math.ceil(batch_size / row_shards(execution.mesh)), _rows_that_fit(config, execution, row_shape)
    # The fewest that fit and leave little of the last one empty.
    fewest = (k for k in range(1, rows) if math.ceil(rows / k) <= most and -rows % k <= rows / 32)
    microbatches = settings.microbatches or next(fewest, rows)
    optimizer = job.recipe.make_optimizer(execution)
    return Program(job.start.network(execution), job.task, optimizer, microbatches, job.frozen)


def choose_execution(settings: Training, config: Config, devices: Sequence[Any] | None = None) -> Execution:
    mesh = make_mesh(settings.mesh, _STATE_BYTES * count_parameters(config), config.width, devices)
    platform = platform_of(mesh)
    dtype = jnp.dtype(settings.precision or ("float32" if platform == "cpu" else "bfloat16"))
    kernel, reason = choose_kernel(settings.kernel, config, Execution(dtype=dtype, mesh=mesh))
    if reason:
        note(reason)
    require(
        not ((settings.scan or settings.remat) and config.backbone),
        "scan and remat apply to the built-in backbone's blocks; leave them out.",
    )
    scan = config.layers > _MOST_UNROLLED and not config.backbone if settings.scan is None else settings.scan
    # Each piece of the logits passes over the output table's gradient, so much smaller pieces than that only cost time.
    logits_bytes = max(2**20 * _LOGITS_MIB[platform], 8 * config.vocab_size * config.width)
    if settings.logits_mib is not None:
        logits_bytes = int(2**20 * settings.logits_mib)
    return Execution(
        dtype=dtype, kernel=kernel, scan=scan, remat=bool(settings.remat), logits_bytes=logits_bytes, mesh=mesh
    )


def _rows_that_fit(config: Config, execution: Execution, row_shape: tuple[int, int]) -> int:
    """On one device: as many as a rough count of their saved activations puts in half of what the state leaves."""
    assert execution.mesh is not None
    size, (_, fsdp, tensor) = execution.dtype.itemsize, execution.mesh.shape.values()
    divided = size * (4 * config.width + 2 * config.inner_width)
    if execution.kernel == "plain":
        divided += (4 + size) * config.heads * row_shape[1]
    layer = size * (4 * config.width + 16 * (config.cells or 0)) + divided / tensor
    token = 2 * layer + config.layers * (size * config.width if execution.remat else layer)
    token += size * config.word_bytes * sum(config.filters)
    free = memory_of(execution.mesh.devices.flat[0]) - _STATE_BYTES * count_parameters(config) / (fsdp * tensor)
    return max(0, int(free / 2 / (token * math.prod(row_shape))))
