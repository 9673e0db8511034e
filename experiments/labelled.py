"""Where the labelled sets are, under the names that the tables give them, and how the papers score them."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from command import Arguments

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


def task(name: str, **fields: Any) -> gb.Supervised:
    return _TASKS.get(name, gb.Classify)(**fields)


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

    named = {f"{label} on {split}": {column(name): value for name, value in row.items()} for label, row in rows.items()}
    note = "Our scores are on dev sets, unless the column says test."
    return table.beside(named).noting(note * (note not in table.notes))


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


def require(arguments: Arguments, names: Iterable[str]) -> None:
    """Stops unless each set is there."""
    sets = {name: files(arguments, name) for name in names}
    given = [each for splits in sets.values() for each in splits.values() if isinstance(each, str)]
    arguments.require(*(each.removeprefix(f"{arguments.data}/") for each in given if not each.startswith("tfds:")))
    for name, splits in sets.items():
        if splits["train"].startswith("tfds:"):
            few: Any = {"arch": "bert-tiny", "tokenizer": "bytes", "train": splits["train"], "limit": 8, "dev_limit": 8}
            try:
                gb.dataset(gb.Finetune(task=task(name), **few))
            except gb.UsageError as error:
                lack = f"{arguments.data} lacks the files of {name}. {error} --tasks can leave it out."
                raise SystemExit(lack) from error


def files(arguments: Arguments, name: str) -> dict[str, Any]:
    """`train`, `dev` and perhaps `test`: the original files if DATA has them, and otherwise TFDS."""
    folders = [name.lower().replace("-", ""), name] if name in GLUE else []  # the second as GLUE's download has it
    dev = "dev_matched.tsv" if name == "MNLI" else "dev.tsv"
    layouts = [*filter(None, [_ORIGINALS.get(name)]), *((f"{each}/train.tsv", f"{each}/{dev}") for each in folders)]
    layout = next((each for each in layouts if all(map(arguments.has, filter(None, each)))), None)
    found: dict[str, Any]
    if layout or name not in _TFDS:
        paths = zip(("train", "dev", "test"), layout or layouts[0], strict=False)
        found = {split: f"{arguments.data}/{path}" for split, path in paths if path}
    else:
        source = f"tfds:{_TFDS[name]}"
        found = {"train": source, "dev": f"{source}:validation{'_matched' * (name == 'MNLI')}"}
        found |= {"test": source} if name == "SciTail" else {}
    if name == "MNLI":
        found["dev"] = {"matched": found["dev"], "mismatched": "mismatched".join(found["dev"].rsplit("matched", 1))}
    if name == "STS-B":  # GLUE's own test.tsv has no scores
        test = next(filter(arguments.has, (f"{each}/original/sts-test.tsv" for each in folders)), None)
        found |= {"test": f"{arguments.data}/{test}"} if test else {}
    return found


def finetune(arguments: Arguments, name: str, head: Mapping[str, Any] | None = None, **settings: Any) -> gb.Result:
    """`gb.finetune` on that set. `head` holds the task's fields. Batches are grouped by length, to save padding."""
    own: Any = {"task": task(name, **head or {}), "precision": arguments.flags.get("precision"), "by_length": True}
    own["validate_every"] = 0  # only at the end
    return gb.finetune(gb.Finetune(**own | files(arguments, name) | settings))
