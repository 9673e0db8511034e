"""Choosing how a run is computed on the devices at hand."""

import math

import jax
import jax.numpy as jnp

from gptbert.console import note
from gptbert.devices.mesh import make_mesh, platform_of, row_shards
from gptbert.errors import require
from gptbert.nn.attention import choose_kernel
from gptbert.nn.config import Config, Execution
from gptbert.training.recipes import Recipe
from gptbert.training.settings import Training

_LOGITS_MIB = {"cpu": 8, "gpu": 4096, "tpu": 1024}
_CPU_BYTES = 12 * 2**30  # a CPU reports no limit


def choose_execution(settings: Training, config: Config) -> Execution:
    mesh = make_mesh(settings.mesh)
    platform = platform_of(mesh)
    dtype = jnp.dtype(settings.precision or ("float32" if platform == "cpu" else "bfloat16"))
    kernel, reason = choose_kernel(settings.kernel, config, Execution(dtype=dtype, mesh=mesh))
    if reason:
        note(reason)
    require(not (settings.scan and config.backbone), "scan applies to the built-in backbone's blocks; leave it out.")
    # Each piece of the logits passes over the output table's gradient, so much smaller pieces than that only cost time.
    logits_bytes = max(2**20 * _LOGITS_MIB[platform], 8 * config.vocab_size * config.width)
    if settings.logits_mib is not None:
        logits_bytes = int(2**20 * settings.logits_mib)
    return Execution(
        dtype=dtype, kernel=kernel, scan=settings.scan, remat=settings.remat, logits_bytes=logits_bytes, mesh=mesh
    )


def choose_microbatches(
    settings: Training, recipe: Recipe, config: Config, execution: Execution, row_shape: tuple[int, int]
) -> int:
    """By default the fewest at which a rough count of the saved activations fills under half of a device."""
    if settings.microbatches:
        require(
            settings.microbatches <= recipe.batch_size,
            f"{settings.microbatches} micro-batches are more than the batch's {recipe.batch_size} rows; ask for fewer.",
        )
        return settings.microbatches
    assert execution.mesh is not None
    size = execution.dtype.itemsize
    layer = size * (8 * config.width + 2 * config.inner_width)
    if execution.kernel == "plain":
        layer += (4 + size) * config.heads * row_shape[1]
    token = 2 * layer + config.layers * (size * config.width if execution.remat else layer)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _CPU_BYTES)
    rows = math.ceil(recipe.batch_size / row_shards(execution.mesh))
    return next(
        (k for k in range(1, rows) if rows % k == 0 and rows // k * math.prod(row_shape) * token < memory / 2), rows
    )
