"""GPT-2 (Radford et al. 2019), section 2: pretraining the largest model.

    python experiments/gpt2_pretrain.py paper [--plan]

A v5e-16, about 10 days by estimate, on DATA/webtext.
The paper gives neither its learning rate nor its number of steps: these are GPT-3's rate, and 105 billion tokens.
To score the run, give its folder as --model to gpt2_language_modelling.py or gpt2_prompted.py.
"""

from command import Arguments, pretrain_or_plan

import gptbert as gb


def recipe(arguments: Arguments) -> gb.Pretrain:
    return gb.Pretrain(
        arch="gpt2-xl",
        data=f"{arguments.data}/webtext",
        tokenizer="openai-community/gpt2",
        holdout=0.001,
        batch_size=512,
        seq_len=1024,
        steps=200_000,
        lr=2.5e-4,
        dropout=0.0,
        out=f"{arguments.out}/pretrained/gpt2-xl",
    )


if __name__ == "__main__":
    pretrain_or_plan(lambda arguments: [recipe(arguments)], "v5e-16")
