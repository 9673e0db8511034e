"""The rules that lay arrays out on a mesh, and moving them there from the host."""

import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptbert.devices.mesh import ROWS, row_shards
from gptbert.errors import require
from gptbert.store.weights import on_host

BY_ROWS = PartitionSpec(ROWS)

# The first pattern that matches a parameter's path gives its axes; the optimiser's moments follow their parameter.
_RULES = (
    (r"(query|key|value|up|gate)/kernel$", ("fsdp", "tensor")),
    (r"(output|down)/kernel$", ("tensor", "fsdp")),
    (r"(embedding|table)$", (None, "fsdp")),
    (r"kernel$", ("fsdp", None)),
)


def state_shardings(tree: Any, mesh: Mesh, config: Any = None) -> Any:
    """The `sharding_rules` of the configuration's own block or backbone come first."""
    modules = (config.block, config.backbone) if config else ()
    rules = [*(rule for module in modules for rule in getattr(module, "sharding_rules", ())), *_RULES]
    unknown = {axis for _, axes in rules for axis in axes} - {None, "fsdp", "tensor"}
    require(not unknown, f"sharding_rules name the axes {sorted(map(str, unknown))}; give fsdp, tensor or None.")

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        axes = next((axes for pattern, axes in rules if re.search(pattern, name) and len(axes) == len(leaf.shape)), ())
        fitting = [
            axis if axis and mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(axes, leaf.shape, strict=False)
        ]
        return NamedSharding(mesh, PartitionSpec(*fitting) if any(fitting) else PartitionSpec())

    return jax.tree_util.tree_map_with_path(sharding, tree)


def put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Every host holds the same `array`, and gives its own devices their parts."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.asarray(array[index]))


def on_mesh(params: Any, mesh: Mesh, config: Any = None) -> Any:
    """What is not yet in its place passes through the host, a tensor at a time."""

    def placed(leaf: Any, sharding: NamedSharding) -> jax.Array:
        return leaf if getattr(leaf, "sharding", None) == sharding else put(on_host(leaf), sharding)

    return jax.tree.map(placed, params, state_shardings(params, mesh, config))


def by_rows(array: jax.Array, mesh: Mesh | None, heads: bool = False) -> jax.Array:
    """Keeps an activation divided like its batch, so that XLA moves weights to rows and not rows to weights.

    With `heads` it is [rows, heads, ...]. A batch that the mesh does not divide is left to XLA.
    """
    if mesh is None or mesh.size == 1 or len(array) % row_shards(mesh):
        return array
    spec = PartitionSpec(ROWS, heads_axis(array.shape[1], mesh)) if heads else BY_ROWS
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def heads_axis(heads: int, mesh: Mesh) -> str | None:
    return "tensor" if heads % mesh.shape["tensor"] == 0 else None


def by_rows_and_vocabulary(logits: jax.Array, mesh: Mesh | None) -> jax.Array:
    """So that every device computes its own share of the product with the vocabulary."""
    if mesh is None or mesh.size == 1 or len(logits) % row_shards(mesh):
        return logits
    spec = PartitionSpec(ROWS, *[None] * (logits.ndim - 2), "tensor")
    return jax.lax.with_sharding_constraint(logits, NamedSharding(mesh, spec))


def with_whole_tables(params: Any, mesh: Mesh | None) -> Any:
    """Gathers embedding tables before they are looked up. Left to itself, XLA would gather the whole batch."""
    if mesh is None or mesh.shape["fsdp"] == 1:
        return params

    def gathered(path: Any, leaf: Any) -> Any:
        is_table = jax.tree_util.keystr(path, simple=True, separator="/").endswith("embedding")
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, PartitionSpec())) if is_table else leaf

    return jax.tree_util.tree_map_with_path(gathered, params)
