"""Time and memory to build the token cache for a corpus and for ten times as much; then the speed of making batches.

    GPTBERT_DATA=... python benchmarks/preparing.py

The corpus is the English novels joined into one file, the hardest shape to stream. Each size runs in a new process.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import gptbert as gb
from gptbert.training.pretraining import pretraining_job


def prepare(source: Path) -> None:
    settings = gb.Pretrain(arch="gpt-tiny", tokenizer=source.parent, data=source, holdout=0, cache=source.parent)
    start = time.perf_counter()
    tokens = gb.prepare(settings)["data"][0]["tokens"]
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{source.stat().st_size / 1e6:.0f} MB, {tokens:,} tokens: {seconds:.1f} s, peak memory {peak / 1024:.0f} MiB"
    )


def make_batches(novels: Path, folder: Path) -> None:
    for unit in ("token", "word", "ngram", "span"):
        objective = gb.Masked(unit=unit)  # type: ignore[arg-type]
        job = pretraining_job(
            gb.Pretrain(arch="bert-base", tokenizer=folder, data=novels, objective=objective, cache=folder)
        )
        start = time.perf_counter()
        tokens = sum(int(job.batch(step)["lengths"].sum()) for step in range(100))
        print(f"{unit} masking with sentence pairs, one thread: {tokens / (time.perf_counter() - start):,.0f} tokens/s")


def in_new_process(function: object, *args: object) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, args)  # type: ignore[arg-type]


def make_files(novels: Path, folder: Path) -> None:
    gb.train_tokenizer(novels, "wordpiece", cache=folder).save(folder)
    text = "\n\n".join(path.read_text("utf-8-sig") for path in sorted(novels.glob("*.txt")))
    for copies in (1, 10):
        (folder / f"{copies}.txt").write_text(text * copies)


if __name__ == "__main__":
    if "GPTBERT_DATA" not in os.environ:
        sys.exit("Set GPTBERT_DATA to a folder that holds english_novels/.")
    novels = Path(os.environ["GPTBERT_DATA"], "english_novels")
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(make_files, novels, Path(scratch))
        for copies in (1, 10):
            in_new_process(prepare, Path(scratch, f"{copies}.txt"))
        make_batches(novels, Path(scratch))
