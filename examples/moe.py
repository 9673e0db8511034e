"""A sparse mixture of experts (Shazeer et al. 2017), with the Switch Transformer's balancing loss (Fedus et al. 2021).

    python examples/moe.py TEXT_FOLDER runs/moe

Each token goes to its two best experts, and none is dropped. The run's FLOPs count only those two, so it can be matched
with a dense model by compute. Muon treats each expert's weights as a matrix.
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import gptbert as gb


class MoeBlock(nn.Module):
    config: gb.Config
    experts: int = 8
    active: int = 2
    balance_weight: float = 0.01

    couples_examples = True  # the load is that of the whole batch, which is therefore never split
    sharding_rules = (("experts_up$", (None, "fsdp", "tensor")), ("experts_down$", (None, "tensor", "fsdp")))

    @nn.compact
    def __call__(self, x: Any, context: gb.nn.Context) -> Any:
        config, lengths = self.config, context.visible.lengths_B
        mixed = gb.nn.Attention(config, name="attention")(gb.nn.norm(config, x, "attention_norm"), context)
        x += context.dropout(mixed, config.dropout, "attention")
        real = jnp.ones(x.shape[:2], bool) if lengths is None else jnp.arange(x.shape[1]) < lengths[:, None]
        routed = self.routed(gb.nn.norm(config, x, "mlp_norm").reshape(-1, config.width), real.ravel())
        return x + context.dropout(routed.reshape(x.shape), config.dropout, "mlp")

    def routed(self, x_ND: Any, real_N: Any) -> Any:
        """Axes: N tokens, D hidden size, F an expert's inner size, X experts, K active experts, M = N x K."""
        shares_NX = jax.nn.softmax(gb.nn.dense(self.config, x_ND.astype(jnp.float32), self.experts, "router"))
        gates_NK, chosen_NK = jax.lax.top_k(shares_NX, self.active)

        # The loss is 1 if the experts are used equally. Padding adds no load.
        chosen_NX, tokens = jax.nn.one_hot(chosen_NK, self.experts, dtype=int).sum(axis=1), real_N.sum()
        load_X = (chosen_NX * real_N[:, None]).sum(axis=0) / (self.active * jnp.maximum(tokens, 1))
        total = self.experts * (load_X * shares_NX * real_N[:, None]).sum()
        self.sow("losses", "balance_loss", gb.Term(total, tokens, self.balance_weight))

        width, inner, draw = self.config.width, self.config.inner_width, nn.initializers.normal(self.config.init_std)
        up_XDF = self.param("experts_up", draw, (self.experts, width, inner)).astype(x_ND.dtype)
        down_XFD = self.param("experts_down", draw, (self.experts, inner, width)).astype(x_ND.dtype)
        # Sorted by expert, each run of tokens is multiplied by its own matrix.
        order_M, sizes_X = chosen_NK.ravel().argsort(), chosen_NX.sum(axis=0)
        inner_MF = jax.nn.gelu(jax.lax.ragged_dot(x_ND[order_M // self.active], up_XDF, sizes_X))
        outputs_NKD = jax.lax.ragged_dot(inner_MF, down_XFD, sizes_X)[order_M.argsort()].reshape(len(x_ND), -1, width)
        return (outputs_NKD * gates_NK[..., None]).sum(axis=1).astype(x_ND.dtype)


def run(data: str, out: str, **changes: Any) -> gb.Result:
    arch = gb.preset("gpt-modern-tiny", block=MoeBlock, block_options={"experts": 8}, mlp_width=256)
    settings: dict[str, Any] = {"arch": arch, "optimizer": "muon", "steps": 1000} | changes
    return gb.pretrain(gb.Pretrain(data=data, out=out, **settings))


if __name__ == "__main__":
    result = run(*sys.argv[1:])
    print(result.metrics, f"{result.flops:.3g} FLOPs")
