"""Ettin (Weller et al. 2025): its 17m encoder and decoder, each in three phases, on 2 trillion tokens.

    python experiments/ettin_pretrain.py paper [--plan]

A v5e-64. Each phase has its own text: DATA/ettin/pretraining, DATA/ettin/extension and DATA/ettin/decay.
The numbers are those of the authors' configuration files for the encoder, in steps where they count tokens.
They use StableAdamW, dropout after attention, and batches of 4,608 documents. This uses AdamW, no dropout, and
packed sequences, with about 4.7 million tokens in a batch.
"""

from command import Arguments, pretrain_or_plan

import gptbert as gb


def phases(arguments: Arguments, kind: str) -> list[gb.Pretrain]:
    name, data = f"ettin-{kind}-17m", f"{arguments.data}/ettin"
    out = f"{arguments.out}/pretrained/{name}"

    def objective(mask_rate: float) -> gb.Objective:
        masked = gb.Masked(rate=mask_rate, sentence_task="none", isolate_documents=True)
        return masked if kind == "encoder" else gb.Causal(isolate_documents=True)

    pretraining = gb.Pretrain(
        arch=gb.preset(name, context=1024, rope_base=10_000),
        tokenizer="answerdotai/ModernBERT-base",
        objective=objective(0.3),
        data=f"{data}/pretraining",
        holdout=0.0001,
        seq_len=1024,
        batch_size=4608,
        ramp_from=144,
        ramp_steps=51_376,  # 125 billion tokens
        steps=385_162,  # 1.7 trillion
        optimizer="adamw",
        betas=(0.9, 0.98),
        eps=1e-6,
        lr=3e-3,
        weight_decay=0.1,  # their 3e-4 is not multiplied by the learning rate
        schedule="constant",
        warmup=7969,  # 4 billion
        out=f"{out}-pretraining",
    )
    extension = gb.Pretrain(
        branch_from=pretraining.out,
        arch=gb.preset(name, context=7999, rope_base=160_000, local_rope_base=10_000),
        objective=objective(0.3),
        data=f"{data}/extension",
        seq_len=7999,
        batch_size=576,
        steps=pretraining.steps + 54_260,  # 250 billion more
        schedule="wsd",
        cooldown=54_260,
        cooldown_shape="sqrt",
        final_lr_ratio=0.5,
        out=f"{out}-extension",
    )
    decay = gb.Pretrain(
        branch_from=extension.out,
        arch=gb.preset(name, context=7999, rope_base=160_000, local_rope_base=160_000),
        objective=objective(0.15),
        data=f"{data}/decay",
        seq_len=7999,
        batch_size=576,
        steps=extension.steps + 10_852,  # 50 billion more
        lr=1.5e-3,
        cooldown=10_852,
        final_lr_ratio=0.04,  # 0.02 of the first phase's
        out=out,
    )
    return [pretraining, extension, decay]


if __name__ == "__main__":
    pretrain_or_plan(lambda arguments: phases(arguments, "encoder") + phases(arguments, "decoder"), "v5e-64")
