"""ALiBi (Press et al. 2022): no position embeddings, but a penalty on attention that grows with distance.

    python examples/alibi.py TEXT_FOLDER runs/alibi HELD_OUT.txt

The model is trained on 64 tokens at a time, and scored on up to 256. It generates with the KV cache, since
`gb.nn.Attention` hands the bias the positions of the cached keys.
"""

import sys
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

import gptbert as gb


class AlibiBlock(nn.Module):
    config: gb.Config

    def bias(self, queries: Any, keys: Any) -> Any:
        """From positions, [batch, queries] and [batch, keys], to [batch, heads, queries, keys]."""
        heads = self.config.heads
        slopes = 2.0 ** (-8 * jnp.arange(1, heads + 1) / heads)
        return -slopes[:, None, None] * jnp.abs(queries[:, None, :, None] - keys[:, None, None, :])

    @nn.compact
    def __call__(self, x: Any, context: gb.nn.Context) -> Any:
        config = self.config
        attention = gb.nn.Attention(config, name="attention")
        x += context.dropout(
            attention(gb.nn.norm(config, x, "attention_norm"), context, self.bias), config.dropout, "attention"
        )
        return x + context.dropout(
            gb.nn.MLP(config, name="mlp")(gb.nn.norm(config, x, "mlp_norm")), config.dropout, "mlp"
        )


def run(data: str, out: str, **changes: Any) -> gb.Result:
    # `context` is the longest sequence that the model accepts. With no position table it costs nothing.
    arch = gb.preset("gpt-tiny", block=AlibiBlock, positions="none", context=256)
    settings: dict[str, Any] = {"arch": arch, "seq_len": 64, "steps": 1000} | changes
    return gb.pretrain(gb.Pretrain(data=data, out=out, **settings))


def losses_by_length(model: gb.Model, text: str, lengths: tuple[int, ...] = (64, 128, 256)) -> dict[int, float]:
    return {
        length: gb.evaluate(gb.Evaluate(model=model, task="causal", data=text, seq_len=length)).metrics["loss"]
        for length in lengths
    }


if __name__ == "__main__":
    data, out, held_out = sys.argv[1:]
    trained = run(data, out).model
    print(losses_by_length(trained, held_out), trained.generate(["It was a"], 100))
