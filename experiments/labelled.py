"""The labelled sets of each scale, under the names that the tables give them, and how they are scored."""

import json
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from scales import Scale

import gptbert as gb

GLUE = ["MNLI", "QQP", "QNLI", "SST-2", "CoLA", "STS-B", "MRPC", "RTE"]
METRICS = {"CoLA": "matthews", "STS-B": "spearman"} | dict.fromkeys(
    ["MRPC", "QQP", "SQuAD 1.1", "SQuAD 2.0", "CoNLL-2003", "WNUT-17", "CMRC 2018"], "f1"
)
_TASKS: dict[str, Any] = {
    "STS-B": gb.Regress,
    **dict.fromkeys(["PIQA", "SWAG", "RACE", "Story Cloze"], gb.Choice),
    **dict.fromkeys(["SQuAD 1.1", "SQuAD 2.0", "CMRC 2018"], gb.Span),
    **dict.fromkeys(["WNUT-17", "CoNLL-2003"], gb.Tag),
}
# Within DATA: the training set, the dev set and, where its labels are public, the test set.
_ORIGINALS = {
    "CoLA": ("cola/in_domain_train.tsv", "cola/*_dev.tsv"),
    "SQuAD 1.1": ("squad_v1/train-v1.1.json", "squad_v1/dev-v1.1.json"),
    "SQuAD 2.0": ("squad_v2/train-v2.0.json", "squad_v2/dev-v2.0.json"),
    "CoNLL-2003": ("conll2003/eng.train", "conll2003/eng.testa", "conll2003/eng.testb"),  # TFDS drops the documents
    "WNUT-17": ("wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", "wnut17/emerging.test.annotated"),
    "PIQA": ("piqa/train.jsonl", "piqa/valid.jsonl"),
    "RACE": ("RACE/train", "RACE/dev", "RACE/test"),
    "Story Cloze": ("storycloze/val.csv", "", "storycloze/test.csv"),
    "SWAG": ("swag/train.csv", "swag/val.csv"),
    "ChnSentiCorp": ("chnsenticorp/train.tsv", "chnsenticorp/dev.tsv"),
    "CMRC 2018": ("cmrc2018/cmrc2018_train.json", "cmrc2018/cmrc2018_dev.json"),
}
_TFDS = {"SQuAD 1.1": "squad/v1.1", "SQuAD 2.0": "squad/v2.0", "PIQA": "piqa", "SciTail": "sci_tail"} | {
    name: f"glue/{name.lower().replace('-', '')}" for name in GLUE
}


def settings(
    scale: Scale, name: str, recipe: Mapping[str, Any], task: Mapping[str, Any] | None = None, **changes: Any
) -> gb.Finetune:
    """The paper's `recipe`, which tiny models replace with their own, and then the `changes`.

    `task` holds the task's own fields.
    """
    kind = _TASKS.get(name, gb.Classify)
    smoke = {"limit": 8, "dev_limit": 8, "batch_size": 8, "epochs": 1, "seq_len": 128 if kind is gb.Span else 32}
    small = {"limit": 2500, "dev_limit": 1500, "seq_len": 128 if kind is gb.Span else 64}
    small["limit"] *= 3 if name == "STS-B" else 1  # its file is sorted by genre
    options = dict(scale.pick(smoke, small | {"dropout": 0.1, "attention_dropout": 0}, recipe))
    options |= {"by_length": True, "validate_every": 0, "checkpoint_every": scale.pick(0, 0, None)} | changes
    return gb.Finetune(task=kind(**task or {}), precision=scale.given.get("precision"), **files(scale, name), **options)


def scores(result: gb.Result, name: str, metric: str | None = None) -> dict[str, float]:
    """On each set that was scored. The metric is that of BERT's paper, unless another is named."""
    metric = metric or METRICS.get(name, "accuracy")
    sets = {"dev": metric, "dev-mm": f"{metric}/mismatched", "test": f"test_{metric}"}
    return {split: result.metrics[key] for split, key in sets.items() if key in result.metrics}


def beside(table: gb.Table, split: str, rows: Mapping[str, Mapping[str, float]]) -> gb.Table:
    """Puts figures published for the dev or test sets under our scores on the same sets, where we have those."""

    def column(name: str) -> str:
        task, own = ("MNLI", "dev-mm") if name == "MNLI-mm" else (name, split)
        ours = {each for cell in table.cells if cell.arm["task"] == task for each in cell.metrics}
        return name if len(ours) < 2 else f"{task} {own if own in ours else 'dev'}"

    return table.beside(
        {f"{label} on {split}": {column(name): value for name, value in row.items()} for label, row in rows.items()}
    )


def averages(table: gb.Table, convention: Any) -> str:
    """For each row that has all of GLUE's tasks, their dev scores' average as the paper takes it."""
    rows: dict[str, dict[str, list[float]]] = {}
    for cell in table.cells:
        row = rows.setdefault(", ".join(label for axis, label in cell.arm.items() if axis != "task") or "gptbert", {})
        for split in cell.metrics.keys() & {"dev", "dev-mm"}:
            task = {"dev": "MNLI-m", "dev-mm": "MNLI-mm"}[split] if cell.arm["task"] == "MNLI" else cell.arm["task"]
            row.setdefault(task, []).append(cell.metrics[split])
    names, found = ["MNLI-m", "MNLI-mm", *GLUE[1:]], []
    metrics = METRICS | ({"STS-B": "pearson"} if convention == "gpt1" else {})
    for label, row in rows.items():
        if row.keys() >= set(names):
            means = {name: {metrics.get(name, "accuracy"): statistics.fmean(row[name])} for name in names}
            found.append(f"{label} {gb.glue.average(means, convention):.3f}")
    return f"The average on dev: {'; '.join(found) or 'not run, since it needs all eight tasks'}."


def differences(scale: Scale) -> str:
    """Between our protocol and the papers'."""
    small = (
        "Tiny models, pretrained for 3,000 steps on 33 novels. At most 2,500 training examples (all of STS-B's) and "
        "1,500 dev examples, cut to 64 tokens (spans: windows of 128)."
    )
    full = "Our scores are on dev sets, unless the column says test."
    return scale.pick("Four steps and 8 examples: the figures mean nothing.", small, full)


def checked(scale: Scale, names: Iterable[str]) -> list[str]:
    """The names, once each set is known to be there."""
    sets = {name: files(scale, name) for name in names}
    given = [each for splits in sets.values() for each in splits.values() if isinstance(each, str)]
    scale.require(*(each.removeprefix(f"{scale.data}/") for each in given if not each.startswith("tfds:")))
    for name, splits in sets.items():
        if isinstance(splits["train"], str) and splits["train"].startswith("tfds:"):
            few: Any = {"arch": "bert-tiny", "tokenizer": "bytes", "train": splits["train"], "limit": 8, "dev_limit": 8}
            try:
                gb.dataset(gb.Finetune(task=_TASKS.get(name, gb.Classify)(), **few))
            except gb.UsageError as error:
                raise SystemExit(
                    f"{scale.data} lacks the files of {name}. {error} --tasks can leave it out."
                ) from error
    return list(sets)


def files(scale: Scale, name: str) -> dict[str, Any]:
    """`train`, `dev` and perhaps `test`: the original files if DATA has them, and otherwise TFDS."""
    if not scale.is_full:
        return dict(zip(("train", "dev"), _small_files(scale.data, name), strict=True))
    folders = [name.lower().replace("-", ""), name] if name in GLUE else []  # the second as GLUE's download has it
    dev = "dev_matched.tsv" if name == "MNLI" else "dev.tsv"
    layouts = [*filter(None, [_ORIGINALS.get(name)]), *((f"{each}/train.tsv", f"{each}/{dev}") for each in folders)]
    layout = next((each for each in layouts if all(map(scale.has, filter(None, each)))), None)
    found: dict[str, Any]
    if layout or name not in _TFDS:
        paths = zip(("train", "dev", "test"), layout or layouts[0], strict=False)
        found = {split: f"{scale.data}/{path}" for split, path in paths if path}
    else:
        source = f"tfds:{_TFDS[name]}"
        found = {"train": source, "dev": f"{source}:validation{'_matched' * (name == 'MNLI')}"}
        found |= {"test": source} if name == "SciTail" else {}
    if name == "MNLI":
        found["dev"] = {"matched": found["dev"], "mismatched": "mismatched".join(found["dev"].rsplit("matched", 1))}
    if name == "STS-B":  # GLUE's own test.tsv has no scores
        test = next(filter(scale.has, (f"{each}/original/sts-test.tsv" for each in folders)), None)
        found |= {"test": f"{scale.data}/{test}"} if test else {}
    return found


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
        "CoLA": _ORIGINALS["CoLA"],
        "SQuAD 1.1": ("squad_v1/train-v1.1.head.json", "xquad/xquad.en.json"),
        "WNUT-17": _ORIGINALS["WNUT-17"][:2],
    }
    folder = name.lower().replace("-", "")
    train_file, dev_file = named.get(name, (f"{folder}/train.tsv", f"{folder}/dev.tsv"))
    return f"{data}/{train_file}", f"{data}/{dev_file}"
