"""Between transformers' config.json and our configuration."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from gptbert.errors import UsageError, require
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
    "distilbert": Family(
        "DistilBert",
        "distilbert",
        preset("bert-base", layers=6, mlp_width=3072, segments=0, pooler_activation="relu"),
        _DISTILBERT_OPTIONS,
    ),
}

_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu-tanh", "gelu_pytorch_tanh": "gelu-tanh", "gelu_fast": "gelu-tanh"}
# Options that change the maths, with the only value that we compute.
_FIXED = {
    "afn": "gelu",  # GPT-1's class means the tanh form by it
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "n_special": 0,
}
# Options of heads, of generation, of training and of transformers' own workings.
_HARMLESS = """architectures model_type gptbert id2label label2id num_labels problem_type finetuning_task
bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id cls_token_id mask_token_id decoder_start_token_id
n_ctx sinusoidal_pos_embds tie_weights_ reorder_and_upcast_attn predict_special_tokens directionality
embd_pdrop classifier_dropout qa_dropout seq_classif_dropout gradient_checkpointing
dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss transformers_version tokenizer_class use_cache return_dict
chunk_size_feed_forward tie_encoder_decoder cross_attention_hidden_size task_specific_params prefix xla_device
max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
num_return_sequences return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values
exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sentence_transformers""".split()  # noqa: SIM905
_HARMLESS_BEGINNINGS = ("_", "output_", "summary_", "pooler_", "sbert_")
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


def read_config(source: dict[str, Any], name: str, ignore: Collection[str] = ()) -> Config:
    kind = source.get("model_type")
    require(kind in list(FAMILIES), f"{name} has the model_type {kind}; gptbert reads {', '.join(FAMILIES)}.")
    family = FAMILIES[str(kind)]
    options = family.options | _SHARED_OPTIONS
    for option, value in source.items():
        known = option in options or option in _FIXED or option in _HARMLESS or option.startswith(_HARMLESS_BEGINNINGS)
        require(
            known or option in ignore,
            f"{name} sets the unknown option {option}. If that changes no result, remove it from a copy of "
            f"config.json, or pass ignore=[{option!r}] to load.",
        )
        require(_FIXED.get(option, value) == value, f"{name} sets {option} to {value}, which is not supported.")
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
    """Whatever would not come back as it is has no place in that layout, and is refused."""
    kind = "roberta" if config.position_offset else "bert" if config.segments else "distilbert"
    if config.family == "gpt":
        kind = "gpt2" if config.norm_position == "pre" else "openai-gpt"
    values = vars(config) | {
        "mlp_width": config.inner_width,
        "context": config.context + config.position_offset,
        "activation": "gelu" if config.activation == "gelu" else "gelu_new",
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
