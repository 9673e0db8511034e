"""The built-in objectives and tasks, under their names on the command line."""

from gptbert.tasks.causal import Causal
from gptbert.tasks.choice import Choice
from gptbert.tasks.classify import Classify
from gptbert.tasks.complete import Complete
from gptbert.tasks.masked import Masked
from gptbert.tasks.regress import Regress
from gptbert.tasks.span import Span
from gptbert.tasks.tag import Tag
from gptbert.tasks.translate import Translate
from gptbert.tasks.two_way import TwoWay

OBJECTIVES: dict[str, type] = {"causal": Causal, "masked": Masked, "two-way": TwoWay}
TASKS: dict[str, type] = {
    "classify": Classify,
    "regress": Regress,
    "choice": Choice,
    "span": Span,
    "tag": Tag,
    "complete": Complete,
    "translate": Translate,
}
