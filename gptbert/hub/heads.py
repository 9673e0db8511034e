"""Converting between transformers' classes and our tasks."""

import dataclasses
import inspect
import re
from typing import Any

from gptbert.errors import UsageError, require
from gptbert.hub.configs import FAMILIES, read_config
from gptbert.tasks.parts import ModelParts
from gptbert.tasks.supervised.choice import Choice
from gptbert.tasks.supervised.classify import Classify
from gptbert.tasks.supervised.multi_label import MultiLabel
from gptbert.tasks.supervised.regress import Regress
from gptbert.tasks.supervised.span import Span
from gptbert.tasks.supervised.tag import Tag
from gptbert.tasks.supervised.with_head import TaskWithHead

_ENDINGS: dict[type, str] = {
    Classify: "ForSequenceClassification",
    MultiLabel: "ForSequenceClassification",
    Regress: "ForSequenceClassification",
    Choice: "ForMultipleChoice",
    Span: "ForQuestionAnswering",
    Tag: "ForTokenClassification",
}
# The parts that each class needs in addition to the backbone.
PARTS = {
    "Model": set(),
    "LMHeadModel": {"lm"},
    "ForMaskedLM": {"lm"},
    "ForPreTraining": {"lm", "pooler", "order"},
    "ForNextSentencePrediction": {"pooler", "order"},
    "ForSequenceClassification": {"pooler", "head"},
    "ForMultipleChoice": {"pooler", "head"},
    "ForQuestionAnswering": {"head"},
    "ForTokenClassification": {"head"},
}


def read_ending(source: dict[str, Any], name: str) -> str:
    classes = FAMILIES[source["model_type"]].classes
    architecture = str((source.get("architectures") or [f"{classes}Model"])[0])
    ending = re.sub(f"^(Flax|TF)?{classes}", "", architecture)
    require(
        ending in PARTS, f"{name} is a {architecture}; gptbert reads {', '.join(classes + each for each in PARTS)}."
    )
    return ending


def read_task(source: dict[str, Any], ending: str, name: str) -> TaskWithHead | None:
    if "head" not in PARTS[ending]:
        return None
    problem = source.get("problem_type")
    try:
        names = source.get("id2label") or {
            str(i): f"LABEL_{i}" for i in range(source.get("num_labels", source.get("_num_labels", 2)))
        }
        labels = tuple(str(names[str(index)]) for index in range(len(names)))
        require(problem != "regression" or len(labels) == 1, "problem_type is regression with several outputs.")
        task = (
            Regress
            if len(labels) == 1 and ending == _ENDINGS[Regress]
            else next(t for t in _ENDINGS if _ENDINGS[t] == ending)
        )
        task = MultiLabel if problem == "multi_label_classification" and ending == _ENDINGS[MultiLabel] else task
        fields = dict(source.get("gptbert", {}).get("task", {}))
        if task in (Classify, MultiLabel, Tag):
            fields["labels"] = labels
        if task is Classify and len(labels) == 2:
            fields.setdefault("positive", labels[1])
        return task(**fields)
    except (UsageError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"The labels or the task in the config.json of {name} are not valid: {error}") from error


def _predicts_as(task: object) -> type | None:
    """The built-in task, if this is one or differs from one only in its loss."""
    for kind in (each for each in _ENDINGS if isinstance(task, each)):
        names = {name for name in dir(kind) if not name.startswith(("__", "_abc"))} - {
            "terms",
            "loss",
            "extra_columns",
            "couples_examples",
            "auxiliary_models",
        }
        names -= {field.name for field in dataclasses.fields(kind)}
        if all(inspect.getattr_static(type(task), name) is inspect.getattr_static(kind, name) for name in names):
            return kind
    return None


def write_task(model: ModelParts, written: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The ending of the class's name, and what config.json says of the head."""
    task, config = model.task, model.config
    if "head" not in model.params:
        has = set(model.params) if written["model_type"] == "bert" else {"lm"} & set(model.params)
        return (
            "LMHeadModel"
            if config.family == "gpt"
            else next(e for e in ("ForPreTraining", "ForMaskedLM", "Model") if PARTS[e] <= has)
        ), {}
    remedy = "Leave the head out (--no-head, or head=False) to export the rest."
    kind = _predicts_as(task)
    if kind is None or not isinstance(task, TaskWithHead):
        raise UsageError(f"transformers has no class for the head of {type(task).__name__}. {remedy}")
    ending, theirs = _ENDINGS[kind], read_config(written, "The model")
    obstacles = {
        "GPT-1's input format and head": config.family == "gpt"
        and {"start", "extract"} & set(model.tokenizer.specials),
        "a BiLSTM head, or one on other layers than the last": not task.is_plain(config),
        "a pair read in both orders": getattr(task, "both_orders", False),
        "tags on each word's last token": getattr(task, "piece", None) == "last",
        f"a head with pooler={config.pooler} and {config.pooler_activation}": not task.per_token
        and (config.pooler, config.pooler_activation) != (theirs.pooler, theirs.pooler_activation),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UsageError(f"transformers cannot express {obstacle}. {remedy}")
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(kind)}
    labels = fields.pop("labels", None) or [f"LABEL_{index}" for index in range(task.width)]
    return ending, {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        **({"problem_type": "regression"} if isinstance(task, Regress) else {}),
        **({"problem_type": "multi_label_classification"} if isinstance(task, MultiLabel) else {}),
        "gptbert": {"task": fields, "seq_len": model.seq_len},
    }
