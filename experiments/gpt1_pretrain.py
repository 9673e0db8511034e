"""GPT-1 (Radford et al. 2018), section 4.1: pretraining.

    python experiments/gpt1_pretrain.py paper [--plan]

A v5e-8, about 32 hours by estimate, on DATA/books (BooksCorpus).
Its vocabulary is uncased byte-level BPE, where the paper's is BPE over spaCy's words.
"""

from command import Arguments, pretrain_or_plan

import gptbert as gb

KEPT_STEPS = (0, 1000, 10_000, 100_000, 1_000_000, 3_000_000)  # for Figure 2's curve over pretraining


def recipe(arguments: Arguments, arch: str = "gpt1") -> gb.Pretrain:
    """The preset `gpt1` has the paper's learning rate of 2.5e-4 with a cosine decay. Table 5 also has `lstm`."""
    return gb.Pretrain(
        arch=arch,
        data=f"{arguments.data}/books",
        lowercase=True,
        batch_size=64,
        seq_len=512,
        steps=3_000_000,  # 100 epochs of a billion tokens
        warmup=2000,
        keep_steps=KEPT_STEPS,
        out=f"{arguments.out}/pretrained/{arch}",
    )


if __name__ == "__main__":
    pretrain_or_plan(lambda arguments: [recipe(arguments)], "v5e-8")
