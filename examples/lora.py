"""LoRA (Hu et al. 2021): fine-tune a low-rank update of the query and value matrices, then merge it into them.

    python examples/lora.py TRAIN.tsv DEV.tsv runs/lora [MODEL]

The merged model is an ordinary BERT, and is exported for transformers to runs/lora-merged.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax import traverse_util

import gptbert as gb


class LoraBlock(gb.nn.Block):
    rank: int = 8
    alpha: float = 16.0

    @nn.compact
    def __call__(self, x: Any, context: gb.nn.Context) -> Any:
        def adapt(call: Callable[..., Any], args: Any, kwargs: Any, method: Any) -> Any:
            output, layer = call(*args, **kwargs), method.module
            if layer.name not in ("query", "value") or method.method_name != "__call__":
                return output
            down = layer.param("lora_a", nn.initializers.he_uniform(), (args[0].shape[-1], self.rank))
            up = layer.param("lora_b", nn.initializers.zeros, (self.rank, layer.features))  # so it starts as it was
            return output + self.alpha / self.rank * (args[0] @ down.astype(x.dtype) @ up.astype(x.dtype))

        with nn.intercept_methods(adapt):
            return super().__call__(x, context)


def merged(model: gb.Model) -> gb.Model:
    block, params = (
        LoraBlock(model.config, **dict(model.config.block_options)),
        traverse_util.flatten_dict(model.params),
    )
    for layer in [path[:-1] for path in params if path[-1] == "lora_a"]:
        update = params.pop((*layer, "lora_a"))[:, :, None] * params.pop((*layer, "lora_b"))
        params[*layer, "kernel"] += block.alpha / block.rank * update.sum(axis=1)  # exact in float32, on a TPU too
    return dataclasses.replace(model, params=traverse_util.unflatten_dict(params)).with_block(None)


def run(train: str, dev: str, out: str, model: str = "google/bert_uncased_L-2_H-128_A-2", **changes: Any) -> gb.Result:
    settings: dict[str, Any] = {
        "model": gb.load(model).with_block(LoraBlock, rank=4, alpha=8.0),
        "freeze": ("^(?!head/|.*lora_)",),  # all but the head and the adapters
        "optimizer": "adamw",
        "lr": 2e-3,
    }
    return gb.finetune(gb.Finetune(train=train, dev=dev, out=out, **settings | changes))


if __name__ == "__main__":
    result = run(*sys.argv[1:])
    merged(result.model).export(f"{result.out}-merged")
    print(result.metrics)
