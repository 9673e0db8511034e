"""Converting between transformers' config.json and our configuration."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from gptbert.errors import UsageError, require
from gptbert.hub.options import check_options
from gptbert.nn.config import Config
from gptbert.presets import preset


class Family(NamedTuple):
    classes: str  # what the names of its classes begin with
    prefix: str  # of its backbone's tensors
    base: Config
    options: dict[str, str]  # our field for each of theirs


_GPT_OPTIONS = {
    "n_positions": "context",
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "layer_norm_epsilon": "norm_eps",
    "resid_pdrop": "dropout",
    "attn_pdrop": "attention_dropout",
}
_BERT_OPTIONS = {
    "max_position_embeddings": "context",
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "mlp_width",
    "type_vocab_size": "segments",
    "layer_norm_eps": "norm_eps",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_DISTILBERT_OPTIONS = {
    "max_position_embeddings": "context",
    "n_layers": "layers",
    "dim": "width",
    "n_heads": "heads",
    "hidden_dim": "mlp_width",
    "activation": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
}
_SHARED_OPTIONS = {"vocab_size": "vocab_size", "tie_word_embeddings": "tied_output", "initializer_range": "init_std"}
_ROBERTA = preset("bert-base", vocab_size=50265, mlp_width=3072, pair_separators=2)
FAMILIES = {
    "gpt2": Family(
        "GPT2",
        "transformer",
        preset("gpt2-small"),
        _GPT_OPTIONS | {"n_inner": "mlp_width", "activation_function": "activation"},
    ),
    "openai-gpt": Family("OpenAIGPT", "transformer", preset("gpt1"), _GPT_OPTIONS),
    "bert": Family("Bert", "bert", preset("bert-base", mlp_width=3072), _BERT_OPTIONS),
    "roberta": Family("Roberta", "roberta", _ROBERTA, _BERT_OPTIONS),
    "xlm-roberta": Family("XLMRoberta", "roberta", _ROBERTA, _BERT_OPTIONS),
    "camembert": Family("Camembert", "roberta", _ROBERTA, _BERT_OPTIONS),
    "distilbert": Family(
        "DistilBert",
        "distilbert",
        preset("bert-base", layers=6, mlp_width=3072, segments=0, pooler_activation="relu"),
        _DISTILBERT_OPTIONS,
    ),
}

_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"], "gelu-tanh"),
    "relu": "relu",
}
_NOT_MATHS = (
    "name",
    "origin",
    "bias",
    "init_truncated",
    "init_depth_scaled",
    "init_positions",
    "rope_base",
    "mlp_width",
)


def model_type_of(source: dict[str, Any], name: str) -> str:
    """Older uploads have no model_type. It then follows from their class, or else from the names of their options."""
    kind, architectures = source.get("model_type"), source.get("architectures")
    if kind is None and architectures and isinstance(architectures, list):
        begins = re.match(r"(?:Flax|TF)?(\w*?)(?:For|LMHead|Model|$)", str(architectures[0]))
        kind = next((each for each, family in FAMILIES.items() if begins and family.classes == begins[1]), None)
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


def read_config(source: dict[str, Any], name: str, ignore: Collection[str] = ()) -> Config:
    family = FAMILIES[model_type_of(source, name)]
    options = family.options | _SHARED_OPTIONS
    check_options(source, options, ignore, name)
    fields = {ours: source[theirs] for theirs, ours in options.items() if theirs in source}
    if "activation" in fields:
        require(
            fields["activation"] in list(_ACTIVATIONS),
            f"{name} uses the activation {fields['activation']}, which is not supported.",
        )
        fields["activation"] = _ACTIVATIONS[fields["activation"]]
    try:
        config = dataclasses.replace(family.base, name="released", origin="released", **fields)
        if family.prefix == "roberta":  # it numbers real tokens from its padding id + 1
            offset = source.get("pad_token_id", 1) + 1
            config = dataclasses.replace(config, position_offset=offset, context=config.context - offset)
    except (UsageError, TypeError) as error:
        raise UsageError(f"The config.json of {name} is not valid: {error}") from error
    return config


def write_config(config: Config) -> dict[str, Any]:
    """Refuses any field that would have another value after reading the config.json back."""
    kind = "roberta" if config.position_offset else "bert" if config.segments else "distilbert"
    if config.family == "gpt":
        kind = "gpt2" if config.norm_position == "pre" else "openai-gpt"
    values = vars(config) | {
        "mlp_width": config.inner_width,
        "context": config.context + config.position_offset,
        "activation": config.activation if config.activation in ("gelu", "relu") else "gelu_new",
    }
    written = {"model_type": kind} | {
        theirs: values[ours] for theirs, ours in (FAMILIES[kind].options | _SHARED_OPTIONS).items()
    }
    written |= {"embd_pdrop": config.dropout} if config.family == "gpt" else {}
    written |= {"pad_token_id": config.position_offset - 1} if kind == "roberta" else {}
    read = read_config(written, "The model")
    lost = [
        f"{field}={getattr(value, '__name__', value)}"
        for field, value in vars(config).items()
        if field not in _NOT_MATHS and not field.startswith("pooler") and value != getattr(read, field)
    ] + [f"mlp_width={config.inner_width}"] * (config.inner_width != read.inner_width)
    require(
        not lost, f"transformers' {FAMILIES[kind].classes} cannot express {', '.join(lost)}; use Model.save instead."
    )
    return written
