"""Converting between transformers' classes and our tasks."""

import dataclasses
import inspect
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from gptbert.errors import UsageError, require
from gptbert.hub.family import Family
from gptbert.nn.config import Config
from gptbert.nn.network import parameter_shapes
from gptbert.store.weights import Params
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
# The parts that each class needs in addition to the backbone, if the configuration has them.
PARTS = {
    "Model": set(),
    "LMHeadModel": {"transform", "lm"},
    "ForCausalLM": {"transform", "lm"},
    "ForMaskedLM": {"transform", "lm"},
    "ForPreTraining": {"lm", "pooler", "order"},
    "ForNextSentencePrediction": {"pooler", "order"},
    "ForSequenceClassification": {"transform", "pooler", "head"},
    "ForMultipleChoice": {"transform", "pooler", "head"},
    "ForQuestionAnswering": {"transform", "head"},
    "ForTokenClassification": {"transform", "head"},
}
_REMEDY = "Leave the head out (--no-head, or head=False) to export the rest."
_ACTIVATION_OPTIONS = ("sentence_transformers", "sbert_ce_default_activation_function")  # the second is older
_TORCH_ACTIVATIONS = {None: "linear.Identity", "sigmoid": "activation.Sigmoid", "tanh": "activation.Tanh"}


def read_ending(source: dict[str, Any], family: Family, name: str) -> str:
    architecture = str((source.get("architectures") or [f"{family.name}Model"])[0])
    ending, known = re.sub(f"^(Flax|TF)?{family.name}", "", architecture), ["Model", *family.classes]
    require(ending in known, f"{name} is a {architecture}; gptbert reads {', '.join(family.name + e for e in known)}.")
    return ending


def _declared_activation(source: dict[str, Any], general: dict[str, Any], outputs: int) -> str:
    """As a CrossEncoder of sentence-transformers chooses it. `general` is that library's own file of options."""
    newer, older = map(source.get, _ACTIVATION_OPTIONS)
    path = general.get("activation_fn") or (newer or {}).get("activation_fn") or older
    if path is None:
        return "sigmoid" if outputs == 1 and (newer or general) else "identity"
    return path.rpartition(".")[2].lower() if path.startswith("torch.") else path


def read_task(
    source: dict[str, Any], general: dict[str, Any], ending: str, name: str, ignore: Collection[str]
) -> TaskWithHead | None:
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
        if ending == _ENDINGS[Regress] and "activation_fn" not in ignore:
            activation = _declared_activation(source, general, len(labels))
            task = MultiLabel if task is Classify and activation == "sigmoid" else task
            fields |= {"activation": activation} if task is Regress and activation != "identity" else {}
            require(
                activation in ("identity", "sigmoid", {"Regress": "tanh", "Classify": "softmax"}.get(task.__name__)),
                f"the activation {activation} of its output is not supported. To leave it out, give "
                "--ignore-option activation_fn, or pass ignore=['activation_fn'] to load.",
            )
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


def pretraining_ending(model: ModelParts, family: Family) -> str:
    """Of the class with the most pretraining heads that the model has, or else of the bare backbone."""
    missing = (parameter_shapes(model.config).keys() - model.params.keys()) | ({"pooler"} - model.params.keys())
    return next((each for each in family.classes if "lm" in PARTS[each] and not PARTS[each] & missing), "Model")


def write_task(model: ModelParts, family: Family, theirs: Config) -> tuple[str, dict[str, Any], Params]:
    """The ending of the class's name, what config.json says of the head, and the parameters as that class has them."""
    task, config, kind = model.task, model.config, _predicts_as(model.task)
    if kind is None or not isinstance(task, TaskWithHead) or _ENDINGS[kind] not in family.classes:
        raise UsageError(f"transformers has no class for the head of {type(task).__name__} on {family.name}. {_REMEDY}")
    ending, pools = _ENDINGS[kind], not task.per_token
    poolers = [each.pooler and each.pooler_activation for each in (config, theirs)]
    fakes_pooler = pools and poolers == [False, "gelu"] and 2 * task.width <= config.width
    obstacles = {
        "a BiLSTM head, or one on other layers than the last": not task.is_plain(config),
        "a pair read in both orders": getattr(task, "both_orders", False),
        "tags on each word's last token": getattr(task, "piece", None) == "last",
        f"a head with pooler={config.pooler} and {config.pooler_activation}": pools
        and not (poolers[0] == poolers[1] or fakes_pooler),
        "a head with mean_pooled=True": pools and config.mean_pooled != theirs.mean_pooled,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UsageError(f"transformers' {family.name} cannot express {obstacle}. {_REMEDY}")
    linear = {"bias": np.zeros(task.width, np.float32)} | model.params["head"]["linear"]
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(kind)}
    labels = fields.pop("labels", None) or [f"LABEL_{index}" for index in range(task.width)]
    of_head: dict[str, Any] = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "gptbert": {"task": fields, "seq_len": model.seq_len},
    }
    if isinstance(task, MultiLabel):
        of_head["problem_type"] = "multi_label_classification"
    if isinstance(task, Regress):
        require(
            not task.activation or task.units == (0, 1),
            f"transformers cannot express a label_mean or label_scale after a {task.activation}. {_REMEDY}",
        )
        mean, scale = task.units
        linear = {"kernel": scale * linear["kernel"], "bias": scale * linear["bias"] + mean}
        del fields["label_mean"], fields["label_scale"], fields["activation"]  # the weights and options hold them
        path = f"torch.nn.modules.{_TORCH_ACTIVATIONS[task.activation]}"
        of_head |= dict(zip(_ACTIVATION_OPTIONS, [{"activation_fn": path}, path], strict=True))
        # Without this option, transformers' pipeline applies a sigmoid to a single output.
        of_head |= {} if task.activation == "sigmoid" else {"problem_type": "regression"}
    if ending in family.unbiased:
        require(
            not linear.pop("bias").any(),
            f"transformers' {family.name}{ending} cannot express the bias of this head, which comes from "
            "head_bias=True or from the labels' mean. For a regression without it, train "
            f"gptbert.Regress(label_mean=0, label_scale=...) with the labels' usual size. {_REMEDY}",
        )
    return ending, of_head, model.params | (_after_gelu(**linear) if fakes_pooler else {"head": {"linear": linear}})


def _after_gelu(kernel: np.ndarray, bias: np.ndarray) -> Params:
    """A linear head, for a class that has a dense layer and GELU before its own: GELU(z) - GELU(-z) is exactly z."""
    width, outputs = kernel.shape
    signs_DC = np.eye(width, outputs) - np.eye(width, outputs, -outputs)
    return {
        "pooler": {"kernel": kernel @ signs_DC.T, "bias": np.zeros(width)},
        "head": {"linear": {"kernel": signs_DC, "bias": bias}},
    }
