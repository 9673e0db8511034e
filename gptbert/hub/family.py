"""The table that describes one `model_type` of transformers. Loading and exporting read it in opposite directions."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gptbert.errors import require
from gptbert.nn.config import Config

Options = dict[str, Any]  # as in a config.json


class Coded(NamedTuple):
    """An option whose value is not simply that of its field."""

    field: str
    read: Callable[[Any, Options], Any]  # from its value, and all the options
    write: Callable[[Config], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """Modules are listed as ours: theirs. `~` is the `prefix` of their backbone, and `#` a layer's number.

    Several of ours in one key, with spaces between them, lie side by side in one tensor of theirs.
    """

    name: str  # what the names of its classes begin with
    base: Config  # what an empty config.json means
    options: Mapping[str, str | Coded]  # our field for each of theirs. Options that share a field must agree.
    prefix: str
    modules: Mapping[str, str]
    layer: str  # what the modules of a block begin with
    block: Mapping[str, str]
    classes: Mapping[str, Mapping[str, str]]  # by the ending of its name: the modules, or the `~`, of that class alone

    defaults: Options = dataclasses.field(default_factory=dict)  # those that `base` cannot hold
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # newer spellings of options, which win
    fixed: Options = dataclasses.field(default_factory=dict)  # options of which we compute only this value
    unread: tuple[str, ...] = ()  # options that change nothing
    token_ids: Mapping[str, str] = dataclasses.field(default_factory=dict)  # more options for special tokens, by role
    unbiased: tuple[str, ...] = ()  # classes whose head has no bias
    by_head: bool = False  # a shared tensor holds the query, key and value of one head after another
    inputs_first: bool = False  # the blocks' matrices are [inputs, outputs], as ours are


def choice(field: str, values: Mapping[str, Any]) -> Coded:
    """Our value for each of theirs. The first that fits is written. If none does, export finds the field changed."""

    def read(value: Any, options: Options) -> Any:
        require(value in list(values), f"the {field} {value} is not supported.")
        return values[value]

    def write(config: Config) -> str:
        return next((theirs for theirs, ours in values.items() if ours == getattr(config, field)), next(iter(values)))

    return Coded(field, read, write)


ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], "gelu-tanh"),
    "relu": "relu",
}
ACTIVATION = choice("activation", ACTIVATIONS)
SHARED: dict[str, str | Coded] = {
    "vocab_size": "vocab_size",
    "tie_word_embeddings": "tied_output",
    "initializer_range": "init_std",
}
SIZES: dict[str, str | Coded] = SHARED | {
    "max_position_embeddings": "context",
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "mlp_width",
}
