"""Pretraining and fine-tuning both families in a few minutes, to show that pretraining helps."""

import collections
import json
import statistics
import textwrap
from pathlib import Path
from typing import Any

from gptbert.console import note
from gptbert.data.io.files import find_files, is_tfds
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.vocabulary import sample
from gptbert.demo import snippets
from gptbert.demo.text import docstrings, manual_topics
from gptbert.errors import require
from gptbert.model import Model
from gptbert.presets import preset
from gptbert.recipes.finetuning import finetune
from gptbert.recipes.pretraining import pretrain
from gptbert.store.files import PathLike, as_folder, size_and_version, write_whole
from gptbert.study.reporting import report
from gptbert.study.sweeping import sweep
from gptbert.tasks.objectives.masked import Masked
from gptbert.tasks.supervised.classify import Classify
from gptbert.train.result import Result
from gptbert.train.settings import Finetune, Pretrain

_OWN_FILES, _OWN_CHARACTERS = 8, 1_500_000
_STEPS = {"gpt": 800, "bert": 1300}
_SEEDS = 3
# Each is the best of 3e-4, 1e-3, 3e-3 and 1e-2 for its arm.
_LEARNING_RATES = {"gpt": {"pretrained": 1e-3, "fresh": 1e-3}, "bert": {"pretrained": 3e-3, "fresh": 3e-4}}
# Narrow, with RoPE and pre-norm: in a minute of training these learn far more than the papers' choices.
_ARCH = {
    "vocab_size": 2048,
    "width": 64,
    "positions": "rope",
    "norm_position": "pre",
    "pooler": False,
    "init_std": 0.05,
}


def run_demo(out: PathLike, data: PathLike | None = None, effort: float = 1.0) -> dict[str, Any]:
    require(effort > 0, f"effort is {effort}; it must be above 0.")
    folder, documents = as_folder(out), _own_documents(data) if data else _python_documents()
    train, dev, held_out = snippets.split([passage for document in documents for passage in document])
    corpus = ["\n".join(passage for passage in document if passage not in held_out) for document in documents]
    for name, records in {"corpus": [{"text": text} for text in corpus if text], "train": train, "dev": dev}.items():
        _write(folder / f"data/{name}.jsonl", records)

    models = {family: _pretrained(family, folder, effort) for family in _STEPS}
    by_seed = _accuracies(models, folder, effort)
    prompt, masked = "Return the", "Return the number [MASK] bytes in the file."
    if data:
        words = [word[:12] for word in dev[0]["text"].split()]
        prompt, masked = " ".join(words[:3]), " ".join([*words[:4], "[MASK]", *words[5:]])
    labels = collections.Counter(example["label"] for example in dev)
    return {
        "prompt": prompt,
        "continuation": " ".join(models["gpt"].generate(prompt, 24, temperature=0.5).split("\n")),
        "masked": masked,
        "filled": models["bert"].fill_mask(masked, top_k=3)[0],
        "labels": sorted(labels),
        "count": len(dev),
        "accuracy": {family: {arm: statistics.fmean(row[arm]) for arm in row} for family, row in by_seed.items()},
        "accuracy_by_seed": by_seed,
        "majority": max(labels.values()) / len(dev),
        "out": str(folder),
        "report": str(report(folder, folder / "report.html")),
    }


def _pretrained(family: str, folder: Path, effort: float) -> Model:
    note(f"\nPretraining a tiny {family.upper()}.")
    settings = Pretrain(
        arch=preset(f"{family}-tiny", **_ARCH),
        data=folder / "data/corpus.jsonl",
        objective=Masked(sentence_task="none", rate=0.4) if family == "bert" else None,
        steps=max(1, round(_STEPS[family] * effort)),
        seq_len=32,
        optimizer="muon",
        lr=6e-3,
        weight_decay=0.2,
        validate_every=0,
        checkpoint_every=0,
        out=folder / family,
    )
    return pretrain(settings).model


def _accuracies(models: dict[str, Model], folder: Path, effort: float) -> dict[str, dict[str, list[float]]]:
    """A sweep, so that the report opens on its table and gives each arm one colour."""

    def trial(model: Model, start: str, seed: int, out: Path) -> Result:
        weights: Any = (
            {"model": model} if start == "pretrained" else {"arch": model.config, "tokenizer": model.tokenizer}
        )
        settings = Finetune(
            **weights,
            task=Classify(lm_weight=0),
            train=folder / "data/train.jsonl",
            dev=folder / "data/dev.jsonl",
            epochs=8 * effort,
            lr=_LEARNING_RATES[model.config.family][start],
            batch_size=16,
            seq_len=32,
            validate_every=0,
            checkpoint_every=0,
            seed=seed,
            out=out,
        )
        return finetune(settings)

    note("\nFine-tuning each, with and without its pretraining.")
    starts = {"pretrained": "pretrained", "not pretrained": "fresh"}
    grid: Any = {"model": {family.upper(): model for family, model in models.items()}, "start": starts}
    table = sweep(trial, grid, seeds=_SEEDS, out=folder / "does-pretraining-help")
    faults = [cell.error or cell.reason for cell in table.cells if cell.state != "done"]
    require(not faults, f"A fine-tuning has no result: {'; '.join(faults[:1])}")
    return {
        family: {
            start: list(table.values({"model": family.upper(), "start": label}, "accuracy").values())
            for label, start in starts.items()
        }
        for family in models
    }


def _python_documents() -> list[list[str]]:
    """Each document is a list of passages."""
    documents: dict[str, list[str]] = collections.defaultdict(list)
    for text, module in docstrings():
        documents[module] += text.splitlines()
    return [*documents.values(), manual_topics()]


def _own_documents(data: PathLike) -> list[list[str]]:
    """From the largest files."""
    sources: list[Any] = (
        [data] if is_tfds(data) else sorted(find_files(data), key=lambda path: -size_and_version(path)[0])
    )
    sources = sources[:_OWN_FILES] if len(sources) > 1 and size_and_version(sources[1])[0] > 10_000 else [data]
    texts = (" ".join(sample(Corpus((source,)), _OWN_CHARACTERS // len(sources))) for source in sources)
    return [textwrap.wrap(" ".join(text.split()), 120) for text in texts]


def _write(path: Path, records: list[dict[str, str]]) -> None:
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    if not path.exists():
        write_whole(path, content)
    require(path.read_bytes() == content, f"{path} holds another text than this demo's; choose another --out.")
