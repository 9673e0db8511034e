"""What TPUs hold and do, and their slices as the compiler sees them without a machine."""

import functools
import importlib.util
import os
import re
import timeit
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import hardware_utils
from jax.experimental import topologies

from gptbert.errors import require

_CPU_BYTES = 12 * 2**30  # a CPU reports no limit


class Chip(NamedTuple):
    device_kind: str
    gib: float  # what a program may use
    peak_flops: float  # in bfloat16
    axes: int  # of the torus; the names of three-dimensional slices count cores, two to a chip
    most: int  # in a slice


CHIPS = {
    "v4": Chip("TPU v4", 30.75, 275e12, 3, 4096),
    "v5e": Chip("TPU v5 lite", 15.75, 197e12, 2, 256),
    "v5p": Chip("TPU v5", 95.0, 459e12, 3, 4096),
    "v6e": Chip("TPU v6 lite", 31.25, 918e12, 2, 256),
}


def chip_of(device: Any) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.device_kind == device.device_kind), None)


def memory_of(device: Any) -> int:
    """In bytes. Another host's device is taken to be like this host's."""
    if chip := chip_of(device):
        return int(chip.gib * 2**30)
    return (device.client.local_devices()[0].memory_stats() or {}).get("bytes_limit", _CPU_BYTES)


def measured_flops(dtype: Any) -> float:
    """What one local device reaches on a large matrix product: the best of five tries."""
    size, repeats = (1024, 4) if jax.default_backend() == "cpu" else (8192, 16)
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    multiply = jax.jit(functools.partial(jnp.matmul, precision="highest" if dtype == np.float32 else None))
    seconds = timeit.repeat(
        lambda: [multiply(matrix, matrix) for _ in range(repeats)][-1].block_until_ready(), number=1
    )
    return 2 * size**3 * repeats / min(seconds)


def topology_of(target: str) -> str:
    """From Google's name for a type, such as v5p-256, to the compiler's: v5p:4x4x8."""
    match = re.fullmatch(r"(v4|v5e|v5p|v6e)-(\d{1,5})", target.strip().lower().replace("v5litepod", "v5e"))
    require(match, f"The target {target!r} is not a TPU type; give one like v4-8, v5e-16, v5p-128 or v6e-8.")
    assert match
    chip, shapes = CHIPS[match[1]], {}
    sides, cores = [2, 2, 1][: chip.axes], chip.axes - 1
    if chip.axes == 2:
        shapes[1] = [1, 1]
    for doublings in range(chip.most.bit_length() - 2):
        shapes[4 * 2**doublings * cores] = sides
        sides = sorted([2 * min(sides), *sorted(sides)[1:]])
    require(int(match[2]) in shapes, f"A {match[1]} comes in the sizes {', '.join(map(str, shapes))}; choose one.")
    return f"{match[1]}:{'x'.join(map(str, shapes[int(match[2])]))}"


def imagined_devices(target: str, slices: int = 1) -> list[Any]:
    """Programs compile for them, but cannot run."""
    topology = topology_of(target)
    require(importlib.util.find_spec("libtpu"), "Planning for a TPU needs its compiler; install gptbert[tpu].")
    options: dict[str, Any] = {"num_slices": slices}
    if topology.count("x") == 2:
        options["chip_config_name"] = "megacore"  # a chip's two cores act as one device
    if topology.endswith(":1x1"):
        options["chips_per_host_bounds"] = (1, 1, 1)
    # As libtpu starts it asks the cloud's metadata server what it runs on, unless it is told.
    told = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    }
    with mock.patch.dict(os.environ, {} if hardware_utils.num_available_tpu_chips_and_device_id()[0] else told):
        return list(topologies.get_topology_desc(topology, "tpu", **options).devices)
