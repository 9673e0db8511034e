"""Pretrain and fine-tune GPT and BERT in JAX. Names load on first use, so importing the package is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gptbert import glue, nn, prompting
    from gptbert.data.tokens.order import Windows
    from gptbert.devices.connecting import connect
    from gptbert.errors import DivergedError, Interrupted, UsageError
    from gptbert.evaluation.evaluating import evaluate
    from gptbert.evaluation.settings import Evaluate, Evaluation
    from gptbert.model import Model, load
    from gptbert.nn.config import Config
    from gptbert.nn.network import count_parameters
    from gptbert.presets import preset
    from gptbert.study.reporting import report
    from gptbert.study.sweeping import sweep
    from gptbert.study.table import Table
    from gptbert.tasks.objectives.causal import Causal
    from gptbert.tasks.supervised.choice import Choice
    from gptbert.tasks.supervised.classify import Classify
    from gptbert.tasks.supervised.complete import Complete
    from gptbert.tasks.objectives.masked import Masked
    from gptbert.tasks.base import Auxiliary, Layout, Objective, Term
    from gptbert.tasks.supervised.regress import Regress
    from gptbert.tasks.supervised.span import Span
    from gptbert.tasks.supervised.tag import Tag
    from gptbert.baselines.translate import Translate
    from gptbert.baselines.two_way import TwoWay
    from gptbert.text.loading import load_tokenizer
    from gptbert.text.tokenizer import Tokenizer
    from gptbert.recipes.corpora import train_tokenizer
    from gptbert.recipes.finetuning import finetune
    from gptbert.train.job import Result
    from gptbert.recipes.planning import Plan, plan
    from gptbert.recipes.pretraining import inspect, prepare, pretrain
    from gptbert.train.settings import Finetune, Pretrain

_HOMES = {
    "data.tokens.order": ["Windows"],
    "devices.connecting": ["connect"],
    "errors": ["DivergedError", "Interrupted", "UsageError"],
    "evaluation.evaluating": ["evaluate"],
    "evaluation.settings": ["Evaluate", "Evaluation"],
    "model": ["Model", "load"],
    "nn.config": ["Config"],
    "nn.network": ["count_parameters"],
    "presets": ["preset"],
    "study.reporting": ["report"],
    "study.sweeping": ["sweep"],
    "study.table": ["Table"],
    "tasks.objectives.causal": ["Causal"],
    "tasks.supervised.choice": ["Choice"],
    "tasks.supervised.classify": ["Classify"],
    "tasks.supervised.complete": ["Complete"],
    "tasks.objectives.masked": ["Masked"],
    "tasks.base": ["Auxiliary", "Layout", "Objective", "Term"],
    "tasks.supervised.regress": ["Regress"],
    "tasks.supervised.span": ["Span"],
    "tasks.supervised.tag": ["Tag"],
    "baselines.translate": ["Translate"],
    "baselines.two_way": ["TwoWay"],
    "text.loading": ["load_tokenizer"],
    "text.tokenizer": ["Tokenizer"],
    "recipes.corpora": ["train_tokenizer"],
    "recipes.finetuning": ["finetune"],
    "train.job": ["Result"],
    "recipes.planning": ["Plan", "plan"],
    "recipes.pretraining": ["inspect", "prepare", "pretrain"],
    "train.settings": ["Finetune", "Pretrain"],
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
