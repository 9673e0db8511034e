"""The Transformer that every family is a configuration of, from GPT-1 and BERT to Llama and ModernBERT.

Names end in their axes: B sequences, T positions, Q queries, K keys, D hidden size, H heads, E head size,
F the MLP's inner size.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.console import note_once
from gptbert.devices.sharding import by_rows
from gptbert.nn import attention
from gptbert.nn.chunks import in_chunks
from gptbert.nn.config import Config
from gptbert.nn.context import Context
from gptbert.nn.layers import activate, dense, initializer, norm, position_initializer, rotate
from gptbert.nn.terms import summed_terms


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array, context: Context, bias: Callable[[Array, Array], Array] | None = None) -> Array:
        """`bias(query positions [B, Q], key positions [B, K])` is added to the scores, [B, H, Q, K]; B may be 1."""
        config, length = self.config, x_BTD.shape[1]
        q_BTHE = self._heads("query", context._needed(x_BTD), config.heads, context)
        k_BTHE = self._heads("key", x_BTD, config.key_heads, context)
        v_BTHE = self._heads("value", x_BTD, config.key_heads, context)

        visible, execution, showing = context.visible, context.execution, self.is_mutable_collection("attention")
        cached, positions_BK = visible.places_BT is not None, context.positions_BT
        indices_BT = jnp.arange(length)[None] if visible.places_BT is None else visible.places_BT
        k_BHKE, v_BHKE = k_BTHE.swapaxes(1, 2), v_BTHE.swapaxes(1, 2)  # once, and not for each chunk of queries
        if self.is_mutable_collection("cache"):
            k_BHKE = self._update_cache("keys", k_BHKE, indices_BT, context)
            v_BHKE = self._update_cache("values", v_BHKE, indices_BT, context)
            positions_BK = visible.tree.positions_BK if visible.tree else jnp.arange(k_BHKE.shape[2])[None]
        inputs, queries, keys = (q_BTHE, k_BHKE, v_BHKE), q_BTHE.shape[1], k_BHKE.shape[2]

        def attend(q_BQHE: Array, k_BHKE: Array, v_BHKE: Array, queries_Q: Array, keys_K: Array) -> Array:
            def drop(weights_BHQK: Array) -> Array:
                if showing:
                    self.sow("attention", "weights", weights_BHQK / weights_BHQK.sum(axis=-1, keepdims=True))
                rate, site = config.attention_dropout, f"{self.name}/weights"
                return context.noise.dropout(weights_BHQK, rate, site, queries_Q=queries_Q, keys_K=keys_K)

            take = functools.partial(jnp.take, axis=1, mode="clip")
            mask_B1QK = visible.mask(take(indices_BT, queries_Q), keys, keys_K)
            bias_BHQK = bias(take(context.positions_BT, queries_Q), take(positions_BK, keys_K)) if bias else None
            return attention.plain(q_BQHE, k_BHKE, v_BHKE, mask_B1QK, drop, bias_BHQK)

        if bias and execution.is_fused:
            note_once(
                f"The {execution.kernel} kernel takes no bias, so attention with one takes the plain, slower path."
            )
        is_whole = showing or queries == 1 < keys
        if execution.is_fused and not (is_whole or cached or bias):
            mixed_BTHE = attention.fused(q_BTHE, k_BTHE, v_BTHE, visible, execution)
        elif execution.query_chunk and not is_whole:
            span = None if visible.documents_BT is None else visible.span
            mixed_BTHE = in_chunks(attend, *inputs, visible.reach_by_number(), execution.query_chunk, span)
        else:
            mixed_BTHE = attend(*inputs, jnp.arange(queries), jnp.arange(keys))
        return dense(config, mixed_BTHE.reshape(*q_BTHE.shape[:2], -1), config.width, "output", residual=True)

    def _heads(self, name: str, x_BTD: Array, heads: int, context: Context) -> Array:
        config = self.config
        x_BTHE = dense(config, x_BTD, heads * config.head_size, name).reshape(*x_BTD.shape[:2], heads, -1)
        if config.qk_norm and name != "value":
            x_BTHE = norm(config, x_BTHE, f"{name}_norm")
        if config.positions == "rope" and name != "value":
            base = context._kind.rope_base or config.rope_base
            x_BTHE = rotate(x_BTHE, context.positions_BT[:, : x_BTD.shape[1]], base, config.rope_size)
        return x_BTHE

    def _update_cache(self, name: str, cache_BHKE: Array, indices_BT: Array, context: Context) -> Array:
        """Writes the new entries into the KV cache. Without one, they become it."""
        if self.has_variable("cache", name):
            write = jax.vmap(jax.vmap(lambda old_KE, indices_T, new_TE: old_KE.at[indices_T].set(new_TE, mode="drop")))
            indices_BHT = jnp.broadcast_to(indices_BT[:, None], cache_BHKE.shape[:3])
            cache_BHKE = write(self.get_variable("cache", name), indices_BHT, cache_BHKE)
        self.put_variable("cache", name, by_rows(cache_BHKE, context.execution.mesh, heads=True))
        return cache_BHKE


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array) -> Array:
        config = self.config
        inner_BTF = dense(config, x_BTD, config.inner_width, "up")
        if config.is_gated:
            inner_BTF *= activate(config.activation, dense(config, x_BTD, config.inner_width, "gate"))
        else:
            inner_BTF = activate(config.activation, inner_BTF)
        return dense(config, inner_BTF, config.width, "down", residual=True)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array, context: Context) -> Array:
        config, input_BTD = self.config, context._needed(x_BTD)

        def normed(x_BTD: Array, name: str, position: str) -> Array:
            has_norm = config.norm_position == position and (name == "mlp" or context._kind.attention_norm)
            return norm(config, x_BTD, f"{name}_norm") if has_norm else x_BTD

        def added(x_BTD: Array, branch_BTD: Array, name: str) -> Array:
            return normed(x_BTD + context.dropout(branch_BTD, config.dropout, name), name, "post")

        mixed_BTD = Attention(config, name="attention")(normed(x_BTD, "attention", "pre"), context)
        x_BTD = added(input_BTD, mixed_BTD, "attention")
        fed_BTD = MLP(config, name="mlp")(normed(input_BTD if config.parallel_block else x_BTD, "mlp", "pre"))
        return added(x_BTD, fed_BTD, "mlp")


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
        # A scan repeats whole periods of global and local layers. The layers before and after those run one by one.
        period, first = config.global_every if config.window else 1, int(not config.first_attention_norm)
        scanned = range(first, config.layers - (config.layers - first) % period)
        for layer in range(config.layers):
            if not (execution.scan and as_in_training and layer in scanned) or self.is_initializing():
                context.keep(x_BTD)
                own = context.for_layer(layer, config.layer(layer))
                x_BTD = block(name=f"layer_{layer}")(by_rows(x_BTD, execution.mesh), own)
            elif layer == first:
                x_BTD = self._scan(block(parent=None), scanned, period, x_BTD, context)
        return norm(config, x_BTD, "final_norm") if config.norm_position == "pre" else x_BTD

    @nn.nowrap
    def _scan(self, block: nn.Module, layers: range, period: int, x_BTD: Array, context: Context) -> Array:
        """Stacks the layers only here, so that optimisers and files always see them one by one."""
        params = [self.variables["params"][f"layer_{layer}"] for layer in layers]
        stacks = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *params[turn::period]) for turn in range(period)]

        def run_period(x_BTD: Any, inputs: tuple[Array, list[Any]]) -> tuple[Array, Any]:
            (first, weights), entering, sown = inputs, [], {}
            for turn in range(period):
                entering.append(x_BTD := by_rows(x_BTD, context.execution.mesh))
                own = context.for_layer(first + turn, self.config.layer(layers[turn]))
                x_BTD, sown[str(turn)] = block.apply({"params": weights[turn]}, x_BTD, own, mutable="losses")
            return x_BTD, ([] if context.kept is None else entering, sown)

        x_BTD, (entered, sown) = jax.lax.scan(run_period, x_BTD, (jnp.array(layers[::period]), stacks))
        for name, term in summed_terms(sown).items():
            self.sow("losses", name, term)
        for layer in range(len(layers) if entered else 0):
            context.keep(entered[layer % period][layer // period])
        return x_BTD
