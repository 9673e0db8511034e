"""GPT-2 (Radford et al. 2019), section 2: pretraining the largest model.

    python experiments/gpt2_pretrain.py smoke|small|paper [--plan]

smoke: seconds. small: two cores, about 6 minutes. paper: a v5e-16, about 10 days, on DATA/webtext.
The paper gives neither its rates nor its number of steps: these are GPT-3's rate, and 105 billion tokens.
Below the paper's scale it shares gpt1_pretrain.py's run, whose model is a tiny GPT-2.
"""

from typing import Any

import gpt1_pretrain
from scales import Scale, pretrain_or_plan

import gptbert as gb


def recipe(scale: Scale, arch: str = "gpt2-xl") -> gb.Pretrain:
    if scale.name != "paper":
        return gpt1_pretrain.recipe(scale)
    return gb.Pretrain(
        arch=arch,
        data=f"{scale.data}/webtext",
        tokenizer="openai-community/gpt2",
        holdout=0.001,
        steps=200_000,
        dropout=0.0,
        out=f"{scale.out}/pretrained/{arch}",
    )


def models(scale: Scale) -> dict[str, Any]:
    """The tables score the released weights. To score a run of your own, give its folder as --model."""
    if "model" in scale.given:
        return {name: name for name in scale.given["model"]}
    if scale.name == "smoke":
        return {"tiny": gb.pretrain(recipe(scale)).out}
    sizes = {"117M": "gpt2", "345M": "gpt2-medium", "762M": "gpt2-large", "1542M": "gpt2-xl"}
    return {size: f"openai-community/{name}" for size, name in sizes.items() if scale.is_full or size == "117M"}


if __name__ == "__main__":
    pretrain_or_plan(lambda scale: [recipe(scale)], "v5e-16")
