"""Pretraining and fine-tuning both families in a few minutes, on text that labels itself by where it comes from."""

import collections
import json
import random
import textwrap
from pathlib import Path
from typing import Any

from gptbert.console import note
from gptbert.data.io.files import find_files, is_tfds
from gptbert.data.tokens.corpus import Corpus
from gptbert.demo.text import docstrings, manual_topics
from gptbert.errors import require
from gptbert.presets import preset
from gptbert.recipes.finetuning import finetune
from gptbert.recipes.pretraining import pretrain
from gptbert.store.files import PathLike, as_folder, size_and_version, write_whole
from gptbert.tasks.objectives.masked import Masked
from gptbert.tasks.supervised.classify import Classify
from gptbert.train.settings import Finetune, Pretrain

_CLASSES, _TRAIN_EACH, _DEV_EACH = 8, 16, 64
_OWN_CHARACTERS = 1_500_000
_STEPS = {"gpt": 800, "bert": 1300}
# Narrow, with RoPE and the norm first: in a minute of training these learn far more than the papers' choices.
_ARCH = {
    "vocab_size": 2048,
    "width": 64,
    "positions": "rope",
    "norm_position": "pre",
    "pooler": False,
    "init_std": 0.05,
}

Passages = list[tuple[str, str]]  # a text and its source


def run_demo(out: PathLike, data: PathLike | None = None, effort: float = 1.0) -> dict[str, Any]:
    require(effort > 0, f"effort is {effort}; it must be above 0.")
    folder = as_folder(out)
    passages = _own_passages(data) if data else list(docstrings())
    train, dev = _labelled(passages)
    held_out = {line for text, _ in dev for line in text.splitlines()}  # what is scored is not pretrained on either
    documents: dict[str, list[str]] = collections.defaultdict(list)
    for text, source in passages + ([] if data else [(topic, "manual") for topic in manual_topics()]):
        documents[source] += [line for line in text.splitlines() if line not in held_out]
    _write(folder / "data/corpus.jsonl", [{"text": "\n".join(texts)} for texts in documents.values()])
    for name, examples in {"train": train, "dev": dev}.items():
        _write(folder / f"data/{name}.jsonl", [{"text": text, "label": source} for text, source in examples])

    models = {}
    accuracy: dict[str, dict[str, float]] = {}
    for family, steps in _STEPS.items():
        note(f"\nPretraining a tiny {family.upper()}.")
        arch = preset(f"{family}-tiny", **_ARCH)
        base = Pretrain(
            arch=arch,
            data=folder / "data/corpus.jsonl",
            objective=Masked(sentence_task="none", rate=0.4) if family == "bert" else None,
            steps=max(1, round(steps * effort)),
            seq_len=32,
            optimizer="muon",
            lr=6e-3,
            weight_decay=0.2,
            validate_every=0,
            checkpoint_every=0,
            out=folder / family,
        )
        models[family] = model = pretrain(base).model
        accuracy[family] = {}
        starts: dict[str, Any] = {
            "pretrained": {"model": model},
            "fresh": {"arch": model.config, "tokenizer": model.tokenizer},
        }
        for name, start in starts.items():
            note(f"\nFine-tuning the {name} {family.upper()}.")
            tuning = Finetune(
                **start,
                task=Classify(lm_weight=0),
                train=folder / "data/train.jsonl",
                dev=folder / "data/dev.jsonl",
                epochs=12 * effort,
                lr=3e-3,
                batch_size=16,
                seq_len=32,
                validate_every=0,
                checkpoint_every=0,
                out=folder / f"{family}-{name}-classifier",
            )
            accuracy[family][name] = finetune(tuning).metrics["accuracy"]

    prompt, masked = "Return the", "Return the number [MASK] bytes in the file."
    if data:
        words = [word[:12] for word in dev[0][0].split()[:8]]
        prompt, masked = " ".join(words[:3]), " ".join([*words[:4], "[MASK]", *words[5:]])
    return {
        "prompt": prompt,
        "continuation": " ".join(models["gpt"].generate([prompt], 24, temperature=0.5)[0].split("\n")),
        "masked": masked,
        "filled": models["bert"].fill_mask([masked], top_k=3)[0][0],
        "labels": sorted({source for _, source in dev}),
        "count": len(dev),
        "accuracy": accuracy,
        "majority": collections.Counter(source for _, source in dev).most_common(1)[0][1] / len(dev),
        "out": str(folder),
    }


def _own_passages(data: PathLike) -> Passages:
    """Labelled by file or, in a single file, by the quarter that they lie in."""
    sources: list[Any] = (
        [data] if is_tfds(data) else sorted(find_files(data), key=lambda path: -size_and_version(path)[0])
    )
    if len(sources) > 1 and size_and_version(sources[1])[0] > 10_000:
        large = sources[:_CLASSES]
        return [(text, f"{path.parent.name}/{path.name}") for path in large for text in _passages(path, len(large))]
    texts = _passages(data, 1)
    return [(text, f"quarter {1 + 4 * index // len(texts)}") for index, text in enumerate(texts)]


def _passages(source: PathLike, among: int) -> list[str]:
    return textwrap.wrap(" ".join(" ".join(Corpus((source,)).sample(_OWN_CHARACTERS // among)[0]).split()), 120)


def _labelled(passages: Passages) -> tuple[Passages, Passages]:
    by_source = collections.defaultdict(list)
    for text, source in dict(passages).items():
        by_source[source].append((text, source))
    train: Passages = []
    dev: Passages = []
    for texts in sorted(by_source.values(), key=len, reverse=True)[:_CLASSES]:
        random.Random(0).shuffle(texts)
        held = min(_DEV_EACH, len(texts) // 4)
        train, dev = train + texts[held : held + _TRAIN_EACH], dev + texts[:held]
    require(len({source for _, source in dev}) > 1, "There is too little text for the demo; give at least 20 kB.")
    return train, dev


def _write(path: Path, records: list[dict[str, str]]) -> None:
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    if not path.exists():
        write_whole(path, content)
    require(path.read_bytes() == content, f"{path} holds another text than this demo's; choose another --out.")
