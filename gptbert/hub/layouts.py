"""How transformers' GPT-1, GPT-2 and BERT map onto our configuration and parameter names."""

import re
from typing import Any

import numpy as np

from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.nn.presets import preset
from gptbert.store.weights import Params, unflatten

_GELUS = {"gelu": "gelu", "gelu_new": "gelu-tanh", "gelu_pytorch_tanh": "gelu-tanh"}
# Options that change the maths, with the only value that we compute.
_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
}


def read_config(source: dict[str, Any], name: str) -> Config:
    kind = source.get("model_type")
    require(kind in ("gpt2", "openai-gpt", "bert"), f"{name} is a {kind} model; gptbert reads GPT-1, GPT-2 and BERT.")
    for option, value in _FIXED.items():
        require(
            source.get(option, value) == value, f"{name} sets {option} to {source.get(option)}, which is not supported."
        )
    activation = source.get({"gpt2": "activation_function", "openai-gpt": "afn", "bert": "hidden_act"}[str(kind)])
    if kind == "openai-gpt" and activation == "gelu":  # that class means the tanh form by it
        activation = "gelu_new"
    require(activation in _GELUS, f"{name} uses the activation {activation}, which is not supported.")
    shared = {
        "name": "released",
        "vocab_size": source["vocab_size"],
        "activation": _GELUS[str(activation)],
        "tied_output": source.get("tie_word_embeddings", True),
        "init_std": source.get("initializer_range", 0.02),
    }
    if kind == "bert":
        return preset(
            "bert-base",
            context=source["max_position_embeddings"],
            layers=source["num_hidden_layers"],
            width=source["hidden_size"],
            heads=source["num_attention_heads"],
            mlp_width=source["intermediate_size"],
            segments=source["type_vocab_size"],
            norm_eps=source.get("layer_norm_eps", 1e-12),
            dropout=source["hidden_dropout_prob"],
            attention_dropout=source["attention_probs_dropout_prob"],
            **shared,
        )
    return preset(
        "gpt2-small" if kind == "gpt2" else "gpt1",
        context=source["n_positions"],
        layers=source["n_layer"],
        width=source["n_embd"],
        heads=source["n_head"],
        mlp_width=source.get("n_inner"),
        norm_eps=source["layer_norm_epsilon"],
        dropout=source["resid_pdrop"],
        attention_dropout=source["attn_pdrop"],
        **shared,
    )


# Their modules and ours; a number in one carries over to the other.
_MODULES = {
    "gpt": {
        r"wte|tokens_embed": "tokens",
        r"wpe|positions_embed": "backbone/positions",
        r"h\.(\d+)\.ln_1": r"backbone/layer_\1/attention_norm",
        r"h\.(\d+)\.attn\.c_attn": r"backbone/layer_\1/attention/qkv",
        r"h\.(\d+)\.attn\.c_proj": r"backbone/layer_\1/attention/output",
        r"h\.(\d+)\.ln_2": r"backbone/layer_\1/mlp_norm",
        r"h\.(\d+)\.mlp\.c_fc": r"backbone/layer_\1/mlp/up",
        r"h\.(\d+)\.mlp\.c_proj": r"backbone/layer_\1/mlp/down",
        r"ln_f": "backbone/final_norm",
        r"lm_head": "lm",
    },
    "bert": {
        r"embeddings\.word_embeddings": "tokens",
        r"embeddings\.position_embeddings": "backbone/positions",
        r"embeddings\.token_type_embeddings": "backbone/segments",
        r"embeddings\.LayerNorm": "backbone/embedding_norm",
        r"encoder\.layer\.(\d+)\.attention\.self\.(query|key|value)": r"backbone/layer_\1/attention/\2",
        r"encoder\.layer\.(\d+)\.attention\.output\.dense": r"backbone/layer_\1/attention/output",
        r"encoder\.layer\.(\d+)\.attention\.output\.LayerNorm": r"backbone/layer_\1/attention_norm",
        r"encoder\.layer\.(\d+)\.intermediate\.dense": r"backbone/layer_\1/mlp/up",
        r"encoder\.layer\.(\d+)\.output\.dense": r"backbone/layer_\1/mlp/down",
        r"encoder\.layer\.(\d+)\.output\.LayerNorm": r"backbone/layer_\1/mlp_norm",
        r"pooler\.dense": "pooler",
        r"cls\.predictions\.transform\.dense": "lm/transform",
        r"cls\.predictions\.transform\.LayerNorm": "lm/norm",
        r"cls\.predictions(\.decoder)?": "lm",
        r"cls\.seq_relationship": "order",
    },
}
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|position_ids$")


def read_params(tensors: dict[str, np.ndarray], config: Config) -> tuple[Params, list[str]]:
    """Our parameters, and the names of the tensors that have no place among them."""
    flat, unused = {}, []
    for name, tensor in tensors.items():
        if _BUFFERS.search(name):
            continue
        module, _, kind = name.removeprefix("transformer.").removeprefix("bert.").rpartition(".")
        matches = (
            match.expand(ours)
            for theirs, ours in _MODULES[config.family].items()
            if (match := re.fullmatch(theirs, module))
        )
        if (ours := next(matches, None)) is None:
            unused.append(name)
            continue
        leaf, tensor = "bias", tensor.astype(np.float32, copy=False)
        if kind not in ("bias", "beta"):
            tables = {"tokens": "embedding", "positions": "embedding", "segments": "embedding", "lm": "table"}
            leaf = "scale" if ours.endswith("norm") else tables.get(ours.split("/")[-1], "kernel")
        if leaf == "kernel" and config.family == "bert":  # GPT's layers store theirs as Flax does
            tensor = tensor.T
        if ours.endswith("qkv"):
            for part, third in zip(("query", "key", "value"), np.split(tensor, 3, axis=-1), strict=True):
                flat[f"{ours.removesuffix('qkv')}{part}/{leaf}"] = third
        elif leaf != "table" or not config.tied_output:
            flat[f"{ours}/{leaf}"] = tensor
    return unflatten(flat), unused
