"""The labelled sets of each scale, under the names that the tables give them."""

import json
from pathlib import Path
from typing import Any

from scales import Scale

import gptbert as gb

METRICS = {"CoLA": "matthews", "STS-B": "spearman"} | dict.fromkeys(
    ["MRPC", "QQP", "SQuAD 1.1", "SQuAD 2.0", "CoNLL-2003", "WNUT-17", "CMRC 2018", "People's Daily"], "f1"
)
_GLUE = ["CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI", "QNLI", "RTE"]
_TASKS: dict[str, Any] = {
    "STS-B": gb.Regress,
    **dict.fromkeys(["PIQA", "SWAG", "RACE", "Story Cloze"], gb.Choice),
    **dict.fromkeys(["SQuAD 1.1", "SQuAD 2.0", "CMRC 2018"], gb.Span),
    **dict.fromkeys(["WNUT-17", "CoNLL-2003", "People's Daily"], gb.Tag),
}


def differences(scale: Scale, entities: bool = False) -> str:
    """Between our protocol and the papers'."""
    small = (
        "Tiny models, pretrained for 3,000 steps on 33 novels. At most 2,500 training examples (all of STS-B's) and "
        "1,500 dev examples, cut to 64 tokens (spans: windows of 128)."
    ) + " Entities get 6 epochs and higher rates, chosen on dev from a few tries." * entities
    return scale.pick("Four steps and 8 examples: the figures mean nothing.", small, "Dev sets.")


def tune(scale: Scale, name: str, task: dict[str, Any] | None = None, **settings: Any) -> gb.Result:
    """`task` holds the task's own fields."""
    train, dev = files(scale, name)
    spans = _TASKS.get(name) is gb.Span
    smoke = {"limit": 8, "dev_limit": 8, "batch_size": 8, "epochs": 1, "seq_len": 128 if spans else 32}
    small = {"limit": 2500, "dev_limit": 1500, "seq_len": 128 if spans else 64, "dropout": 0.1, "attention_dropout": 0}
    small["limit"] *= 3 if name == "STS-B" else 1  # its file is sorted by genre
    options = (
        scale.pick(smoke, small, {}) | {"validate_every": 0, "checkpoint_every": scale.pick(0, 0, None)} | settings
    )
    if scale.name == "small" and _TASKS.get(name) is gb.Tag:  # by the usual recipe a tiny model finds almost no entity
        options |= {"epochs": 6, "lr": 1e-2 if options.get("freeze_backbone") else options.get("lr", 1e-3)}
    return gb.finetune(gb.Finetune(task=_TASKS.get(name, gb.Classify)(**task or {}), train=train, dev=dev, **options))


def score(scale: Scale, name: str, metric: str | None = None, **settings: Any) -> dict[str, float]:
    """By the metric that BERT's paper uses, unless another is named."""
    return {"score": tune(scale, name, **settings).metrics[metric or METRICS.get(name, "accuracy")]}


def files(scale: Scale, name: str) -> tuple[Any, Any]:
    """To train on, and to score. A TFDS name brings its own dev sets."""
    return _paper_files(scale.data, name) if scale.name == "paper" else _small_files(scale.data, name)


def _paper_files(data: str, name: str) -> tuple[Any, Any]:
    if name in _GLUE:
        return f"tfds:glue/{name.lower().replace('-', '')}", None
    return {
        "SQuAD 1.1": ("tfds:squad/v1.1", None),
        "SQuAD 2.0": ("tfds:squad/v2.0", None),
        "CoNLL-2003": (f"{data}/conll2003/eng.train", f"{data}/conll2003/eng.testa"),  # TFDS drops the documents
        "PIQA": ("tfds:piqa", None),
        "SciTail": ("tfds:sci_tail", None),
        "RACE": (f"{data}/RACE/train", f"{data}/RACE/dev"),
        "Story Cloze": (f"{data}/storycloze/val.csv", f"{data}/storycloze/test.csv"),
        "SWAG": (f"{data}/swag/train.csv", f"{data}/swag/val.csv"),
        "ChnSentiCorp": (f"{data}/chnsenticorp/train.tsv", f"{data}/chnsenticorp/dev.tsv"),
        "CMRC 2018": (f"{data}/cmrc2018/cmrc2018_train.json", f"{data}/cmrc2018/cmrc2018_dev.json"),
    }[name]


def _small_files(data: str, name: str) -> tuple[Any, Any]:
    if name == "PIQA":  # only its validation set is at hand, so that is divided
        rows = map(json.loads, Path(data, "piqa/valid.jsonl").read_text().splitlines())
        labels = Path(data, "piqa/valid-labels.lst").read_text().split()
        labelled = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
        return labelled[:1400], labelled[1400:]
    if name == "SQuAD 2.0":  # likewise, by article
        articles = json.loads(Path(data, "squad_v2/dev-v2.0.half.json").read_text())["data"]
        train, dev = (
            [qa | {"context": part["context"]} for each in half for part in each["paragraphs"] for qa in part["qas"]]
            for half in (articles[:10], articles[10:])
        )
        return train, dev
    if name == "ChnSentiCorp":  # a quarter of its dev reviews are in its training set too
        seen, dev = (Path(data, f"chnsenticorp/{split}.tsv").read_text().splitlines()[1:] for split in ("train", "dev"))
        texts = {line.partition("\t")[2] for line in seen}
        pairs = [line.split("\t", 1)[::-1] for line in dev]
        return f"{data}/chnsenticorp/train.tsv", [(text, label) for text, label in pairs if text not in texts]
    named = {
        "CoLA": ("cola/in_domain_train.tsv", "cola/*_dev.tsv"),
        "SQuAD 1.1": ("squad_v1/train-v1.1.head.json", "xquad/xquad.en.json"),
        "WNUT-17": ("wnut17/wnut17train.conll", "wnut17/emerging.dev.conll"),
        "People's Daily": ("peoples_daily_ner/example.test", "peoples_daily_ner/example.dev"),
    }
    folder = name.lower().replace("-", "")
    train_file, dev_file = named.get(name, (f"{folder}/train.tsv", f"{folder}/dev.tsv"))
    return f"{data}/{train_file}", f"{data}/{dev_file}"
