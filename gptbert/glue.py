"""GLUE's average, and the archive that its leaderboard takes."""

import io
import re
import zipfile
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from gptbert.data.io.source import Source
from gptbert.data.io.tfds import held_out_source, is_whole_data_set, splits_of
from gptbert.devices import hosts
from gptbert.errors import UsageError, require
from gptbert.inference.predicting import Encoded, Predictor, task_of
from gptbert.model import Model, as_model
from gptbert.store.files import PathLike, output_file, write_whole
from gptbert.tasks.supervised.classify import Classify
from gptbert.tasks.supervised.labels import Classes
from gptbert.tasks.supervised.regress import Regress

__all__ = ["average", "submit"]

Convention = Literal["official", "bert", "gpt1"]

_ACCURACY = ("accuracy",)
_COMMON = {"CoLA": ("matthews",), **dict.fromkeys(["SST-2", "MNLI-m", "QNLI", "RTE"], _ACCURACY)}
_COLUMNS: dict[str, Any] = {
    "official": _COMMON
    | {"MNLI-mm": _ACCURACY, "WNLI": _ACCURACY, "STS-B": ("pearson", "spearman")}
    | dict.fromkeys(["MRPC", "QQP"], ("accuracy", "f1")),
    "bert": _COMMON | {"MNLI-mm": _ACCURACY, "STS-B": ("spearman",), "MRPC": ("f1",), "QQP": ("f1",)},
    "gpt1": _COMMON | {"MNLI-mm": _ACCURACY, "STS-B": ("pearson",), "MRPC": ("f1",), "QQP": ("f1",)},
}
_INFERENCE = ("entailment", "neutral", "contradiction")
# For each task: its classes as TFDS names them, and whether the leaderboard wants their numbers instead.
_LABELS = {
    "CoLA": (("unacceptable", "acceptable"), True),
    "SST-2": (("negative", "positive"), True),
    "MRPC": (("not_equivalent", "equivalent"), True),
    "QQP": (("not_duplicate", "duplicate"), True),
    "WNLI": (("not_entailment", "entailment"), True),
    "STS-B": ((), False),
    **dict.fromkeys(["QNLI", "RTE"], (("entailment", "not_entailment"), False)),
    **dict.fromkeys(["MNLI-m", "MNLI-mm", "AX"], (_INFERENCE, False)),
}
# The rows of each task's test set, and of its dev set.
_ROWS = {
    "CoLA": (1063, 1043), "SST-2": (1821, 872), "MRPC": (1725, 408), "STS-B": (1379, 1500), "QQP": (390965, 40430),
    "MNLI-m": (9796, 9815), "MNLI-mm": (9847, 9832), "QNLI": (5463, 5463), "RTE": (3000, 277), "WNLI": (146, 71),
    "AX": (1104,),
}  # fmt: skip
_MNLI_SETS = {"MNLI-m": "matched", "MNLI-mm": "mismatched"}


def _task_name(name: str) -> str:
    spellings = {task.replace("-", "").casefold(): task for task in _LABELS} | {
        "mnlimatched": "MNLI-m",
        "mnlimismatched": "MNLI-mm",
    }
    plain = name.replace("-", "").replace("_", "").casefold()
    require(plain in spellings, f"GLUE has no task {name!r}; choose from {', '.join(_LABELS)}.")
    return spellings[plain]


def average(metrics: Mapping[str, Mapping[str, float]], convention: Convention = "official") -> float:
    """From each task's metrics. A task that is missing is refused, since the rest would not compare with anyone's.

    `official` is the leaderboard's: the mean of nine tasks, each the mean of its metrics, with MNLI's two sets as one.
    `bert` is that paper's Table 1: nine figures, with MNLI twice and no WNLI. `gpt1` is its Table 5: eight tasks.
    """
    require(convention in _COLUMNS, f"convention is {convention!r}; it must be one of {', '.join(_COLUMNS)}.")
    given, columns = {_task_name(name): values for name, values in metrics.items()}, _COLUMNS[convention]
    missing = [f"{task} {name}" for task, names in columns.items() for name in names if name not in given.get(task, ())]
    require(not missing, f"The {convention} average also needs {', '.join(missing)}.")
    means = {task: float(np.mean([given[task][name] for name in names])) for task, names in columns.items()}
    if convention != "bert":
        means["MNLI-m"] = (means["MNLI-m"] + means.pop("MNLI-mm")) / 2
    return float(np.mean(list(means.values())))


def submit(
    archive: PathLike, task: str, model: PathLike | Model, data: Any, encoding: str = "utf-8", **table: Any
) -> list[Any]:
    """Puts the model's predictions for a test split into a .zip, beside those of other tasks, and returns them.

    `table` takes `text`, `columns`, `separator` and `quoting`, as `Evaluate` does.
    """
    path, task, model = output_file(archive, [".zip"]), _task_name(task), as_model(model)
    own, files = task_of(model), {}
    require(
        isinstance(own, Regress if task == "STS-B" else Classify),
        f"This model was not fine-tuned for a task like {task}.",
    )
    spelt = _spellings(task, own.labels) if isinstance(own, Classify) else {}
    try:
        if path.exists():
            with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old:
                files = {name: old.read(name) for name in old.namelist()}
    except zipfile.BadZipFile as error:
        raise UsageError(f"{archive} is not a zip archive; name a new file.") from error
    source = Source.of(_test_split(task, data), encoding=encoding, labelled=False, **table)
    _refuse_other_mnli_set(task, source)
    rows = own.read(source.defaulting_to(model.columns))
    examples = [each for each in rows if each.id or any(each.texts)]  # a blank row has no index
    _check_rows(task, len(examples), source.name)
    predictions = Encoded.of(model, examples, "examples").predict(Predictor(model))
    numbered = all((example.id or "").isdecimal() for example in examples)  # TFDS shuffles its examples
    indices = [int(str(example.id)) for example in examples] if numbered else range(len(examples))
    cells = [spelt[each["label"]] if spelt else f"{np.clip(each['value'], 0, 5):.3f}" for each in predictions]
    lines = ["index\tprediction\n", *(f"{index}\t{cell}\n" for index, cell in sorted(zip(indices, cells, strict=True)))]
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name, text in sorted((files | {f"{task}.tsv": "".join(lines).encode()}).items()):
            new.writestr(name, text)
    hosts.by_leader(write_whole, path, content.getvalue())
    return predictions


def _test_split(task: str, data: Any) -> Any:
    """TFDS keeps MNLI's two test sets in one data set, and also as two."""
    split = f"test_{_MNLI_SETS.get(task)}"
    return held_out_source(data, split if is_whole_data_set(data) and split in splits_of(data) else "test")


def _refuse_other_mnli_set(task: str, source: Source) -> None:
    named = set(re.findall(r"(?:mis)?matched", source.name.rpartition("/")[2].casefold()))
    require(
        task not in _MNLI_SETS or not named or _MNLI_SETS[task] in named,
        f"{task} is MNLI's {_MNLI_SETS.get(task)} set, and {source.name} is the other; give the data of that set.",
    )


def _check_rows(task: str, rows: int, name: str) -> None:
    others = [
        f" The {split} set of {other} has that many."
        for other, counts in _ROWS.items()
        for split, count in zip(("test", "dev"), counts, strict=False)
        if count == rows
    ]
    require(
        rows == _ROWS[task][0],
        f"{name} has {rows:,} rows, and the test set of {task} has {_ROWS[task][0]:,}.{''.join(others[:1])} "
        f"Give the whole test set of {task} or, to predict other rows, leave --glue out.",
    )


def _spellings(task: str, labels: tuple[str, ...]) -> dict[str, str]:
    """A model that knows only numbers cannot say which is entailment: the data sets' copies differ."""
    names, as_numbers = _LABELS[task]
    classes, plain = Classes(names), [label.casefold().removeprefix("label_") for label in labels]
    require(
        len(labels) == len(names) and all(label in classes or (as_numbers and label in ("0", "1")) for label in plain),
        f"The model's labels are {', '.join(labels)}, and {task}'s are {', '.join(names)}; fine-tune with those names.",
    )
    return {
        label: str(index) if as_numbers else names[index]
        for label, index in zip(labels, map(classes.index, plain), strict=True)
    }
