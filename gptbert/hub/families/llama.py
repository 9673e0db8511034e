"""Llama, and two families with its block: Qwen3 adds QK-norm, and EuroBERT is bidirectional."""

from dataclasses import replace

from gptbert.errors import require
from gptbert.hub.family import ACTIVATIONS, SIZES, Coded, Family, Options, choice
from gptbert.nn.config import Config

_BLOCK = Config(positions="rope", norm="rms", norm_eps=1e-6, activation="silu", gated=True, bias=False)
_BASE = replace(_BLOCK, tied_output=False, head_bias=False, dropout=0.0, attention_dropout=0.0)
_OPTIONS: dict[str, str | Coded] = SIZES | {
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_width",
    "hidden_act": choice("activation", {"silu": "silu", "swish": "silu", **ACTIVATIONS}),
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_base",
    "attention_dropout": "attention_dropout",
}

LLAMA = Family(
    name="Llama",
    base=replace(_BASE, vocab_size=32000, context=2048, layers=32, width=4096, heads=32, mlp_width=11008),
    options=_OPTIONS | {"attention_bias": "bias", "mlp_bias": "bias"},
    aliases={"rope_parameters.rope_theta": "rope_theta"},
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1, "rope_parameters.partial_rotary_factor": 1},
    unread=("is_llama_config", "pretraining_tp"),
    prefix="model",
    modules={"tokens": "~embed_tokens", "backbone/final_norm": "~norm", "lm": "lm_head"},
    layer="~layers.#",
    block={
        **{f"attention/{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
        "attention_norm": "input_layernorm",
        **{f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        "mlp_norm": "post_attention_layernorm",
    },
    classes={
        "ForCausalLM": {},
        "ForSequenceClassification": {"head/linear": "score"},
        "ForTokenClassification": {"head/linear": "score"},
        "ForQuestionAnswering": {"head/linear": "qa_outputs", "~": "transformer"},
    },
    unbiased=("ForSequenceClassification",),
)
QWEN3 = replace(
    LLAMA,
    name="Qwen3",
    base=replace(
        LLAMA.base, vocab_size=151936, context=32768, mlp_width=22016, kv_heads=32, head_width=128, qk_norm=True
    ),
    options=_OPTIONS,
    fixed=LLAMA.fixed | {"attention_bias": False, "use_sliding_window": False},
    unread=("sliding_window", "max_window_layers", "mlp_bias"),
    block={**LLAMA.block, "attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"},
)


def _is_mean(pooling: str, options: Options) -> bool:
    """`late` is the mean of the logits at each token. Only a classifier reads this option."""
    known = ("bos", "mean", *["late"] * ("SequenceClassification" not in str(options.get("architectures"))))
    require(pooling in known, f"the classifier_pooling {pooling} is not supported.")
    return pooling != "bos"


_ENCODER = replace(_BASE, family="bert", attention="bidirectional", norm_eps=1e-5, head_bias=True)
EUROBERT = replace(
    LLAMA,
    name="EuroBert",
    base=replace(_ENCODER, vocab_size=128256, context=8192, mlp_width=3072, pooler=True, pooler_activation="gelu"),
    options=_OPTIONS
    | {"classifier_pooling": Coded("mean_pooled", _is_mean, lambda config: "mean" if config.mean_pooled else "bos")},
    defaults={"classifier_pooling": "late"},
    fixed=LLAMA.fixed | {"attention_bias": False, "mlp_bias": False},
    unread=("pretraining_tp", "auto_map", "clf_pooling", "bos_token", "eos_token", "pad_token", "mask_token"),
    token_ids={"mask_token_id": "mask"},
    classes={
        "ForMaskedLM": {},
        "ForSequenceClassification": {"pooler": "dense", "head/linear": "classifier"},
        "ForTokenClassification": {"head/linear": "classifier"},
    },
    unbiased=(),
)
