"""Converting between transformers' config.json and our configuration."""

import contextlib
import dataclasses
import re
from collections.abc import Collection
from typing import Any

from gptbert.errors import UsageError, require
from gptbert.hub.families import FAMILIES
from gptbert.hub.family import Coded, Options
from gptbert.hub.options import checked_options
from gptbert.nn.config import Config
from gptbert.presets import RELEASED

# They matter only in training, or only to a head, which is checked where there is one.
_NOT_THE_BACKBONE = re.compile(r"name|recipe|init_\w+|\w*dropout|pooler\w*|mean_pooled|head_bias|masks_from_previous")


def model_type_of(source: Options, name: str) -> str:
    """Older uploads have no model_type. It then follows from their class, or else from the names of their options."""
    kind, architectures = source.get("model_type"), source.get("architectures")
    if kind is None and architectures and isinstance(architectures, list):
        begins = re.match(r"(?:Flax|TF)?(\w*?)(?:For|LMHead|Model|$)", str(architectures[0]))
        kind = next((each for each, family in FAMILIES.items() if begins and family.name == begins[1]), None)
    elif kind is None and "n_embd" in source:
        kind = "openai-gpt" if "afn" in source else "gpt2"
    elif kind is None and "hidden_dim" in source:
        kind = "distilbert"
    elif kind is None and source.get("type_vocab_size") == 2 and not source.get("pad_token_id"):
        kind = "bert"  # RoBERTa has the same options and tensors, but one segment, and 1 for padding
    require(kind, f"The config.json of {name} has no model_type; add one of {', '.join(FAMILIES)} to a copy.")
    require(kind in list(FAMILIES), f"{name} has the model_type {kind}; gptbert reads {', '.join(FAMILIES)}.")
    return str(kind)


def has_other_output_layer(config: Config) -> bool:
    """RoBERTa's language-model head always uses GELU, whereas ours uses the activation of the blocks."""
    return bool(config.position_offset) and config.activation == "relu"


def read_config(source: Options, name: str, ignore: Collection[str] = ()) -> Config:
    family = FAMILIES[model_type_of(source, name)]
    defaults = {
        theirs: ours.write(family.base) if isinstance(ours, Coded) else getattr(family.base, ours)
        for theirs, ours in family.options.items()
    }
    options = defaults | family.defaults | checked_options(source, family, ignore, name)
    fields: dict[str, Any] = {}
    first: dict[str, str] = {}  # the option that gave each field
    try:
        for theirs, ours in family.options.items():
            value = options[theirs]
            field, value = (ours.field, ours.read(value, options)) if isinstance(ours, Coded) else (ours, value)
            other = first.setdefault(field, theirs)
            require(fields.setdefault(field, value) == value, f"{theirs} must be the same as {other}.")
        config = dataclasses.replace(family.base, name="released", recipe=RELEASED, **fields)
    except (UsageError, TypeError) as error:
        raise UsageError(f"The config.json of {name} is not valid for gptbert: {error}") from error
    types = ["sliding_attention" if config.layer(i).window else "full_attention" for i in range(config.layers)]
    require(options.get("layer_types") in (None, types), f"{name} has a pattern of layer_types that is not supported.")
    return config


def write_config(config: Config) -> Options:
    """For the first family in which no field would have another value after reading the config.json back."""
    values, lost = _computed(config), {}
    explicit = dataclasses.replace(config, activation=values["activation"], gated=config.is_gated)
    for kind, family in FAMILIES.items():
        written = {"model_type": kind} | {
            theirs: ours.write(explicit) if isinstance(ours, Coded) else values[ours]
            for theirs, ours in family.options.items()
        }
        with contextlib.suppress(UsageError):  # the family's own sizes do not go with this model's
            read = _computed(read_config(written, "The model"))
            read["bias"] &= config.bias  # missing biases are written as zeros
            differing = [field for field, value in values.items() if value != read.get(field)]
            if not (fields := [field for field in differing if not _NOT_THE_BACKBONE.fullmatch(field)]):
                return written
            lost[family.name] = fields
    shown = values | {field: getattr(each, "__name__", each) for field, each in vars(config).items() if each}
    reasons = [
        f"{name} cannot express {', '.join(f'{field}={shown[field]}' for field in fields)}"
        for name, fields in lost.items()
        if len(fields) == min(map(len, lost.values()))
    ]
    raise UsageError(
        f"No class of transformers computes this model: {'; '.join(reasons[:2])}. "
        "So it cannot be exported, and only gptbert can load it."
    )


def _computed(config: Config) -> dict[str, Any]:
    """The fields, with one spelling for each meaning."""
    values = vars(config) | {
        "kv_heads": config.key_heads,
        "head_width": config.head_size,
        "mlp_width": config.inner_width,
        "activation": "silu" if config.activation == "swiglu" else config.activation,
        "gated": config.is_gated,
        "global_every": min(config.global_every, config.layers) if config.window else None,
        "local_rope_base": (config.window and config.local_rope_base) or config.rope_base,
    }
    unused = {"rope_base": 10_000.0, "local_rope_base": 10_000.0, "rope_fraction": 1.0}
    return values if config.positions == "rope" else values | unused
