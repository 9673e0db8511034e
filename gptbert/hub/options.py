"""Refusing the options in a config.json that we do not compute, and deciding which unknown ones are safe to ignore."""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

from gptbert.errors import require
from gptbert.hub.family import Family, Options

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
# Options of heads, of generation, of training and of transformers' internals.
_HARMLESS = """architectures model_type gptbert id2label label2id num_labels problem_type finetuning_task layer_types
n_ctx sinusoidal_pos_embds tie_weights_ reorder_and_upcast_attn predict_special_tokens directionality
gradient_checkpointing vocab_size_or_config_json_file do_lower_case
dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss use_cache return_dict return_tuple
chunk_size_feed_forward tie_encoder_decoder cross_attention_hidden_size task_specific_params prefix xla_device
do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
num_return_sequences return_dict_in_generate remove_invalid_values
exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sentence_transformers""".split()  # noqa: SIM905
_HARMLESS_FORMS = re.compile(r"^(_|output_|summary_|pooler_|sbert_|tokenizer_)|dropout|pdrop|_token_ids?$")
# Uploaders add options of their own. The words of a name tell whether it is about the network or about its training.
_ABOUT_THE_NETWORK = re.compile(
    r"alibi|rope|rotary|posit|relative|attention|attn|causal|decoder|window|sparse|expert|moe|quant|adapter|lora|"
    r"layer|norm|scal|embed|hidden|head|bias|residual|activ|gated|glu|mlp|ffn|forward|auto_map|"
    r"(^|_)(act|ln|pos|emb)(_|$)"
)
_ABOUT_TRAINING = re.compile(
    r"train|epoch|batch|learning|warmup|decay|steps|seed|flos|mlm|label|class|task|loss|version|"
    r"(^|_)(lr|len|length)(_|$)"
)


def checked_options(source: Options, family: Family, ignore: Collection[str], name: str) -> Options:
    """Returns the options in the spelling that `family.options` has."""
    source = dict(_unnested(source))
    fixed = _FIXED | family.fixed | {"is_causal": family.base.attention == "causal"}
    fixed |= {option: "default" for option in source if re.fullmatch(r"rope_.*\.(rope_)?type", option)}
    for option in sorted(fixed.keys() & source.keys() - {*family.unread}):
        require(source[option] == fixed[option], f"{name} sets {option} to {source[option]}, which is not supported.")
    known = {*family.options, *family.aliases, *family.unread, *fixed, *ignore}
    unknown = [each for each in source if each not in known and not _is_harmless(each, source)]
    flags = " ".join(f"--ignore-option {shlex.quote(each)}" for each in unknown)
    require(
        not unknown,
        f"{name} sets the unknown option{'s' * (len(unknown) > 1)} {', '.join(unknown)}. "
        f"If that changes no result, give {flags}, or pass ignore={unknown} to load.",
    )
    return source | {option: source[newer] for newer, option in family.aliases.items() if newer in source}


def _unnested(options: Options, path: str = "") -> Iterator[tuple[str, Any]]:
    """RoPE's options are dictionaries. Their entries get names such as rope_scaling.factor."""
    for option, value in options.items():
        if isinstance(value, dict) and (path or option in ("rope_parameters", "rope_scaling")):
            yield from _unnested(value, f"{path}{option}.")
        else:
            yield path + option, value


def _is_harmless(option: str, source: dict[str, Any]) -> bool:
    value, lowered = source[option], option.casefold()
    if value is None or option in _HARMLESS or _HARMLESS_FORMS.search(lowered):
        return True
    if option == "embedding_size":  # from code that also served ELECTRA
        return value == source.get("hidden_size")
    return not _ABOUT_THE_NETWORK.search(lowered) and (_is_description(value) or bool(_ABOUT_TRAINING.search(lowered)))


def _is_description(value: Any) -> bool:
    """Such as a language, a name or a licence."""
    parts = value.values() if isinstance(value, dict) else value
    return all(map(_is_description, parts)) if isinstance(value, dict | list) else isinstance(value, str)
