"""The device mesh, and the rules that lay arrays out on it."""

import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptbert.errors import require

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")  # the axes that divide a batch

# The first pattern that matches a parameter's path gives its axes; the optimiser's moments follow their parameter.
_RULES = (
    (r"(query|key|value|up|gate)/kernel$", ("fsdp", "tensor")),
    (r"(output|down)/kernel$", ("tensor", "fsdp")),
    (r"(embedding|table)$", (None, "fsdp")),
    (r"kernel$", ("fsdp", None)),
)


def make_mesh(shape: str | Mapping[str, int] | None = None) -> Mesh:
    """`shape` is like `data=2,fsdp=4`. Left out, every device holds the whole model and a part of the batch."""
    if shape is None:
        shape = {"data": jax.device_count()}
    if isinstance(shape, str):
        pairs = re.findall(r"(\w+)=(\d+)(?:,|$)", shape.replace(" ", ""))
        require(len(dict(pairs)) == shape.count(",") + 1, f"The mesh {shape!r} should look like data=2,fsdp=4.")
        shape = {axis: int(size) for axis, size in pairs}
    require(set(shape) <= set(AXES), f"The mesh has the axes {', '.join(shape)}; they must be among {', '.join(AXES)}.")
    sizes = [shape.get(axis, 1) for axis in AXES]
    require(
        math.prod(sizes) == jax.device_count(),
        f"The mesh {dict(shape)} has {math.prod(sizes)} places but JAX sees {jax.device_count()} "
        f"{jax.default_backend()} device(s); make the sizes multiply to that.",
    )
    return Mesh(np.asarray(mesh_utils.create_device_mesh(sizes)), AXES)


def platform_of(mesh: Mesh | None) -> str:
    return jax.default_backend() if mesh is None else mesh.devices.flat[0].platform


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROWS)


def state_shardings(tree: Any, mesh: Mesh) -> Any:
    def sharding(path: Any, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        axes = next((axes for pattern, axes in _RULES if re.search(pattern, name) and len(axes) == leaf.ndim), ())
        fitting = [
            axis if axis and mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(axes, leaf.shape, strict=False)
        ]
        return NamedSharding(mesh, PartitionSpec(*fitting) if any(fitting) else PartitionSpec())

    return jax.tree_util.tree_map_with_path(sharding, tree)


def by_rows(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Keeps an activation divided like its batch, so that XLA moves weights to rows and not rows to weights."""
    if mesh is None or mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(ROWS)))
