"""Fields that a record may lack, each with the value that gives the behaviour from before it was added."""

from typing import Any

from gptbert.store.records import UNKNOWN, Json

# A new field of a configuration, a task or a spec is one line here, and needs no new format.
_CONFIG: Json = {
    "block_options": [],
    "kv_heads": None,
    "head_width": None,
    "global_every": 2,
    "local_rope_base": None,
    "rope_fraction": 1.0,
    "first_attention_norm": True,
    "qk_norm": False,
    "parallel_block": False,
    "gated": None,
    "head_transform": False,
    "head_bias": True,
    "masks_from_previous": False,
}
# By a field that a class and its subclasses have always had.
_TASKS: dict[str, Json] = {
    "sentence_task": {"next_token": None, "isolate_documents": False, "one_way": False},
    "template": {"special_tokens": None},
}
_REGRESS = {"label_mean": None, "label_scale": None, "activation": None}
_SPEC: Json = {}
_MODEL: Json = {"task_hashes": None, "trained_length": None}


def with_added(stored: Json) -> Json:
    if "config" in stored:  # a model
        return _MODEL | stored | {"config": _CONFIG | stored["config"], "task": task_with_added(stored["task"])}
    if spec := stored.get("configuration"):
        added = {"arch": _CONFIG | spec["arch"], "task": task_with_added(spec["task"])}
        added["rules"] = {"lamb_scales_vectors": spec["optimizer"] == "lamb"} | spec["rules"]
        added["validate"] = _with_source_hash(spec["validate"])
        if isinstance(spec["hooks"], dict) and spec["hooks"] != UNKNOWN:
            added["hooks"] = {number: _with_source_hash(each) for number, each in spec["hooks"].items()}
        return stored | {"configuration": _SPEC | spec | added | {"data": _data_with_added(spec["data"])}}
    return stored


def _with_source_hash(code: Any) -> Any:
    """`source` was a hash of fewer methods, which cannot be compared."""
    if not (isinstance(code, dict) and "source" in code):
        return code
    return {name: each for name, each in code.items() if name != "source"} | {"source_hash": UNKNOWN}


def _data_with_added(data: Json) -> Json:
    found = {"parts": {name: _data_with_added(each) for name, each in data["parts"].items()}} if "parts" in data else {}
    if "task" in data:
        carried = data["carried"] | {"task": task_with_added(data["carried"]["task"])}
        found |= {"task": task_with_added(data["task"]), "carried": carried}
    return data | found


def task_with_added(task: Json | None) -> Any:
    if not task:
        return task
    added = {name: value for old, new in _TASKS.items() if old in task for name, value in new.items()}
    is_regression = task["code"] == "gptbert.Regress" or ("both_orders" in task and "labels" not in task)
    return added | (_REGRESS if is_regression and "candidates" not in task else {}) | task


def without_fingerprints(described: Any) -> Any:
    """Up to format 3 a user's code was recorded with hashes of its bytecode, and its objects with their attributes."""
    if not isinstance(described, dict):
        return described
    if described.get("code", "").startswith("gptbert.") or "code" not in described:
        return {name: _field(value) for name, value in described.items()}
    held = {name: each for name, each in described.items() if name not in ("source", "state", "unreadable")}
    return {name: UNKNOWN if name == "fingerprint" else _field(each) for name, each in held.items()}


def _field(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {"code": value["code"]} if "source" in value or value.keys() == {"code"} else UNKNOWN
