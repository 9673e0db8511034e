"""GPT-2 and GPT-1."""

from dataclasses import replace

from gptbert.hub.family import ACTIVATION, SHARED, Coded, Family
from gptbert.presets import preset

_OPTIONS: dict[str, str | Coded] = SHARED | {
    "n_positions": "context",
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "layer_norm_epsilon": "norm_eps",
    "resid_pdrop": "dropout",
    "embd_pdrop": Coded("dropout", lambda _, options: options["resid_pdrop"], lambda config: config.dropout),
    "attn_pdrop": "attention_dropout",
}

GPT2 = Family(
    name="GPT2",
    base=preset("gpt2-small"),
    options=_OPTIONS | {"n_inner": "mlp_width", "activation_function": ACTIVATION},
    prefix="transformer",
    modules={"tokens": "~wte", "backbone/positions": "~wpe", "backbone/final_norm": "~ln_f", "lm": "lm_head"},
    layer="~h.#",
    block={
        "attention/query attention/key attention/value": "attn.c_attn",
        "attention/output": "attn.c_proj",
        "attention_norm": "ln_1",
        "mlp/up": "mlp.c_fc",
        "mlp/down": "mlp.c_proj",
        "mlp_norm": "ln_2",
    },
    classes={
        "LMHeadModel": {},
        "ForSequenceClassification": {"head/linear": "score"},
        "ForTokenClassification": {"head/linear": "classifier"},
        "ForQuestionAnswering": {"head/linear": "qa_outputs"},
    },
    unbiased=("ForSequenceClassification",),
    inputs_first=True,
)
GPT1 = replace(
    GPT2,
    name="OpenAIGPT",
    base=preset("gpt1"),
    options=_OPTIONS,
    modules={"tokens": "~tokens_embed", "backbone/positions": "~positions_embed", "lm": "lm_head"},
    classes={"LMHeadModel": {}, "ForSequenceClassification": {"head/linear": "score"}},
)
