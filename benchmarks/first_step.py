"""From the start of a fine-tuning command on 400,000 pairs to its first step. The peer only tokenises them."""

import os
import subprocess
import sys
import time
from functools import partial

import numpy as np

from benchmarks.models import BERT_TINY
from benchmarks.sides import Inputs, Row, Turns

_PAIRS = 400_000


def prepare(inputs: Inputs) -> None:
    """Stretches of 20 words from anywhere in the novels, so that hardly a text recurs."""
    novels = sorted((inputs.data / "english_novels").glob("*.txt"))
    words = [word for path in novels for word in path.read_text("utf-8-sig").replace('"', "").split()]
    starts = np.random.default_rng(0).integers(len(words) - 20, size=(_PAIRS, 2))
    lines = [f"{' '.join(words[a : a + 20])}\t{' '.join(words[b : b + 20])}\t{a % 2}\n" for a, b in starts]
    (inputs.scratch / "pairs.tsv").write_text("sentence1\tsentence2\tlabel\n" + "".join(lines))


def _until_first_step(inputs: Inputs, name: str) -> None:
    words = [
        "--model",
        inputs.model(BERT_TINY),
        "--train",
        inputs.scratch / "pairs.tsv",
        "--out",
        inputs.scratch / name,
    ]
    log = inputs.scratch / name / "metrics.jsonl"
    with subprocess.Popen([sys.executable, "-m", "gptbert", "finetune", *map(str, words)]) as process:
        while not (log.exists() and os.path.getsize(log)):
            if process.poll() is not None:
                raise SystemExit("The fine-tuning ended before its first step.")
            time.sleep(0.05)
        process.kill()


def ours(cached: bool, inputs: Inputs, turns: Turns) -> None:
    if cached:
        _until_first_step(inputs, "earlier")
    turns.begin()
    _until_first_step(inputs, "run")
    turns.end(1)


def bare_tokenizer(inputs: Inputs, turns: Turns) -> None:
    """It is handed the pairs in memory, and uses its quickest call, which gives no offsets."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model(BERT_TINY)).backend_tokenizer
    pairs = [tuple(line.split("\t")[:2]) for line in (inputs.scratch / "pairs.tsv").read_text().splitlines()[1:]]
    turns.begin()
    for start in range(0, len(pairs), 4096):
        _ = [each.ids for each in tokenizer.encode_batch_fast(pairs[start : start + 4096])]
    turns.end(1)


_row = partial(Row, prepare=prepare, unit="s", turns=1, mixed_precision=False)
COLD = _row(
    work=f"To the first step on {_PAIRS:,} pairs; the peer is the bare tokenizer",
    target=0.7,
    sides={"ours": partial(ours, False), "tokenizer": bare_tokenizer},
)
CACHED = _row(
    work="The same with a warm cache, against 10 s", target=1, sides={"ours": partial(ours, True)}, needed=0.1
)
