"""The input pipeline: building the token cache, and making masked batches with sentence pairs."""

import dataclasses
import itertools
import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sides import Inputs, Row, Turns

_BERT, _ROWS, _LENGTH = "google-bert/bert-base-uncased", 256, 128
_SHARD_TOKENS = 2**24  # about those of a full shard of English
_NEEDED_BY_BERT_BASE = 1.1e6  # tokens a second, on a v5e-8 at 40% of its peak


def _novels(inputs: Inputs) -> list[str]:
    return [path.read_text("utf-8-sig") for path in sorted((inputs.data / "english_novels").glob("*.txt"))]


def _settings(inputs: Inputs, **more: Any) -> Any:
    import gptbert as gb

    tokenizer = gb.load_tokenizer(inputs.model(_BERT))
    return gb.Pretrain(arch="bert-base", tokenizer=tokenizer, data=inputs.data / "english_novels", holdout=0, **more)


def our_cache(in_groups: bool, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    data = inputs.data / "english_novels"
    if in_groups:  # one for each core, since a group is the least that a process takes
        (data := inputs.scratch / "files").mkdir()
        for core in range(os.cpu_count() or 1):
            (data / f"{core}.txt").write_text("\n".join(_novels(inputs) * 2))
    for turn in itertools.count():
        settings = dataclasses.replace(_settings(inputs, cache=inputs.scratch / f"cache-{turn}"), data=data)
        turns.begin()
        built = gb.prepare(settings)["data"][0]
        tokens = built["tokens"] - built["documents"]  # without each document's end token
        turns.end(tokens, tokens // (2 * built["documents"]) if in_groups else tokens)


def bare_tokenizer(inputs: Inputs, turns: Turns) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model(_BERT)).backend_tokenizer
    novels = [text.splitlines() for text in _novels(inputs)]
    turns.begin()
    while True:
        encoded = (tokenizer.encode_batch(lines, add_special_tokens=False) for lines in novels)
        turns.end(tokens := sum(len(line.ids) for novel in encoded for line in novel), tokens)


PREPARING = Row(
    work="The novels (19 MB) into the token cache; the peer is the bare tokenizer",
    target=0.9,
    sides={"ours": partial(our_cache, False), "tokenizer": bare_tokenizer},
    mixed_precision=False,
)
PREPARING_FILES = dataclasses.replace(
    PREPARING,
    work="The same with a file of 38 MB for each core, in a process each",
    sides={"ours": partial(our_cache, True), "tokenizer": bare_tokenizer},
)


def linked_cache(original: Path, folder: Path, shards: int, tokens: int) -> Path:
    """A token cache of that many shards of about that size. Each is a hard link to one that repeats the original."""
    from gptbert.data.tokens import layout
    from gptbert.data.tokens.shards import write_shard

    manifest = json.loads((original / layout.MANIFEST).read_text())
    dtype = layout.token_dtype(manifest["id_bytes"], manifest["boundaries"])
    records = np.resize(np.fromfile(original / "000000-0000.tokens", dtype), tokens)
    records = records[: np.flatnonzero(records["id"] == manifest["end"])[-1] + 1]
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("0*"))
    shard = write_shard(folder, layout.shard_name(0, 0), [records], manifest["end"])
    for group, ending in itertools.product(range(1, shards), ("tokens", "ends")):
        os.link(folder / f"{layout.shard_name(0, 0)}.{ending}", folder / f"{layout.shard_name(group, 0)}.{ending}")
    (folder / layout.MANIFEST).write_text(json.dumps(manifest | {"shards": [shard] * shards, "groups": [1] * shards}))
    return folder


def our_batches(unit: Any, shards: int, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    settings = _settings(inputs, objective=gb.Masked(unit=unit), limit=6)
    if shards > 1:
        (original,) = gb.prepare(settings)["caches"].values()
        linked = linked_cache(Path(original), inputs.scratch / f"linked-{shards}", shards, _SHARD_TOKENS)
        settings = dataclasses.replace(settings, data=linked)
    data = gb.dataset(settings)
    turns.begin()
    for first in itertools.count(0, 40):
        batches = [data.batch(step) for step in range(first, first + 40)]
        tokens, chosen = (sum(int(batch[name].sum()) for batch in batches) for name in ("lengths", "scored"))
        turns.end(tokens, chosen / tokens)


def masking_row(unit: str, shards: int = 1) -> Row:
    return Row(
        work=f"Masked batches of {_ROWS} × {_LENGTH} with pairs, by {unit}, from {shards:,} shard(s), on one thread, "
        "against a v5e-8's need",
        target=2,
        sides={"ours": partial(our_batches, unit, shards)},
        agree=lambda rate, _, exact: abs(rate - 0.15) < 0.01,
        needed=_NEEDED_BY_BERT_BASE,
        mixed_precision=False,
    )
