"""What a cell records of one call of its trial: the scores, and the settings behind them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gptbert.errors import require
from gptbert.evaluation.keeping import hashed
from gptbert.evaluation.settings import Evaluation
from gptbert.metrics.overlap import overlaps_by_metric
from gptbert.runs.cell import Seen
from gptbert.runs.folder import RunFolder
from gptbert.runs.spec import Spec
from gptbert.store.files import finite_or_none
from gptbert.train.result import Result

_HARMLESS = r'"[\w-]{1,20}"|[^"]{1,40}'
# The seed, and what a task learns from its examples, which each seed may draw for itself.
_NOT_DEFAULTS = ("seed", "labels", "positive", "label_mean", "label_scale", "max_new_tokens", "written", "unanswerable")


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
    sound = [value for each in seen for name, value in each.metrics.items() if name not in collapsed_metrics(each)]
    collapsed = collapsed or [name for name in bare if degenerate and metrics[name] not in sound]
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
        spec = RunFolder(each.run).spec() if each.run else None
        kind = "evaluation" if not spec else "fine-tuning" if "epochs" in spec.data else "pretraining"
        earlier = sum(stage.startswith(kind) for stage in settings)
        stage, flat = kind + f" {earlier + 1}" * bool(earlier), flat_settings(spec) if spec else each.settings
        if settings and spec:  # those of an earlier stage stand for the weights that it gave, which differ by seed
            flat |= {"initial_weights": None, "parent": spec.parent and spec.parent.step}
        flat = {name: value for name, value in flat.items() if name[:5] != "arch."} | {
            "arch": spec and spec.compared()["arch"]
        }
        settings[stage] = {name: hashed(value)[:8] for name, value in flat.items() if name != "seed"}
        own = _defaults(spec, each.metrics) if spec else each.defaults
        defaults |= {f"{stage} {name}": value for name, value in own.items()}
    return {"settings": settings, "defaults": defaults}


def flat_settings(spec: Spec) -> dict[str, Any]:
    """By dotted name, without what the data set repeats of the run's own."""
    flat = spec.flat()
    return {name: value for name, value in flat.items() if not (name[:5] == "data." and name[5:] in flat)}


def _defaults(spec: Spec, metrics: Mapping[str, float]) -> dict[str, Any]:
    """Only numbers, switches and the names of choices, never a text. A preset's fields go by the preset's name."""
    flat = spec.flat()
    found = {name: flat[key] for name in spec.defaults for key in (f"data.{name}", name) if key in flat}
    found = {name: value for name, value in found.items() if name[:5] != "arch." or not spec.initial_weights}
    rules = vars(spec.rules).copy()
    # Two of the rules count only where they can change a number.
    is_plain_loss = metrics.get("loss") == metrics.get("token_loss") and "/" not in "".join(metrics)
    rules["validates_on_training_loss"] &= not is_plain_loss
    rules["muon_matrices"] = bool(spec.program and rules["muon_matrices"])
    return rules | {
        name.replace("arch.", f"{spec.preset}."): value
        for name, value in found.items()
        if name.removeprefix("task.") not in _NOT_DEFAULTS and re.fullmatch(_HARMLESS, json.dumps(value))
    }
