"""GPT-3 (Brown et al. 2020), Table 2.1 and appendix B: pretraining the largest model, with its growing batch.

    python experiments/gpt3_pretrain.py paper [--plan]

A v5p-1024, about 40 days by estimate, on DATA/webtext.
The paper mixes five corpora, which `data={folder: weight}` would do; it gives 4 to 12 billion tokens for the ramp.
"""

import math

from command import Arguments, pretrain_or_plan

import gptbert as gb

MILLIONS_IN_A_BATCH = {"small": 0.5, "medium": 0.5, "large": 0.5, "xl": 1, "2.7b": 1, "6.7b": 2, "13b": 2, "175b": 3.2}


def recipe(arguments: Arguments, size: str = "175b") -> gb.Pretrain:
    """The presets have Table 2.1's learning rates, with a cosine decay to a tenth."""
    first, rows = 16, round(MILLIONS_IN_A_BATCH[size] * 512)
    ramp = round(2 * 8e9 / 2048 / (first + rows))

    def step_at(tokens: float) -> int:
        seen, growth = tokens / 2048, (rows - first) / ramp
        return round(
            (math.sqrt(first**2 + 2 * growth * seen) - first) / growth
            if tokens < 8e9
            else ramp + (seen - 8e9 / 2048) / rows
        )

    return gb.Pretrain(
        arch=f"gpt3-{size}",
        data=f"{arguments.data}/webtext",
        tokenizer="openai-community/gpt2",
        holdout=0.001,
        batch_size=rows,
        ramp_from=first,
        ramp_steps=ramp,
        warmup=step_at(375e6),
        decay_steps=step_at(260e9),
        steps=step_at(300e9),
        out=f"{arguments.out}/pretrained/gpt3-{size}",
    )


if __name__ == "__main__":
    pretrain_or_plan(lambda arguments: [recipe(arguments)], "v5p-1024")
