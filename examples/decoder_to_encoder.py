"""Pretrain a decoder, continue it as an encoder, fine-tune it, and export it to transformers.

    python examples/decoder_to_encoder.py TEXT_FOLDER TRAIN.tsv DEV.tsv runs/converted [DECODER]

With a DECODER, such as HuggingFaceTB/SmolLM2-135M, the first step is left out. It needs PyTorch and transformers.
"""

import sys
from typing import Any

import transformers

import gptbert as gb


def run(text: str, train: str, dev: str, out: str, start: Any = None, epochs: Any = 3, **changes: Any) -> float:
    """`start` is a trained decoder, or a `gb.Config`. Returns the largest difference between two probabilities."""
    settings: dict[str, Any] = {"data": text, "steps": 1000} | changes
    start = start or gb.preset("gpt-modern-tiny")
    if isinstance(start, gb.Config):
        start = gb.pretrain(gb.Pretrain(arch=start, out=f"{out}/decoder", **settings)).out
    encoder = gb.load(start).with_config(attention="bidirectional")
    masked = gb.Masked(rate=0.3, next_token=True, sentence_task="none")
    encoder = gb.pretrain(gb.Pretrain(model=encoder, objective=masked, out=f"{out}/encoder", **settings)).model
    tuning = gb.Finetune(model=encoder, task=gb.Classify(), train=train, dev=dev, epochs=epochs, out=f"{out}/tuned")
    tuned = gb.finetune(tuning)
    tuned.model.export(f"{out}/exported", run=tuned.out)

    ours = gb.evaluate(gb.Evaluate(model=tuned.model, data=dev)).records
    classifier = transformers.pipeline("text-classification", f"{out}/exported", top_k=None, truncation=True)
    theirs = classifier([record["texts"][0] for record in ours])
    pairs = zip(ours, theirs, strict=True)
    return max(abs(one["prediction"]["probabilities"][c["label"]] - c["score"]) for one, other in pairs for c in other)


if __name__ == "__main__":
    print(f"The probabilities from transformers differ by at most {run(*sys.argv[1:]):.1e}.")
