"""The Transformer that GPT-1, GPT-2, GPT-3 and BERT are configurations of.

Names end in their axes: B sequences, T positions, Q queries, K keys, D hidden size, H heads, E head size,
F the MLP's inner size.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.console import note_once
from gptbert.devices.sharding import by_rows
from gptbert.nn import attention
from gptbert.nn.attention import Visibility
from gptbert.nn.config import Config, Execution
from gptbert.nn.layers import dense, gelu, initializer, norm, position_initializer, rotate
from gptbert.nn.randomness import Randomness
from gptbert.nn.terms import summed_terms


@flax.struct.dataclass
class Context:
    """What a block needs to know beside its input."""

    positions_BT: Array
    visible: Visibility
    noise: Randomness
    execution: Execution = flax.struct.field(pytree_node=False)
    kept: list[Array] | None = flax.struct.field(pytree_node=False, default=None)
    word_starts_BT: Array | None = None  # for a model that reads characters
    _layer: int | None = flax.struct.field(pytree_node=False, default=None)
    _scanned_layer: Array | None = None
    _first_only: bool = flax.struct.field(pytree_node=False, default=False)  # no other position's output is read

    @property
    def layer(self) -> Any:
        """The block's index, from 0. It is an array if the layers are scanned."""
        return self._scanned_layer if self._layer is None else self._layer

    def keep(self, x_BTD: Array) -> None:
        """A backbone offers the states below its last, lowest first, to heads and to `embed`."""
        if self.kept is not None:
            self.kept.append(x_BTD)

    def dropout(self, x: Array, rate: float, site: str) -> Array:
        return self.noise.dropout(x, rate, site)

    def for_layer(self, layer: int | Array, window: int | None) -> "Context":
        visible = self.visible.replace(window=window)  # type: ignore[attr-defined]
        index: dict[str, Any] = {"_layer" if isinstance(layer, int) else "_scanned_layer": layer}
        return Context(self.positions_BT, visible, self.noise.fork(layer), self.execution, **index)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array, context: Context, bias: Callable[[Array, Array], Array] | None = None) -> Array:
        """`bias(query positions [B, Q], key positions [B, K])` is added to the scores, [B, H, Q, K]; B may be 1."""
        config, length = self.config, x_BTD.shape[1]
        asking_BQD = x_BTD[:, :1] if context._first_only else x_BTD
        q_BTHE, k_BTHE, v_BTHE = (
            dense(config, x, config.width, name).reshape(*x.shape[:2], config.heads, config.head_size)
            for name, x in (("query", asking_BQD), ("key", x_BTD), ("value", x_BTD))
        )
        if config.positions == "rope":
            q_BTHE, k_BTHE = (
                rotate(x, context.positions_BT[:, : x.shape[1]], config.rope_base) for x in (q_BTHE, k_BTHE)
            )

        visible, execution, showing = context.visible, context.execution, self.is_mutable_collection("attention")
        cached, positions_BK = visible.places_BT is not None, context.positions_BT
        indices_BT = jnp.arange(length)[None] if visible.places_BT is None else visible.places_BT
        if self.is_mutable_collection("cache"):
            k_BTHE = self._update_cache("keys", k_BTHE, indices_BT, context)
            v_BTHE = self._update_cache("values", v_BTHE, indices_BT, context)
            positions_BK = visible.tree.positions_BK if visible.tree else jnp.arange(k_BTHE.shape[1])[None]

        def attend(q_BQHE: Array, k_BKHE: Array, v_BKHE: Array, chunk_Q: Array | None = None) -> Array:
            def drop(weights_BHQK: Array) -> Array:
                if showing:
                    self.sow("attention", "weights", weights_BHQK)
                return context.noise.dropout(
                    weights_BHQK, config.attention_dropout, f"{self.name}/weights", queries_Q=chunk_Q
                )

            indices_BQ, positions_BQ = (
                x if chunk_Q is None else x.take(chunk_Q, axis=1, mode="clip")
                for x in (indices_BT, context.positions_BT)
            )
            mask_B1QK, bias_BHQK = visible.mask(indices_BQ, k_BKHE.shape[1]), bias and bias(positions_BQ, positions_BK)
            return attention.plain(q_BQHE, k_BKHE, v_BKHE, mask_B1QK, drop, bias_BHQK)  # type: ignore[arg-type]

        if bias and execution.is_fused:
            note_once(
                f"The {execution.kernel} kernel takes no bias, so attention with one takes the plain, slower path."
            )
        if context._first_only:
            mixed_BTHE = attend(q_BTHE, k_BTHE, v_BTHE, jnp.arange(1))
        elif execution.is_fused and not (showing or cached or bias):
            mixed_BTHE = attention.fused(q_BTHE, k_BTHE, v_BTHE, visible, execution)
        elif execution.query_chunk and not (showing or cached):
            mixed_BTHE = attention.recomputed(q_BTHE, k_BTHE, v_BTHE, attend, execution.query_chunk)
        else:
            mixed_BTHE = attend(q_BTHE, k_BTHE, v_BTHE)
        return dense(
            config, mixed_BTHE.reshape(asking_BQD.shape[0], -1, config.width), config.width, "output", residual=True
        )

    def _update_cache(self, name: str, new_BTHE: Array, indices_BT: Array, context: Context) -> Array:
        """Without a KV cache the new entries become one. It has heads before positions, as the products read it."""
        cache_BHKE = new_BTHE.swapaxes(1, 2)
        if self.has_variable("cache", name):
            write = jax.vmap(jax.vmap(lambda old_KE, indices_T, new_TE: old_KE.at[indices_T].set(new_TE, mode="drop")))
            indices_BHT = jnp.broadcast_to(indices_BT[:, None], cache_BHKE.shape[:3])
            cache_BHKE = write(self.get_variable("cache", name), indices_BHT, cache_BHKE)
        self.put_variable("cache", name, by_rows(cache_BHKE, context.execution.mesh, heads=True))
        return cache_BHKE.swapaxes(1, 2)


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array) -> Array:
        config = self.config
        inner_BTF = dense(config, x_BTD, config.inner_width, "up")
        if config.activation == "swiglu":
            inner_BTF *= jax.nn.silu(dense(config, x_BTD, config.inner_width, "gate"))
        else:
            inner_BTF = gelu(config, inner_BTF)
        return dense(config, inner_BTF, config.width, "down", residual=True)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array, context: Context) -> Array:
        config = self.config
        sublayers: dict[str, Any] = {
            "attention": functools.partial(Attention(config, name="attention"), context=context),
            "mlp": MLP(config, name="mlp"),
        }
        for name, sublayer in sublayers.items():
            residual_BTD = x_BTD[:, :1] if context._first_only else x_BTD
            if config.norm_position == "pre":
                x_BTD = norm(config, x_BTD, f"{name}_norm")
            x_BTD = residual_BTD + context.dropout(sublayer(x_BTD), config.dropout, name)
            if config.norm_position == "post":
                x_BTD = norm(config, x_BTD, f"{name}_norm")
        return x_BTD


class Transformer(nn.Module):
    """From token embeddings to the last layer's states."""

    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array, segments_BT: Array | None, context: Context) -> Array:
        config, execution = self.config, context.execution
        if config.positions == "learned":
            rows = config.context + config.position_offset
            table = nn.Embed(rows, config.width, embedding_init=position_initializer(config), name="positions")
            x_BTD += table(context.positions_BT + config.position_offset)
        if config.segments:
            table = nn.Embed(config.segments, config.width, embedding_init=initializer(config), name="segments")
            # A product, because a lookup's gradient would scatter every token onto the same two rows.
            chosen = jax.nn.one_hot(0 if segments_BT is None else segments_BT, config.segments)
            x_BTD += sum(chosen[..., number, None] * table.embedding[number] for number in range(config.segments))
        if config.embedding_norm:
            x_BTD = norm(config, x_BTD, "embedding_norm")
        x_BTD = context.dropout(x_BTD, config.dropout, "embeddings").astype(execution.dtype)

        # Layers that keep a KV cache or show their attention weights run one by one, as they are.
        as_in_training = not (self.is_mutable_collection("cache") or self.is_mutable_collection("attention"))
        block: Any = config.block or Block
        if execution.remat and as_in_training:
            block = nn.remat(block, prevent_cse=not execution.scan)
        block = functools.partial(block, config, **dict(config.block_options))
        windows = (None, config.window) if config.window else (None,)  # GPT-3 alternates dense and banded layers
        scanned = 0
        if execution.scan and as_in_training and not self.is_initializing():
            scanned = config.layers - config.layers % len(windows)
            x_BTD = self._scan(block(parent=None), scanned, windows, x_BTD, context)
        for layer in range(scanned, config.layers):
            context.keep(x_BTD)
            layer_context = context.for_layer(layer, windows[layer % len(windows)])
            if context._first_only and layer == config.layers - 1 and not (config.block or execution.is_fused):
                layer_context = layer_context.replace(_first_only=True)  # type: ignore[attr-defined]
            x_BTD = block(name=f"layer_{layer}")(by_rows(x_BTD, execution.mesh), layer_context)
        return norm(config, x_BTD, "final_norm") if config.norm_position == "pre" else x_BTD

    @nn.nowrap
    def _scan(self, block: nn.Module, layers: int, windows: tuple[Any, ...], x_BTD: Array, context: Context) -> Array:
        """Stacks the layers only here, so that optimisers and files always see them one by one."""
        params, period = [self.variables["params"][f"layer_{layer}"] for layer in range(layers)], len(windows)
        stacks = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *params[turn::period]) for turn in range(period)]

        def run_period(x_BTD: Any, inputs: tuple[Array, list[Any]]) -> tuple[Array, Any]:
            (first, weights), entering, sown = inputs, [], {}
            for turn, window in enumerate(windows):
                entering.append(x_BTD := by_rows(x_BTD, context.execution.mesh))
                own = context.for_layer(first + turn, window)
                x_BTD, sown[str(turn)] = block.apply({"params": weights[turn]}, x_BTD, own, mutable="losses")
            return x_BTD, ([] if context.kept is None else entering, sown)

        x_BTD, (entered, sown) = jax.lax.scan(run_period, x_BTD, (jnp.arange(0, layers, period), stacks))
        for name, term in summed_terms(sown).items():
            self.sow("losses", name, term)
        for layer in range(layers if entered else 0):
            context.keep(entered[layer % period][layer // period])
        return x_BTD
