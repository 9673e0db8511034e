"""What a cell records of one call of its trial: the scores, and the settings behind them."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.errors import require
from gptbert.evaluation.keeping import hashed
from gptbert.evaluation.settings import Evaluation
from gptbert.metrics.overlap import overlaps_by_metric
from gptbert.runs.cell import Seen
from gptbert.runs.folder import RunFolder
from gptbert.store.files import finite_or_none
from gptbert.train.result import Result


def scores_of(returned: Any, seen: Sequence[Seen]) -> dict[str, Any]:
    """A result inside a dictionary gives its metrics under its key: `sst2 accuracy`."""
    metrics: dict[str, float] = {}
    beside: dict[str, dict[str, Any]] = {"standard_errors": {}, "baselines": {}, "costs": {}, "overlaps": {}}
    collapsed, protocols, bare = [], [], []
    for key, each in (returned if isinstance(returned, Mapping) else {"": returned}).items():
        if isinstance(each, Result | Evaluation):
            metrics |= {f"{key} {name}".strip(): float(value) for name, value in each.metrics.items()}
            collapsed += [f"{key} {name}".strip() for name in collapsed_metrics(each)]
            protocols.append(each.protocol)
            for field, values in beside_metrics(each).items():
                beside[field] |= {f"{key} {name}".strip(): value for name, value in values.items()}
        else:
            require(
                np.ndim(each) == 0 and np.asarray(each).dtype.kind in "biufV",
                f"The trial returned {each!r:.60}; return a result, a number or a dictionary of those.",
            )
            bare.append(str(key) or "value")
            metrics[bare[-1]] = float(each)
    require(metrics, "The trial returned no metric; give its run validation data.")
    # A bare number does not say which model or set it is from, but a result that has the same score does.
    degenerate = [each.metrics[name] for each in seen for name in collapsed_metrics(each)]
    collapsed += [name for name in bare if metrics[name] in degenerate]
    collapsed = collapsed or bare * bool(degenerate)
    known = {
        each.metrics[name]: overlap
        for each in seen
        for name, overlap in overlaps_by_metric(each.metrics, each.details).items()
    }
    beside["overlaps"] |= {name: known[metrics[name]] for name in bare if metrics[name] in known}
    return {"metrics": finite_or_none(metrics), "collapsed": collapsed, "protocols": protocols} | beside


def collapsed_metrics(scores: Result | Evaluation | Seen) -> list[str]:
    """Those of a set, dev or test, on which the model predicts a single class."""
    details = scores.details
    of_test = details["test"] if isinstance(details.get("test"), Mapping) else details
    return [name for name in scores.metrics if (of_test if name.startswith("test_") else details).get("collapsed")]


def beside_metrics(result: Result | Evaluation) -> dict[str, dict[str, Any]]:
    """A cell's standard errors, baselines, costs and overlaps."""
    baselines: dict[str, float] = {}
    for prefix, details in (("", result.details), ("test_", result.details.get("test"))):
        for key, own in details.items() if isinstance(details, Mapping) else ():
            if key.partition("/")[0] == "baseline" and isinstance(own, Mapping):  # or baseline/NAME, of a second set
                baselines |= {f"{prefix}{name}{key.removeprefix('baseline')}": value for name, value in own.items()}
    costs = {name: getattr(result, name, None) for name in ("tokens", "flops")}
    fields: dict[str, Mapping[str, float | None]]
    fields = {"standard_errors": result.standard_errors, "baselines": baselines, "costs": costs}
    return {"overlaps": overlaps_by_metric(result.metrics, result.details)} | {
        field: {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
        for field, values in fields.items()
    }


def settings_of(seen: Sequence[Seen]) -> dict[str, Any]:
    """By stage, a short hash of each setting that the seeds should share; and the defaults that the runs took."""
    settings: dict[str, dict[str, str]] = {}
    defaults: dict[str, Any] = {}
    for each in {each.run or number: each for number, each in enumerate(seen)}.values():
        flat, not_given = run_settings(each.run) if each.run else (each.settings, [])
        kind = "evaluation" if not each.run else "fine-tuning" if "epochs" in flat else "pretraining"
        earlier = sum(stage.startswith(kind) for stage in settings)
        stage = kind + f" {earlier + 1}" * bool(earlier)
        # The settings of an earlier stage stand for the weights that it gave.
        by_seed = ("seed", "initial_weights") if settings else ("seed",)
        settings[stage] = {
            name: hashed(value)[:8] for name, value in flat.items() if set(name.split(".")).isdisjoint(by_seed)
        }
        defaults |= {f"{stage} {name}": flat[name] for name in not_given if _is_harmless(flat[name])}
    return {"settings": settings, "defaults": defaults}


def _is_harmless(value: Any) -> bool:
    """A number, a switch, the name of a choice or a few numbers: never a text."""
    return bool(re.fullmatch(r'"[\w-]{1,20}"|[^"]{1,40}', json.dumps(value)))


def run_settings(run: Path) -> tuple[dict[str, Any], list[str]]:
    """All that a run resolved, by dotted name, and the names that its user did not give."""
    record = RunFolder(run).record()
    flat, given = dict(_leaves(record["configuration"])), dict(_leaves(record["attempts"][0]["settings"]))
    from_data = ("steps", "seq_len", "task.positive", "task.texts")
    return flat, [name for name in flat if given.get(name, 0) is None and name not in from_data]


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield from _leaves(dict(enumerate(value, 1)), name)
    else:
        yield name, value
