"""What TPUs and GPUs hold and do, and stand-ins for those that are not at hand."""

import dataclasses
import functools
import importlib.util
import os
import re
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.errors import require

_CPU_BYTES = 12 * 2**30
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_GPU_SHARE = 0.75  # of a GPU's memory, which JAX takes by default


class Tpu(NamedTuple):
    device_kind: str
    gib: float  # what a program may use
    peak_flops: float  # in bfloat16
    axes: int  # of the torus; the names of three-dimensional slices count cores, two to a chip
    most: int  # in a slice


class Gpu(NamedTuple):
    device_kind: str
    gib: float
    peak_flops: float  # dense, in bfloat16; in float32 for a card that has no bfloat16
    compute_capability: str


TPUS = {
    "v4": Tpu("TPU v4", 30.75, 275e12, 3, 4096),
    "v5e": Tpu("TPU v5 lite", 15.75, 197e12, 2, 256),
    "v5p": Tpu("TPU v5", 95.0, 459e12, 3, 4096),
    "v6e": Tpu("TPU v6 lite", 31.25, 918e12, 2, 256),
}
GPUS = {
    "h200": Gpu("NVIDIA H200", 140.4, 989e12, "9.0"),
    "h100": Gpu("NVIDIA H100 80GB", 79.6, 989e12, "9.0"),
    "a100": Gpu("NVIDIA A100 40GB", 40.0, 312e12, "8.0"),
    "a100-80gb": Gpu("NVIDIA A100 80GB", 80.0, 312e12, "8.0"),
    "l4": Gpu("NVIDIA L4", 22.5, 121e12, "8.9"),
    "t4": Gpu("NVIDIA T4", 15.0, 8.1e12, "7.5"),
}


@dataclasses.dataclass(frozen=True)
class PlannedDevice:
    """Has all that the choice of mesh, kernel and batch size reads. Nothing compiles or runs on it."""

    id: int
    platform: str
    device_kind: str
    memory: int
    peak_flops: float
    slice_index: int = 0
    compute_capability: str = ""


def _tpu_of(device: Any) -> Tpu | None:
    return next((chip for chip in TPUS.values() if chip.device_kind == device.device_kind), None)


def memory_of(device: Any) -> int:
    """The bytes that automatic settings plan with. On a CPU they are fixed, so that all machines choose alike."""
    return (device.platform != "cpu" and capacity_of(device)) or _CPU_BYTES


def capacity_of(device: Any) -> int | None:
    """In bytes, if it is known. Another host's device is taken to be like this host's."""
    if isinstance(device, PlannedDevice):
        return device.memory
    if chip := _tpu_of(device):
        return int(chip.gib * 2**30)
    if device.platform != "cpu":
        return (device.client.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):  # Windows
        return None
    limits = [int(text) for path in _CONTAINER_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits]) // jax.local_device_count()


def is_old_gpu(device: Any) -> bool:
    """Before compute capability 8.0 a GPU has neither bfloat16 products nor cuDNN's fused attention."""
    major = re.match(r"(\d+)\.", str(getattr(device, "compute_capability", "")))
    return device.platform == "gpu" and bool(major and int(major[1]) < 8)


def is_old_tpu(device: Any) -> bool:
    """On these, Pallas cannot multiply bfloat16 operands into a float32 result, as Splash attention does."""
    return device.device_kind in ("TPU v2", "TPU v3")


@functools.cache
def has_fast_bfloat16() -> bool:
    """Whether this machine's processor has bfloat16 instructions, as far as Linux says."""
    listing = Path("/proc/cpuinfo")
    return listing.exists() and bool({"avx512_bf16", "amx_bf16", "bf16"} & set(listing.read_text().split()))


def is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and not str(getattr(device, "compute_capability", "")).startswith("gfx")


def published_flops(device: Any) -> float | None:
    """None for a CPU or a GPU at hand: cards of one name differ, so they are measured."""
    chip = device if isinstance(device, PlannedDevice) else _tpu_of(device)
    return chip.peak_flops if chip else None


def measured_flops(dtype: Any) -> float:
    """What one local device reaches on a large matrix product: the best of five tries."""
    size, repeats = (1024, 4) if jax.default_backend() == "cpu" else (8192, 16)
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    # On a CPU only a float32 result gets the bfloat16 instructions.
    form: Any = {"preferred_element_type": np.float32} if jax.default_backend() == "cpu" else {}
    multiply = jax.jit(functools.partial(jnp.matmul, precision="highest" if dtype == np.float32 else None, **form))
    seconds = timeit.repeat(
        lambda: [multiply(matrix, matrix) for _ in range(repeats)][-1].block_until_ready(), number=1
    )
    return 2 * size**3 * repeats / min(seconds)


def _parsed(target: str) -> tuple[str, int]:
    name, _, size = target.strip().lower().replace("v5litepod", "v5e").rpartition("-")
    require(
        name in TPUS | GPUS and re.fullmatch(r"[1-9]\d{0,4}", size),
        f"The target {target!r} is not known. Give a TPU type such as v4-8, v5e-16, v5p-128 or v6e-8, or a GPU and "
        f"their number, such as h100-8. The GPUs are {', '.join(GPUS)}.",
    )
    return name, int(size)


def topology_of(target: str) -> str:
    """From Google's name for a type, such as v5p-256, to the compiler's: v5p:4x4x8."""
    name, size = _parsed(target)
    chip, shapes = TPUS[name], {}
    sides, cores = [2, 2, 1][: chip.axes], chip.axes - 1
    if chip.axes == 2:
        shapes[1] = [1, 1]
    for doublings in range(chip.most.bit_length() - 2):
        shapes[4 * 2**doublings * cores] = sides
        sides = sorted([2 * min(sides), *sorted(sides)[1:]])
    require(size in shapes, f"A {name} comes in the sizes {', '.join(map(str, shapes))}; choose one.")
    return f"{name}:{'x'.join(map(str, shapes[size]))}"


def planned_devices(target: str, slices: int = 1) -> list[PlannedDevice]:
    name, size = _parsed(target)
    if gpu := GPUS.get(name):
        require(slices == 1, f"slices is for TPUs; give the number of GPUs in the target, as in {name}-16.")
        memory = int(_GPU_SHARE * gpu.gib * 2**30)
        return [
            PlannedDevice(index, "gpu", gpu.device_kind, memory, gpu.peak_flops, 0, gpu.compute_capability)
            for index in range(size)
        ]
    tpu, chips = TPUS[name], int(np.prod(list(map(int, topology_of(target).partition(":")[2].split("x")))))
    return [
        PlannedDevice(index, "tpu", tpu.device_kind, int(tpu.gib * 2**30), tpu.peak_flops, index // chips)
        for index in range(chips * slices)
    ]


def has_compiler(target: str) -> bool:
    return _parsed(target)[0] in TPUS and importlib.util.find_spec("libtpu") is not None


def compiler_devices(target: str, slices: int = 1) -> list[Any]:
    """A TPU slice as libtpu sees it without a machine. Programs compile for it, but cannot run."""
    from unittest import mock

    from jax.experimental import topologies

    topology = topology_of(target)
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
    with mock.patch.dict(os.environ, {} if on_tpu_vm() else told):
        return list(topologies.get_topology_desc(topology, "tpu", **options).devices)


def on_tpu_vm() -> bool:
    """As it is imported, JAX sets this variable only if it finds both TPU chips and libtpu."""
    return "TPU_ML_PLATFORM" in os.environ
