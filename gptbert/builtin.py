"""The built-in objectives and tasks, under their names on the command line."""

from gptbert.tasks.objectives.causal import Causal
from gptbert.tasks.supervised.choice import Choice
from gptbert.tasks.supervised.classify import Classify
from gptbert.tasks.supervised.complete import Complete
from gptbert.tasks.objectives.masked import Masked
from gptbert.tasks.supervised.regress import Regress
from gptbert.tasks.supervised.span import Span
from gptbert.tasks.supervised.tag import Tag
from gptbert.baselines.translate import Translate
from gptbert.baselines.two_way import TwoWay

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
