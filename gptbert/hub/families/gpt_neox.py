"""GPT-NeoX, which is also Pythia."""

from dataclasses import replace

from gptbert.hub.family import ACTIVATION, SIZES, Family
from gptbert.nn.config import Config

_BLOCK = Config(positions="rope", rope_fraction=0.25, parallel_block=True, activation="gelu", tied_output=False)
_BASE = replace(_BLOCK, vocab_size=50432, context=2048, layers=44, width=6144, heads=64, mlp_width=24576)

GPT_NEOX = Family(
    name="GPTNeoX",
    base=replace(_BASE, head_bias=False, dropout=0.0, attention_dropout=0.0),
    options={
        **SIZES,
        "hidden_act": ACTIVATION,
        "layer_norm_eps": "norm_eps",
        "use_parallel_residual": "parallel_block",
        "rotary_emb_base": "rope_base",
        "rotary_pct": "rope_fraction",
        "hidden_dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    aliases={"rope_parameters.rope_theta": "rotary_emb_base", "rope_parameters.partial_rotary_factor": "rotary_pct"},
    fixed={"attention_bias": True},
    unread=("rope_theta", "partial_rotary_factor", "is_decoder"),
    prefix="gpt_neox",
    modules={"tokens": "~embed_in", "backbone/final_norm": "~final_layer_norm", "lm": "embed_out"},
    layer="~layers.#",
    block={
        "attention/query attention/key attention/value": "attention.query_key_value",
        "attention/output": "attention.dense",
        "attention_norm": "input_layernorm",
        "mlp/up": "mlp.dense_h_to_4h",
        "mlp/down": "mlp.dense_4h_to_h",
        "mlp_norm": "post_attention_layernorm",
    },
    by_head=True,
    classes={
        "ForCausalLM": {},
        "ForSequenceClassification": {"head/linear": "score"},
        "ForTokenClassification": {"head/linear": "classifier"},
        "ForQuestionAnswering": {"head/linear": "qa_outputs"},
    },
    unbiased=("ForSequenceClassification",),
)
