"""Layer-wise learning-rate decay (Howard and Ruder 2018), with the top layers re-initialised (Zhang et al. 2021).

    python examples/layerwise_decay.py TRAIN.tsv DEV.tsv runs/decay [MODEL]

Both make fine-tuning on a small training set more stable.
"""

import sys
from typing import Any

import gptbert as gb


def multipliers(layers: int, decay: float) -> dict[str, float]:
    """By patterns for the parameters' paths, of which the first match counts. The head matches none, so it has 1."""
    return {
        **{f"^backbone/layer_{layer}/": decay ** (layers - layer) for layer in range(layers)},
        "^tokens/|^backbone/(positions|segments|embedding_norm)/": decay ** (layers + 1),
    }


def run(
    train: str,
    dev: str,
    out: str,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    *,
    decay: float = 0.9,
    reinitialised: int = 1,
    **changes: Any,
) -> gb.Result:
    pretrained = gb.load(model)
    layers = pretrained.config.layers
    settings: dict[str, Any] = {
        "model": pretrained,
        "transfer_layers": layers - reinitialised,  # the layers above these, and the pooler, start from random values
        "lr_multipliers": multipliers(layers, decay),
        "optimizer": "adamw",
        "lr": 1e-4,
    }
    return gb.finetune(gb.Finetune(train=train, dev=dev, out=out, **settings | changes))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
