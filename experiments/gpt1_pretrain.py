"""GPT-1 (Radford et al. 2018), section 4.1: pretraining.

    python experiments/gpt1_pretrain.py smoke|small|paper [--plan]

smoke: seconds. small: two cores, about 6 minutes. paper: a v5e-8, about 32 hours, on DATA/books (BooksCorpus).
Its vocabulary is uncased byte-level BPE, where the paper's is BPE over spaCy's words.
Below the paper's scale the model is gpt-tiny, which has GPT-2's norms.
"""

from scales import Scale, pretrain_or_plan

import gptbert as gb


def kept_steps(scale: Scale) -> tuple[int, ...]:
    """For Figure 2's curve over pretraining."""
    return scale.pick((0, 4), (0, 100, 300, 1000, 3000), (0, 1000, 10_000, 100_000, 1_000_000, 3_000_000))


def recipe(scale: Scale, lstm: bool = False) -> gb.Pretrain:
    paper = {
        "arch": "lstm" if lstm else "gpt1",
        "data": f"{scale.data}/books",
        "lowercase": True,
        "steps": 3_000_000,  # 100 epochs of a billion tokens, in batches of 64 x 512
        "warmup": 2000,
    }
    run = paper if scale.name == "paper" else scale.pretraining("lstm" if lstm else "gpt")
    out = f"{scale.out}/pretrained/{'lstm' if lstm else 'gpt1'}"
    return gb.Pretrain(**run, keep_steps=kept_steps(scale), out=out)  # type: ignore[arg-type]


if __name__ == "__main__":
    pretrain_or_plan(lambda scale: [recipe(scale)], "v5e-8")
