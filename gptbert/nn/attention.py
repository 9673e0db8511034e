"""Attention kernels: the plain form, which is the reference, and the fused ones for GPUs and TPUs."""

import dataclasses
import functools
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from gptbert.devices.chips import is_nvidia, is_old_gpu, is_old_tpu
from gptbert.devices.mesh import device_of, platform_of
from gptbert.devices.sharding import BY_ROWS, heads_axis
from gptbert.errors import require
from gptbert.nn.chunks import in_chunks
from gptbert.nn.config import Config, Direction, Execution, Kernel
from gptbert.nn.precision import in_both_passes
from gptbert.nn.products import product

_SPLASH_TILE = 128
_CUDNN_CHUNK = 256


@flax.struct.dataclass
class Tree:
    """Sequences that share beginnings, laid out depth first: a key is seen from its place to its branch's end."""

    positions_BK: Array  # within each token's own sequence
    ends_BK: Array


@flax.struct.dataclass
class Visibility:
    """Which keys a query sees. Padding is always on the right, and what it outputs has no meaning."""

    direction: Direction = flax.struct.field(pytree_node=False)
    window: int | None = flax.struct.field(pytree_node=False, default=None)
    lengths_B: Array | None = None
    documents_BT: Array | None = None  # positions see only those with the same number
    places_BT: Array | None = None  # with a key-value cache: where in it the new tokens go
    before: int = flax.struct.field(pytree_node=False, default=0)  # the most keys that it holds before the first
    tree: Tree | None = None
    causal_B: Array | None = None  # rows that see nothing to their right, whatever the direction

    def reach(self) -> tuple[int | None, int | None]:
        """How far a query sees to its left and to its right; None for no limit."""
        band = None if self.window is None else self.window - 1
        return (0 if self.direction == "right-to-left" else band, 0 if self.direction == "causal" else band)

    def reach_by_number(self) -> tuple[int | None, int | None]:
        """The same in numbers of keys, from the query's number. In a tree, a near key may have any earlier number."""
        left, right = self.reach()
        return None if self.tree else left, None if right is None else right + self.before

    def span(self, queries_Q: Array) -> tuple[Array, Array]:
        """The first key that any of these queries may see in its document, and the key after the last."""
        assert self.documents_BT is not None
        length = self.documents_BT.shape[1]
        seen_K = self.mask(jnp.minimum(queries_Q, length - 1)[None], length).any(axis=(0, 1, 2))
        return jnp.argmax(seen_K), length - jnp.argmax(seen_K[::-1])

    def groups(self, length: int) -> Array | None:
        """Documents and padding as one numbering. Padding sees padding, so no query is left with nothing."""
        if self.lengths_B is None or self.direction == "causal":
            return self.documents_BT
        real_BT = jnp.arange(length) < self.lengths_B[:, None]
        return jnp.where(real_BT, 0 if self.documents_BT is None else self.documents_BT, -1)

    def mask(self, queries_BQ: Array, keys: int, keys_K: Array | None = None) -> Array:
        """Of shape [B, 1, Q, K], given the index of each query among the keys. `keys_K` chooses some of those."""
        keys_K = jnp.arange(keys) if keys_K is None else keys_K

        def of_pairs(x_BT: Array) -> tuple[Array, Array]:
            own_BQ = jnp.take_along_axis(x_BT, queries_BQ, axis=1, mode="clip")
            return own_BQ[:, :, None], jnp.take(x_BT, keys_K, axis=1, mode="clip")[:, None]

        ahead_BQK = keys_K - queries_BQ[:, :, None]
        left, right = (keys if limit is None else limit for limit in self.reach())
        mask_BQK = (ahead_BQK <= right) & (keys_K >= 0) & (keys_K < keys)
        if self.tree is not None:
            above_BQK = queries_BQ[:, :, None] < of_pairs(self.tree.ends_BK)[1]
            return (mask_BQK & above_BQK & (jnp.subtract(*of_pairs(self.tree.positions_BK)) <= left))[:, None]
        mask_BQK &= ahead_BQK >= -left
        if self.causal_B is not None:
            mask_BQK &= (ahead_BQK <= 0) | (self.causal_B == 0)[:, None, None]
        if (groups_BT := self.groups(keys)) is not None:
            mask_BQK &= jnp.equal(*of_pairs(groups_BT))
        return mask_BQK[:, None]


def plain(
    q_BQHE: Array,
    k_BJKE: Array,
    v_BJKE: Array,
    mask_B1QK: Array,
    drop: Callable[[Array], Array],
    bias_BHQK: Array | None = None,
) -> Array:
    """`drop` is handed the weights before they are normalised. Keys and values may have J heads, each for G of the H.

    As in flash attention, the softmax's sum divides the output. That saves two passes over the matrix each way.
    """
    (rows, queries, heads, size), (_, shared, keys, _) = q_BQHE.shape, k_BJKE.shape
    # A group's heads count as more queries, so that no key is copied.
    scores = product("bhqe,bhke->bhqk", q_BQHE.swapaxes(1, 2).reshape(rows, shared, -1, size), k_BJKE, jnp.float32)
    scores_BHQK = scores.reshape(rows, heads, queries, keys) * size**-0.5
    scores_BHQK = jnp.where(mask_B1QK, scores_BHQK if bias_BHQK is None else scores_BHQK + bias_BHQK, -1e30)
    weights_BHQK = jnp.exp(scores_BHQK - jax.lax.stop_gradient(scores_BHQK.max(axis=-1, keepdims=True)))
    mixed = product("bhqk,bhke->bhqe", drop(weights_BHQK.astype(v_BJKE.dtype)).reshape(scores.shape), v_BJKE)
    mixed_BHQE = mixed.reshape(rows, heads, queries, size) / weights_BHQK.sum(axis=-1, keepdims=True)
    return mixed_BHQE.astype(v_BJKE.dtype).swapaxes(1, 2)


def fused(q_BTHE: Array, k_BTHE: Array, v_BTHE: Array, visible: Visibility, execution: Execution) -> Array:
    if visible.causal_B is not None:  # a kernel has one pattern for all its rows
        ways = [dataclasses.replace(visible, causal_B=None, direction=way) for way in ("causal", visible.direction)]
        causal_BTHE, other_BTHE = (fused(q_BTHE, k_BTHE, v_BTHE, way, execution) for way in ways)
        return jnp.where(visible.causal_B[:, None, None, None], causal_BTHE, other_BTHE)
    mesh, length = execution.mesh, q_BTHE.shape[1]
    kernel: Callable[..., Array] = _cudnn
    if execution.kernel == "splash":
        kernel = functools.partial(_splash, interpret=platform_of(mesh) != "tpu")
        kernel = in_both_passes(execution.matmul_precision, kernel)
    if extra := -length % (_SPLASH_TILE if execution.kernel == "splash" else 2):
        q_BTHE, k_BTHE, v_BTHE = (jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))) for x in (q_BTHE, k_BTHE, v_BTHE))
        if visible.lengths_B is None:
            visible = visible.replace(lengths_B=jnp.full(len(q_BTHE), length))  # type: ignore[attr-defined]
        if visible.documents_BT is not None:
            padded_BT = jnp.pad(visible.documents_BT, ((0, 0), (0, extra)))
            visible = visible.replace(documents_BT=padded_BT)  # type: ignore[attr-defined]
    if mesh is not None and mesh.size > 1:  # XLA cannot divide a kernel, so each device runs it on its own part
        heads = PartitionSpec(*BY_ROWS, None, heads_axis(k_BTHE.shape[2], mesh))
        specs = (heads, heads, heads, BY_ROWS)
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return kernel(q_BTHE, k_BTHE, v_BTHE, visible)[:, :length]


def _cudnn(q_BTHE: Array, k_BTHE: Array, v_BTHE: Array, visible: Visibility) -> Array:
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    inputs, (rows, length, *_), (left, right) = (q_BTHE, k_BTHE, v_BTHE), q_BTHE.shape, visible.reach()
    if visible.documents_BT is None and visible.direction == "causal":
        window = None if left is None or left >= length - 1 else (left, 0)
        return attend(*inputs, is_causal=True, local_window_size=window)
    if visible.documents_BT is None and left is None and right is None:
        lengths_B = None if visible.lengths_B is None else jnp.maximum(visible.lengths_B, 1).astype(jnp.int32)
        return attend(*inputs, key_value_seq_lengths=lengths_B)

    def masked(q_BQHE: Array, k_BKHE: Array, v_BKHE: Array, queries_Q: Array, keys_K: Array) -> Array:
        queries_BQ = jnp.broadcast_to(jnp.minimum(queries_Q, length - 1), (rows, len(queries_Q)))
        return attend(q_BQHE, k_BKHE, v_BKHE, mask=visible.mask(queries_BQ, length, keys_K))

    # cuDNN takes other patterns only as a mask in memory, so it gets that of one chunk at a time.
    return in_chunks(masked, *inputs, (left, right), _CUDNN_CHUNK, axis=1)


def _splash(q_BTHE: Array, k_BTHE: Array, v_BTHE: Array, visible: Visibility, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, head_size = q_BTHE.shape
    reach, shape = visible.reach(), (length, length)
    mask = splash.FullMask(shape) if reach == (None, None) else splash.LocalMask(shape, reach, offset=0)
    tile = next(size for size in (512, 256, _SPLASH_TILE) if length % size == 0)
    tiles = splash.BlockSizes(tile, tile, tile, tile, tile, tile, use_fused_bwd_kernel=True)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=tiles, interpret=interpret
    )
    groups_BT = visible.groups(length)
    groups = None if groups_BT is None else splash.SegmentIds(groups_BT.astype(jnp.int32), groups_BT.astype(jnp.int32))
    q_BHTE, k_BHTE, v_BHTE = (x.swapaxes(1, 2) for x in (q_BTHE * head_size**-0.5, k_BTHE, v_BTHE))
    return jax.vmap(kernel)(q_BHTE, k_BHTE, v_BHTE, groups).swapaxes(1, 2)  # type: ignore[union-attr]


def choose_kernel(wanted: Kernel | None, config: Config, execution: Execution) -> tuple[Kernel, str | None]:
    """The kernel to use and, where the platform's fused one cannot serve, the reason."""
    device = device_of(execution.mesh)
    native: dict[str, Kernel] = {"tpu": "splash", "gpu": "cudnn"}
    require(config.attends or wanted is None, "This backbone has no attention; leave kernel out.")
    kernel = wanted or (native.get(device.platform, "plain") if config.attends else "plain")
    if (obstacle := obstacle_to(kernel, config, execution)) is None:
        return kernel, None
    require(wanted is None, f"The {kernel} attention kernel cannot be used: {obstacle}.")
    return "plain", f"Attention takes the plain, slower path. The {kernel} kernel cannot be used: {obstacle}."


def obstacle_to(kernel: Kernel, config: Config, execution: Execution) -> str | None:
    device = device_of(execution.mesh)
    if kernel == "cudnn" and is_old_gpu(device):
        return f"it needs compute capability 8.0, and a {device.device_kind} has {device.compute_capability}"
    if kernel == "splash" and is_old_tpu(device):
        return f"it needs TPU v4 or later, and this is a {device.device_kind}"
    if kernel != "plain" and config.attention_dropout > 0:
        return "it has no attention dropout; set attention_dropout to 0"
    if kernel == "cudnn" and not is_nvidia(device):
        return "it needs an NVIDIA GPU"
    if kernel == "cudnn" and execution.dtype == jnp.float32:
        return "it has no float32 form; set precision to bfloat16"
    if kernel == "cudnn" and (config.head_size % 8 or config.head_size > 128):
        return "it needs the head size (width / heads) to be a multiple of 8, and at most 128"
    return None
