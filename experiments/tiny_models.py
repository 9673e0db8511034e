"""Does pretraining help a laptop's model? bert-tiny and gpt-tiny on 33 novels, then on SST-2.

    GPTBERT_DATA=... python experiments/tiny_models.py runs/tiny [ARCH ...]

About an hour and a half on two CPU cores. Rerunning resumes. The results are in docs/results.md.
"""

import collections
import math
import os
import statistics
import sys
from pathlib import Path

import gptbert as gb

STEPS = {"bert-tiny": 8000, "gpt-tiny": 2000}


def unigram_entropy(tokenizer: gb.Tokenizer, folder: Path) -> float:
    counts = collections.Counter(
        i for path in folder.glob("*.txt") for i in tokenizer.encode(path.read_text("utf-8-sig"))
    )
    total = counts.total()
    return -sum(count / total * math.log(count / total) for count in counts.values())


def sst2_accuracy(data: Path, out: Path, seed: int, **start: object) -> float:
    files = {"train": data / "sst2/train.tsv", "dev": data / "sst2/dev.tsv", "by_length": True}
    settings = gb.Finetune(**files, **start, epochs=1, seq_len=64, dropout=0.1, attention_dropout=0, seed=seed, out=out)  # type: ignore[arg-type]
    return gb.finetune(settings).metrics["accuracy"]


def main(data: Path, out: Path, archs: list[str]) -> None:
    novels = data / "english_novels"
    for arch in archs or STEPS:
        base = gb.pretrain(gb.Pretrain(arch=arch, data=novels, steps=STEPS[arch], holdout=0.05, out=out / arch))
        print(f"{arch}: unigram entropy {unigram_entropy(base.model.tokenizer, novels):.3f}, held out {base.metrics}")
        starts = {"pretrained": {"model": base.model}, "fresh": {"arch": arch, "tokenizer": base.model.tokenizer}}
        for name, start in starts.items():
            scores = [sst2_accuracy(data, out / f"{arch}-{name}-{seed}", seed, **start) for seed in range(3)]  # type: ignore[arg-type]
            print(f"{arch}, {name}: SST-2 dev accuracy {statistics.mean(scores):.3f} {scores}", flush=True)


if __name__ == "__main__":
    main(Path(os.environ["GPTBERT_DATA"]), Path(sys.argv[1]), sys.argv[2:])
