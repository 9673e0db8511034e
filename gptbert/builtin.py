"""The built-in objectives and tasks, under their names on the command line."""

from gptbert.baselines.recurrent import CoVe, ELMo
from gptbert.baselines.translate import Translate
from gptbert.baselines.two_way import TwoWay
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.tasks.base import Objective
from gptbert.tasks.objectives.causal import Causal
from gptbert.tasks.objectives.masked import Masked
from gptbert.tasks.supervised.choice import Choice
from gptbert.tasks.supervised.classify import Classify
from gptbert.tasks.supervised.complete import Complete
from gptbert.tasks.supervised.multi_label import MultiLabel
from gptbert.tasks.supervised.regress import Regress
from gptbert.tasks.supervised.span import Span
from gptbert.tasks.supervised.tag import Tag

OBJECTIVES: dict[str, type] = {"causal": Causal, "masked": Masked, "two-way": TwoWay}
TASKS: dict[str, type] = {
    "classify": Classify,
    "multi-label": MultiLabel,
    "regress": Regress,
    "choice": Choice,
    "span": Span,
    "tag": Tag,
    "complete": Complete,
    "translate": Translate,
}


def usual_objective(config: Config) -> type[Objective]:
    require(
        config.backbone is not CoVe, "CoVe learns from parallel text; train it with finetune and the translate task."
    )
    if config.backbone is ELMo:
        return TwoWay
    return Masked if config.attention == "bidirectional" else Causal
