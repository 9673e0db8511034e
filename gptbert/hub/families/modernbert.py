"""ModernBERT, and the same block as a decoder. Ettin's models are of these two families."""

from dataclasses import replace

from gptbert.hub.family import ACTIVATION, SIZES, Coded, Family, Options, choice
from gptbert.presets import preset

_LONG = {"context": 8192, "rope_base": 160_000.0, "local_rope_base": 10_000.0}


def _period(options: Options) -> int:
    """1 if all the layers are global. A list of the layers' types wins over the number."""
    if types := options.get("layer_types"):
        return [*types, "full_attention"].index("full_attention", 1)
    return options["global_attn_every_n_layers"] if options["num_hidden_layers"] > 1 else 1


def _window(extra: int) -> Coded:
    """`local_attention` is twice the reach. The encoder's reach leaves out the query's own position."""

    def read(size: int, options: Options) -> int | None:
        return None if _period(options) == 1 else (options.get("sliding_window") or size // 2) + extra

    return Coded("window", read, lambda config: 2 * (config.window - extra) if config.window else 128)


_OPTIONS: dict[str, str | Coded] = SIZES | {
    "hidden_activation": ACTIVATION,
    "classifier_activation": ACTIVATION,
    "norm_eps": "norm_eps",
    **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], "bias"),
    "decoder_bias": "output_bias",
    "global_rope_theta": "rope_base",
    "local_rope_theta": "local_rope_base",
    "global_attn_every_n_layers": Coded(
        "global_every",
        lambda _, options: max(2, _period(options)),
        lambda config: config.global_every if config.window else 1,
    ),
    "embedding_dropout": "dropout",
    "attention_dropout": "attention_dropout",
}
_UNREAD = """sliding_window layer_norm_eps position_embedding_type classifier_pooling initializer_cutoff_factor
deterministic_flash_attn reference_compile repad_logits_with_grad sparse_prediction sparse_pred_ignore_index
masked_prediction""".split()  # noqa: SIM905
_BLOCK = {
    "attention/output": "attn.Wo",
    "attention_norm": "attn_norm",
    "mlp/gate mlp/up": "mlp.Wi",
    "mlp/down": "mlp.Wo",
    "mlp_norm": "mlp_norm",
}
_HEADS = ["ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification", "ForQuestionAnswering"]

ENCODER = Family(
    name="ModernBert",
    base=preset("ettin-encoder-150m", **_LONG, mean_pooled=False),
    options={
        **_OPTIONS,
        "local_attention": _window(1),
        "classifier_pooling": choice("mean_pooled", {"cls": False, "mean": True}),
    },
    aliases={
        "rope_parameters.full_attention.rope_theta": "global_rope_theta",
        "rope_parameters.sliding_attention.rope_theta": "local_rope_theta",
    },
    fixed={"causal_mask": False},
    unread=tuple(_UNREAD),
    token_ids={"cls_token_id": "cls", "sep_token_id": "end"},
    prefix="model",
    modules={
        "tokens": "~embeddings.tok_embeddings",
        "backbone/embedding_norm": "~embeddings.norm",
        "backbone/final_norm": "~final_norm",
        "transform/dense": "head.dense",
        "transform/norm": "head.norm",
        "lm": "decoder",
    },
    layer="~layers.#",
    block=_BLOCK | {"attention/query attention/key attention/value": "attn.Wqkv"},
    classes={"ForMaskedLM": {}} | {ending: {"head/linear": "classifier"} for ending in _HEADS},
)
DECODER = replace(
    ENCODER,
    name="ModernBertDecoder",
    base=preset("ettin-decoder-150m", **_LONG),
    options=_OPTIONS | {"local_attention": _window(0)},
    fixed={"causal_mask": True, "classifier_bias": False},
    token_ids={**ENCODER.token_ids, "pad_token_id": "pad"},  # its class takes no empty ones
    block=_BLOCK | {f"attention/{name}": f"attn.{name[0]}_proj" for name in ("query", "key", "value")},
    classes={
        "ForCausalLM": {"transform/dense": "lm_head.dense", "transform/norm": "lm_head.norm"},
        "ForSequenceClassification": {"head/linear": "classifier"},
    },
    unbiased=("ForSequenceClassification",),
)
