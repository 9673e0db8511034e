"""Steps from each format of run.json to the next. Formats 2 and 3 only added fields, and results have not changed."""

import json
from collections.abc import Callable
from typing import Any

from gptbert.migration.fields import task_with_added, without_fingerprints
from gptbert.store.records import UNKNOWN, Json, public_or_hashed

_OPTIMIZING = {
    "lr": None, "optimizer": None, "weight_decay": None, "betas": None, "eps": None, "clip": 1.0, "schedule": None,
    "warmup": None, "final_lr_ratio": None, "decay_steps": None, "lr_multipliers": None, "weight_decays": None,
}  # fmt: skip
_INTERVALS = {
    "log_every": 10, "validate_every": None, "checkpoint_every": None, "checkpoint_minutes": None, "keep_last": 2,
}  # fmt: skip
_OF_RUNS: Json = {"seed": 0, "precision": None, "keep_best": None, "keep": "last", "patience": None, "freeze": []}
_OF_EXAMPLES = {"seed": 0, "batch_size": None, "seq_len": None, "epochs": 3, "by_length": None}
_OF_CORPORA: Json = {
    "seed": 0, "batch_size": None, "seq_len": None, "columns": [], "separator": None, "quoting": None, "sheet": None,
    "data": [], "weights": [], "encoding": "utf-8", "limit": None, "text": None, "documents": "file",
    "sentences": "prose", "segmenter": None, "holdout": None, "validation": None, "validation_tokens": None,
    "steps": 1000, "ramp_steps": 0, "ramp_from": None,
}  # fmt: skip
_START = ("vocabulary", "vocabulary_fingerprint", "initial_weights")
_EXAMPLES = ("epochs", "by_length", "freeze_backbone", "transfer_layers", "keep_head", "sample", "train", "dev")
_OTHER_KEYS = "arch task steps batch_size seq_len hooks validate data_made_with word_vectors freeze_layers data ramp"
# The values that presets had in formats 1 to 3, where they have others now.
_BERT_MODERN: Json = {
    "segments": 2, "norm": "rms", "norm_eps": 1e-6, "activation": "swiglu", "gated": None, "pooler": True,
    "first_attention_norm": True, "head_transform": False, "mean_pooled": False,
}  # fmt: skip
_PRESETS: dict[str, Json] = {
    "elmo-tiny": {"init_std": 0.02},
    "bert-modern": _BERT_MODERN | {"init_positions": "normal"},
    "bert-modern-tiny": _BERT_MODERN | {"init_positions": "sinusoid"},
    **{f"gpt-modern{size}": {"head_bias": True} for size in ("", "-mini", "-tiny")},
}


def _as_spec(stored: Json) -> Json:
    """Up to format 3 the configuration was one flat dictionary, which did not say what the user had given."""
    if "configuration" not in stored:  # a result
        return stored
    old, attempts = stored["configuration"], stored["attempts"]
    given, is_early = attempts[-1].get("settings") or {}, stored.get("data_rules") != 3
    arch, task = without_fingerprints(old["arch"]), _task(old["task"], old["arch"])
    is_pretraining = "ramp" in old
    if is_pretraining and ("sentence_task" in task or "isolate_documents" in task):  # objectives now record the format
        arch["family"] = "bert" if "sentence_task" in task else "gpt"
    history = stored.get("batch_history") or [[0, old["batch_size"], old.get("ramp")]]
    made_with = {name: old[name] for name in ("seed", "task", "steps")} | (old.get("data_made_with") or {})
    data = _data(old | made_with, given, history, is_early, old["arch"], stored.get("commits", {}))

    own: Json = {name: old.get(name) or usual for name, usual in _OF_RUNS.items()}
    own |= {name: _named(old.get(name)) if name in ("optimizer", "schedule") else old.get(name) for name in _OPTIMIZING}
    if not isinstance(old["optimizer"], str):
        own["optimizer"]["has_own_rate"] = isinstance(old["optimizer"], list)
    intervals = {name: given.get(name, usual) for name, usual in _INTERVALS.items()}
    defaults = _left_out(given, _OPTIMIZING | _OF_RUNS | _INTERVALS) + data.get("carried", {}).get("defaults", [])
    defaults += [
        f"arch.{name}" for name, value in _PRESETS.get(arch["name"], {}).items() if arch.get(name, value) == value
    ]
    known = {*own, *_START, *_EXAMPLES, *_OTHER_KEYS.split(), "validation", "validation_tokens"}
    chooses = own["keep"] == "best" or own["patience"] or old.get("hooks")
    words = "first word rules" if "gptbert source" not in attempts[0]["versions"] else "one group"
    spec = own | {
        **{name: old.get(name) for name in (*_START, "steps", "batch_size", "seq_len", "freeze_layers")},
        "arch": arch,
        "parent": None,
        "task": task,
        "data": data,
        "cooldown": 0.2,
        "cooldown_shape": "linear",
        "validate_every": intervals["validate_every"] if chooses else None,
        "validate": UNKNOWN if old.get("validate") else None,
        "program": UNKNOWN if '"source"' in json.dumps(old) or not isinstance(old["optimizer"], str) else None,
        "hooks": UNKNOWN if old.get("hooks") else {},
        "record": {name: _recorded(value) for name, value in old.items() if name not in known},
        "preset": arch["name"],
        "source": None,
        "defaults": sorted({*defaults, "cooldown", "cooldown_shape"}),
        "intervals": intervals,
        "rules": {
            "holds_out_files": not is_early,
            "tokenised_by": words if is_early else None,
            "validates_on_training_loss": is_pretraining,
            "muon_matrices": r"^backbone/.*kernel$" if old["optimizer"] == "muon" else None,
        },
        "versions": {"gptbert source": None},
    }
    # A user's objects were recorded with their attributes, which may hold secrets.
    settings = [{name: _setting(name, each) for name, each in (one.get("settings") or {}).items()} for one in attempts]
    return {
        "configuration": spec,
        "attempts": [one | {"settings": new} for one, new in zip(attempts, settings, strict=True)],
    }


def _setting(name: str, value: Any) -> Any:
    if name in ("optimizer", "schedule", "segmenter"):
        return value and _named(value)
    return without_fingerprints(value) if name in ("arch", "task", "objective") else value


def _named(value: Any) -> Any:
    return value if isinstance(value, str) else {"code": "your own"}


def _recorded(value: Any) -> Any:
    return UNKNOWN if '"code"' in json.dumps(value) else public_or_hashed(value)


def _left_out(given: Json, usual: Json) -> list[str]:
    return [name for name, value in usual.items() if given.get(name) in (None, value)]


def _task(old: Json, arch: Json) -> Json:
    task = without_fingerprints(old)
    if not task["code"].startswith("gptbert."):  # a tuple is recorded as it is now, but a list by its hash
        task = {name: UNKNOWN if isinstance(each, list) and name != "labels" else each for name, each in task.items()}
    if "sentence_task" in task and arch["attention"] != "bidirectional":
        task["one_way"] = True
    return task


def _data(old: Json, given: Json, history: list[Any], is_early: bool, arch: Json, commits: Json) -> Json:
    shape = {name: old[name] for name in ("batch_size", "seq_len")}
    if "ramp" not in old and "train" not in old:
        if isinstance(old["data"], dict):  # a user's own
            return shape | {"code": old["data"]["code"], "samples": UNKNOWN}
        parts = {}
        for name, size, length, made_with, own in old["data"]:
            part = own | made_with | {"batch_size": size, "seq_len": length}
            parts[name] = _data(part, {}, [[0, size, own.get("ramp")]], is_early, arch, commits)
        return shape | {"order": list(parts), "parts": parts, "samples": UNKNOWN}

    # A trainer could record its own starting model in place of the data set's.
    record = shape | {name: old.get(name) or UNKNOWN for name in _START[:1]} | dict.fromkeys(_START[1:], UNKNOWN)
    record |= {"seed": old["seed"], "task": (task := _task(old["task"], arch))}
    asked = given.get("objective" if "ramp" in old else "task") or {}
    fitted = {name: each for name, each in task.items() if name != "max_new_tokens"}  # that is set after the encoding
    fitted = {"special_tokens": False} | fitted if is_early and "template" in task else fitted
    record["task"] = task | {name: fitted[name] for name in fitted.keys() & {"special_tokens"}}
    left = [f"task.{name}" for name in task_with_added(fitted) if asked.get(name) is None and task.get(name) != UNKNOWN]
    carried: Json = {"task": fitted, "commits": commits}
    if "train" in old:
        record |= {name: old.get(name) for name in (*_EXAMPLES, *{"word_vectors"} & old.keys())}
        given = given | {"by_length": None} if is_early and record["by_length"] else given  # it was the default
        settings = {name: record[name] for name in _OF_EXAMPLES}
        carried |= {"settings": settings, "defaults": _left_out(given, _OF_EXAMPLES) + left}
        return record | {"carried": carried | {"sizes": [each[:2] for each in history]}}

    record |= {name: old[name] for name in ("steps", "validation", "validation_tokens", "ramp")}
    settings = {name: given.get(name, usual) for name, usual in _OF_CORPORA.items() if "data" in given}
    settings |= {name: record[name] for name in (*shape, "seed", "steps", "validation_tokens")}
    if "data" in given and settings["holdout"] is None and settings["validation"] is None:
        settings["holdout"] = 0.02
    weights: dict[str, float] = {}
    for source in old["data"]:
        name = f"{source['fingerprint']}, {source['tokens']} tokens, length {old['seq_len']}"
        weights[name + "'" * sum(each.startswith(name) for each in weights)] = source["weight"]
    # Every step drew from the sources as if they had always had their last weights, seed and length.
    phase = {"seed": old["seed"], "weights": weights, "length": old["seq_len"]}
    phases = [
        phase | {"step": step, "batch_size": size, "ramp_steps": ramp[0], "ramp_from": ramp[1] or 1}
        for step, size, ramp in history
    ]
    defaults = _left_out(given, _OF_CORPORA) + left + ["objective"] * (not asked and "data" in given)
    carried |= {"settings": settings, "defaults": defaults, "positions": {}, "phases": phases}
    return record | {"sources": old["data"], "samples": UNKNOWN, "carried": carried}


STEPS: dict[int, Callable[[Json], Json]] = {3: _as_spec}
