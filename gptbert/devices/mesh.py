"""The mesh: how the devices divide a batch and a model."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from gptbert.devices.chips import PlannedDevice, memory_of
from gptbert.devices.connecting import all_devices
from gptbert.errors import require

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")  # the axes that divide a batch

MeshShape = str | Mapping[str, int]

_STATE_SHARE = 1 / 6  # of a device's memory, past which the state is divided


def make_mesh(
    shape: MeshShape | None = None, state_bytes: float = 0, width: int = 0, devices: Sequence[Any] | None = None
) -> Mesh:
    """`shape` is like `data=2,fsdp=4`. Left out, the state is divided as little as its size allows, along `width`."""
    devices = devices or all_devices()
    on_tpu = devices[0].platform == "tpu"
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if on_tpu else 1
    if shape is None:
        within, room = len(devices) // slices, _STATE_SHARE * memory_of(devices[0])
        possible = [size for size in range(1, within + 1) if within % size == 0 and width % size == 0]
        fsdp = next((size for size in possible if state_bytes / size <= room), possible[-1])
        shape = {"data": len(devices) // fsdp, "fsdp": fsdp}
    if isinstance(shape, str):
        pairs = re.findall(r"(\w+)=(\d+)(?:,|$)", shape.replace(" ", ""))
        require(len(dict(pairs)) == shape.count(",") + 1, f"The mesh {shape!r} should look like data=2,fsdp=4.")
        shape = {axis: int(size) for axis, size in pairs}
    require(set(shape) <= set(AXES), f"The mesh has the axes {', '.join(shape)}; they must be among {', '.join(AXES)}.")
    data, *others = sizes = [shape.get(axis, 1) for axis in AXES]
    require(
        min(sizes) > 0 and math.prod(sizes) == len(devices),
        f"The mesh {dict(shape)} has {math.prod(sizes)} places but JAX sees {len(devices)} "
        f"{devices[0].platform} device(s); make the sizes multiply to that.",
    )
    require(data % slices == 0, f"Only the data axis may span slices; make it a multiple of {slices}.")
    if isinstance(devices[0], PlannedDevice):
        grid = np.array(devices).reshape(sizes)
    elif slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(
            [data // slices, *others], [slices, 1, 1], devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(np.asarray(grid), AXES)


def device_of(mesh: Mesh | None) -> Any:
    """One of the mesh's devices, which are all alike."""
    return jax.devices()[0] if mesh is None else mesh.devices.flat[0]


def platform_of(mesh: Mesh | None) -> str:
    return device_of(mesh).platform


def row_shards(mesh: Mesh | None) -> int:
    return 1 if mesh is None else math.prod(mesh.shape[axis] for axis in ROWS)
