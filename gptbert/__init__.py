"""Pretrain and fine-tune GPT and BERT in JAX. Names load on first use, so importing the package is quick."""

import importlib
from typing import TYPE_CHECKING, Any

from gptbert.settings import document_fields

__version__ = "0.2.0"

if TYPE_CHECKING:
    from gptbert import glue, nn, prompting
    from gptbert.baselines.translate import Translate
    from gptbert.baselines.two_way import TwoWay
    from gptbert.data.datasets.examples import Example
    from gptbert.data.tokens.order import Windows
    from gptbert.devices.connecting import connect
    from gptbert.errors import DivergedError, Interrupted, UsageError
    from gptbert.evaluation.evaluating import evaluate
    from gptbert.evaluation.settings import Evaluate, Evaluation
    from gptbert.model import Model, load
    from gptbert.nn.config import Config
    from gptbert.nn.network import count_parameters
    from gptbert.nn.terms import Term
    from gptbert.presets import preset
    from gptbert.recipes.corpora import train_tokenizer
    from gptbert.recipes.datasets import dataset, inspect
    from gptbert.recipes.finetuning import finetune
    from gptbert.recipes.planning import Plan, plan
    from gptbert.recipes.pretraining import prepare, pretrain
    from gptbert.runs.loggers import Logger, RunInfo
    from gptbert.runs.wandb_logger import Wandb
    from gptbert.selftest.checks import Check, check
    from gptbert.study.curves import evaluate_checkpoints
    from gptbert.study.reporting import report
    from gptbert.study.sweeping import sweep
    from gptbert.study.table import Table
    from gptbert.tasks.base import Auxiliary, Layout, Objective, Row, Supervised, Task
    from gptbert.tasks.objectives.causal import Causal
    from gptbert.tasks.objectives.masked import Masked
    from gptbert.tasks.supervised.choice import Choice
    from gptbert.tasks.supervised.classify import Classify
    from gptbert.tasks.supervised.complete import Complete
    from gptbert.tasks.supervised.multi_label import MultiLabel
    from gptbert.tasks.supervised.regress import Regress
    from gptbert.tasks.supervised.span import Span
    from gptbert.tasks.supervised.tag import Tag
    from gptbert.tasks.supervised.with_head import TaskWithHead
    from gptbert.text.loading import load_tokenizer
    from gptbert.text.tokenizer import Tokenizer
    from gptbert.train.dataset import Dataset, Mixture
    from gptbert.train.hooks import Hook
    from gptbert.train.result import Result
    from gptbert.train.settings import Finetune, Pretrain, Training
    from gptbert.train.trainer import Trainer

_HOMES = {
    "baselines.translate": ["Translate"],
    "baselines.two_way": ["TwoWay"],
    "data.datasets.examples": ["Example"],
    "data.tokens.order": ["Windows"],
    "devices.connecting": ["connect"],
    "errors": ["DivergedError", "Interrupted", "UsageError"],
    "evaluation.evaluating": ["evaluate"],
    "evaluation.settings": ["Evaluate", "Evaluation"],
    "model": ["Model", "load"],
    "nn.config": ["Config"],
    "nn.network": ["count_parameters"],
    "nn.terms": ["Term"],
    "presets": ["preset"],
    "recipes.corpora": ["train_tokenizer"],
    "recipes.datasets": ["dataset", "inspect"],
    "recipes.finetuning": ["finetune"],
    "recipes.planning": ["Plan", "plan"],
    "recipes.pretraining": ["prepare", "pretrain"],
    "runs.loggers": ["Logger", "RunInfo"],
    "runs.wandb_logger": ["Wandb"],
    "selftest.checks": ["Check", "check"],
    "study.curves": ["evaluate_checkpoints"],
    "study.reporting": ["report"],
    "study.sweeping": ["sweep"],
    "study.table": ["Table"],
    "tasks.base": ["Auxiliary", "Layout", "Objective", "Row", "Supervised", "Task"],
    "tasks.objectives.causal": ["Causal"],
    "tasks.objectives.masked": ["Masked"],
    "tasks.supervised.choice": ["Choice"],
    "tasks.supervised.classify": ["Classify"],
    "tasks.supervised.complete": ["Complete"],
    "tasks.supervised.multi_label": ["MultiLabel"],
    "tasks.supervised.regress": ["Regress"],
    "tasks.supervised.span": ["Span"],
    "tasks.supervised.tag": ["Tag"],
    "tasks.supervised.with_head": ["TaskWithHead"],
    "text.loading": ["load_tokenizer"],
    "text.tokenizer": ["Tokenizer"],
    "train.dataset": ["Dataset", "Mixture"],
    "train.hooks": ["Hook"],
    "train.result": ["Result"],
    "train.settings": ["Finetune", "Pretrain", "Training"],
    "train.trainer": ["Trainer"],
}

__all__ = [
    "Auxiliary", "Causal", "Check", "Choice", "Classify", "Complete", "Config", "Dataset", "DivergedError", "Evaluate",
    "Evaluation", "Example", "Finetune", "Hook", "Interrupted", "Layout", "Logger", "Masked", "Mixture", "Model",
    "MultiLabel", "Objective", "Plan", "Pretrain", "Regress", "Result", "Row", "RunInfo", "Span", "Supervised", "Table",
    "Tag", "Task", "TaskWithHead", "Term", "Tokenizer", "Trainer", "Training", "Translate", "TwoWay", "UsageError",
    "Wandb", "Windows", "check", "connect", "count_parameters", "dataset", "evaluate", "evaluate_checkpoints",
    "finetune", "glue", "inspect", "load", "load_tokenizer", "nn", "plan", "prepare", "preset", "pretrain", "prompting",
    "report", "sweep", "train_tokenizer",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("glue", "nn", "prompting"):
        return importlib.import_module(f"gptbert.{name}")
    for module, names in _HOMES.items():
        if name in names:
            document_fields(value := getattr(importlib.import_module(f"gptbert.{module}"), name))
            return value
    raise AttributeError(f"module 'gptbert' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
