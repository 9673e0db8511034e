"""Pretrain and fine-tune GPT and BERT in JAX. Names load on first use, so importing the package is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gptbert import glue, nn, prompting
    from gptbert.data.order import Windows
    from gptbert.devices.connecting import connect
    from gptbert.errors import DivergedError, Interrupted, UsageError
    from gptbert.evaluation.evaluating import evaluate
    from gptbert.evaluation.settings import Evaluate, Evaluation
    from gptbert.model import Model, load
    from gptbert.nn.config import Config
    from gptbert.nn.network import count_parameters
    from gptbert.nn.presets import preset
    from gptbert.study.reporting import report
    from gptbert.study.sweeping import sweep
    from gptbert.study.table import Table
    from gptbert.tasks.causal import Causal
    from gptbert.tasks.choice import Choice
    from gptbert.tasks.classify import Classify
    from gptbert.tasks.complete import Complete
    from gptbert.tasks.masked import Masked
    from gptbert.tasks.protocol import Auxiliary, Layout, Objective, Term
    from gptbert.tasks.regress import Regress
    from gptbert.tasks.span import Span
    from gptbert.tasks.tag import Tag
    from gptbert.tasks.translate import Translate
    from gptbert.tasks.two_way import TwoWay
    from gptbert.text.loading import load_tokenizer
    from gptbert.text.tokenizer import Tokenizer
    from gptbert.training.corpora import train_tokenizer
    from gptbert.training.finetuning import finetune
    from gptbert.training.job import Result
    from gptbert.training.planning import Plan, plan
    from gptbert.training.pretraining import inspect, prepare, pretrain
    from gptbert.training.settings import Finetune, Pretrain

_HOMES = {
    "data.order": ["Windows"],
    "devices.connecting": ["connect"],
    "errors": ["DivergedError", "Interrupted", "UsageError"],
    "evaluation.evaluating": ["evaluate"],
    "evaluation.settings": ["Evaluate", "Evaluation"],
    "model": ["Model", "load"],
    "nn.config": ["Config"],
    "nn.network": ["count_parameters"],
    "nn.presets": ["preset"],
    "study.reporting": ["report"],
    "study.sweeping": ["sweep"],
    "study.table": ["Table"],
    "tasks.causal": ["Causal"],
    "tasks.choice": ["Choice"],
    "tasks.classify": ["Classify"],
    "tasks.complete": ["Complete"],
    "tasks.masked": ["Masked"],
    "tasks.protocol": ["Auxiliary", "Layout", "Objective", "Term"],
    "tasks.regress": ["Regress"],
    "tasks.span": ["Span"],
    "tasks.tag": ["Tag"],
    "tasks.translate": ["Translate"],
    "tasks.two_way": ["TwoWay"],
    "text.loading": ["load_tokenizer"],
    "text.tokenizer": ["Tokenizer"],
    "training.corpora": ["train_tokenizer"],
    "training.finetuning": ["finetune"],
    "training.job": ["Result"],
    "training.planning": ["Plan", "plan"],
    "training.pretraining": ["inspect", "prepare", "pretrain"],
    "training.settings": ["Finetune", "Pretrain"],
}

__all__ = [
    "Auxiliary", "Causal", "Choice", "Classify", "Complete", "Config", "DivergedError", "Evaluate", "Evaluation", "Finetune",
    "Interrupted", "Layout", "Masked", "Model", "Objective", "Plan", "Pretrain", "Regress", "Result", "Span", "Table",
    "Tag", "Term", "Tokenizer", "Translate", "TwoWay", "UsageError", "Windows", "connect", "count_parameters",
    "evaluate", "finetune", "glue", "inspect", "load", "load_tokenizer", "nn", "plan", "prepare", "preset", "pretrain",
    "prompting", "report", "sweep", "train_tokenizer",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("glue", "nn", "prompting"):
        return importlib.import_module(f"gptbert.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gptbert.{module}"), name)
    raise AttributeError(f"module 'gptbert' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
