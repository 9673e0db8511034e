"""Named architectures, each with its recipe: the papers', as published, and small ones of our own."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gptbert.baselines.recurrent import LSTM, CoVe, ELMo
from gptbert.errors import require
from gptbert.nn.config import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The default hyperparameters of an architecture. A configuration carries them, into a saved model too.

    Warmup is a fraction of the run, so that a short run with a paper's model is not all warmup.
    """

    pretraining: Mapping[str, Any]  # `seq_len` is an upper limit; by default it is the context, and 128 for BERT
    finetuning: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by default, those of the family's paper
    masking: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `Masked`; `Causal` takes those it has
    vocabulary: str | None = None  # the kind that is trained; by default that of the family's paper
    width: int | None = None  # at which the learning rates were tuned; a wider model gets lower ones in proportion
    # Set by `preset`, and not saved: the preset's name, and its value of each field that the user did not give.
    preset: str | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("preset", "fields")}


RELEASED = Recipe(pretraining={"lr": 1e-4})

_GPT2 = Config()
_GPT1 = Config(vocab_size=40478, context=512, norm_position="post", init_depth_scaled=False, init_positions="normal")
# The paper gives neither the band's width nor any dropout; the band and its order are GPT-Neo's.
_GPT3 = Config(context=2048, window=256, dropout=0.0, attention_dropout=0.0)
_BERT = Config(
    family="bert",
    vocab_size=30522,
    context=512,
    attention="bidirectional",
    segments=2,
    norm_position="post",
    norm_eps=1e-12,
    embedding_norm=True,
    activation="gelu",
    output_bias=True,
    output_transform=True,
    pooler=True,
    init_truncated=True,
    init_depth_scaled=False,
    init_positions="normal",
)
_ROTARY: dict[str, Any] = {"positions": "rope", "bias": False, "dropout": 0.0, "attention_dropout": 0.0}
_LLAMA_BLOCK: dict[str, Any] = _ROTARY | {"norm": "rms", "norm_eps": 1e-6, "activation": "swiglu", "head_bias": False}
_MODERNBERT = Config(
    **_ROTARY,
    family="bert",
    attention="bidirectional",
    embedding_norm=True,
    first_attention_norm=False,
    activation="gelu",
    gated=True,
    output_bias=True,
    output_transform=True,
    head_transform=True,
    mean_pooled=True,
    init_truncated=True,
)
_PACKED = {"rate": 0.3, "sentence_task": "none", "isolate_documents": True}

# GPT-1's paper gives the layer and its cells; the projection to its embeddings' width is our choice.
_LSTM = replace(_GPT1, backbone=LSTM, layers=1, cells=2048, heads=1, attention_dropout=0.0)
_BOTH_WAYS = Config(
    family="bert", context=512, layers=2, heads=1, attention="bidirectional", mean_pooled=True, attention_dropout=0.0
)
_ELMO = replace(
    _BOTH_WAYS,
    backbone=ELMo,
    vocab_size=793_471,
    width=1024,
    cells=4096,
    filters=(32, 32, 64, 128, 256, 512, 1024),
    tied_output=False,
    output_bias=True,
)
_COVE = replace(_BOTH_WAYS, backbone=CoVe, vocab_size=16384, width=900, dropout=0.2, init_std=0.3)
_SIZES = (
    "name",
    "vocab_size",
    "context",
    "layers",
    "width",
    "dropout",
    "init_std",
    "mean_pooled",
    "backbone",
)


def _sized(base: Config, layers: int, width: int, heads: int) -> Config:
    return replace(base, layers=layers, width=width, heads=heads)


def _laptop(base: Config, layers: int, width: int, heads: int, vocab_size: int, context: int) -> Config:
    """At the papers' initial scale a narrow model spends its whole budget knowing only word frequencies."""
    config = replace(
        _sized(base, layers, width, heads),
        vocab_size=vocab_size,
        context=context,
        dropout=0.0,
        attention_dropout=0.0,
        init_std=round(0.9 * width**-0.5, 3),
        init_positions="sinusoid",
    )
    return replace(config, recipe=_small_recipe(config))


def _small_recipe(config: Config) -> Recipe:
    width = max(config.width, 128)
    lr = {"gpt": 0.4, "bert": 0.25}[config.family] / width
    pretraining = {"lr": lr, "seq_len": width // 2, "betas": (0.9, 0.98), "warmup": 0.05}
    return Recipe(pretraining=pretraining, finetuning={"lr": 0.064 / width}, width=width)


def _trained(config: Config, **pretraining: Any) -> Config:
    return replace(config, recipe=replace(config.recipe or RELEASED, pretraining=pretraining))


def _like_gpt3(config: Config, lr: float, batch_size: int = 512) -> Config:
    """GPT-3's Table 2.1. GPT-2's learning rates are unpublished, so it takes those of GPT-3 at its size."""
    decay = {"schedule": "cosine", "warmup": 0.01, "final_lr_ratio": 0.1, "weight_decay": 0.1}
    return _trained(config, lr=lr, batch_size=batch_size, betas=(0.9, 0.95), **decay)


def _like_bert(config: Config) -> Config:
    return _trained(config, lr=1e-4, batch_size=256, optimizer="bert-adam", eps=1e-6, warmup=0.01)


def _recurrent(config: Config, tiny_lr: float | None = None) -> Config:
    if tiny_lr is None:
        pretraining = {"lr": 1e-3, "batch_size": 64, "warmup": 0.01}
        return replace(config, recipe=Recipe(pretraining=pretraining, finetuning={"lr": 5e-4}))
    pretraining = {"lr": tiny_lr, "seq_len": 64, "warmup": 0.05}
    return replace(config, recipe=Recipe(pretraining=pretraining, finetuning={"lr": 2e-3}, width=config.width))


def _modern(base: Config, **pretraining: Any) -> Config:
    """Llama's block for a decoder, and ModernBERT's for an encoder. Without dropout, the fused kernels serve."""
    if base.family == "gpt":
        config = replace(base, **_LLAMA_BLOCK)
    else:
        sizes = {
            name: getattr(base, name) for name in ("vocab_size", "context", "layers", "width", "heads", "init_std")
        }
        config = replace(_MODERNBERT, **sizes, recipe=replace(base.recipe or RELEASED, masking=_PACKED))
    return _trained(config, optimizer="muon", betas=(0.9, 0.95), weight_decay=0.1, warmup=0.02, **pretraining)


def _ettin(size: str, layers: int, width: int, lr: float = 3e-3, weight_decay: float = 0.1) -> dict[str, Config]:
    """Weller et al. (2025), as in the first phase: an encoder and a decoder that differ only in mask and objective."""
    adam = {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.98), "eps": 1e-6}
    decay = {"schedule": "wsd", "warmup": 0.01, "cooldown": 0.15, "cooldown_shape": "sqrt", "final_lr_ratio": 0.02}
    pretraining = {"batch_size": 4608, "seq_len": 1024, **adam, **decay}
    recipe = Recipe(pretraining=pretraining, masking=_PACKED, vocabulary="bpe")
    sized = _sized(_MODERNBERT, layers, width, width // 64)
    encoder = replace(sized, vocab_size=50368, mlp_width=3 * width // 2, window=65, global_every=3, recipe=recipe)
    decoder = replace(encoder, family="gpt", attention="causal", window=64, mean_pooled=False, head_bias=False)
    return {f"ettin-encoder-{size}": encoder, f"ettin-decoder-{size}": decoder}


_TINY_ELMO = replace(
    _ELMO, vocab_size=8192, context=128, width=128, cells=128, filters=(16, 16, 32, 64), word_bytes=16, dropout=0.0
)
PRESETS = {
    "gpt-tiny": _laptop(_GPT2, 2, 128, 4, 4096, 128),
    "gpt-small": _laptop(_GPT2, 4, 256, 4, 8192, 256),
    "gpt-modern-tiny": _modern(_laptop(_GPT2, 2, 128, 4, 4096, 128), lr=1.4e-2, seq_len=64),
    "gpt-modern-mini": _modern(_laptop(_GPT2, 4, 192, 4, 4096, 128), lr=7e-3, batch_size=64, seq_len=64),
    "gpt-modern": _modern(_GPT2, lr=1.5e-3, batch_size=256),
    "gpt1": _trained(_GPT1, lr=2.5e-4, batch_size=64, schedule="cosine", warmup=0.01),
    "gpt2-small": _like_gpt3(_GPT2, 6e-4),
    "gpt2-medium": _like_gpt3(_sized(_GPT2, 24, 1024, 16), 3e-4),
    "gpt2-large": _like_gpt3(_sized(_GPT2, 36, 1280, 20), 2.5e-4),
    "gpt2-xl": _like_gpt3(_sized(_GPT2, 48, 1600, 25), 2.5e-4),
    "gpt3-small": _like_gpt3(_GPT3, 6e-4, 256),
    "gpt3-medium": _like_gpt3(_sized(_GPT3, 24, 1024, 16), 3e-4, 256),
    "gpt3-large": _like_gpt3(_sized(_GPT3, 24, 1536, 16), 2.5e-4, 256),
    "gpt3-xl": _like_gpt3(_sized(_GPT3, 24, 2048, 16), 2e-4),  # the paper's 24 heads of 128 do not make 2048
    "gpt3-2.7b": _like_gpt3(_sized(_GPT3, 32, 2560, 32), 1.6e-4),
    "gpt3-6.7b": _like_gpt3(_sized(_GPT3, 32, 4096, 32), 1.2e-4, 1024),
    "gpt3-13b": _like_gpt3(_sized(_GPT3, 40, 5120, 40), 1e-4, 1024),  # the paper's 5140 is not 40 x 128
    "gpt3-175b": _like_gpt3(_sized(_GPT3, 96, 12288, 96), 0.6e-4, 1638),
    "bert-tiny": _laptop(_BERT, 2, 128, 4, 8192, 128),
    "bert-small": _laptop(_BERT, 4, 256, 4, 16384, 256),
    "bert-modern-tiny": _modern(_laptop(_BERT, 2, 128, 4, 8192, 128), lr=7e-3, seq_len=64),
    "bert-modern": _modern(_BERT, lr=1.5e-3, batch_size=256),
    "bert-base": _like_bert(_BERT),
    "bert-large": _like_bert(_sized(_BERT, 24, 1024, 16)),
    **_ettin("17m", 7, 256),
    **_ettin("32m", 10, 384),
    **_ettin("68m", 19, 512),
    **_ettin("150m", 22, 768, lr=8e-4, weight_decay=0.0125),  # also ModernBERT-base's size
    "lstm-tiny": _recurrent(
        replace(_LSTM, vocab_size=4096, context=128, width=128, cells=384, dropout=0.0, init_std=0.2), 1e-2
    ),
    "lstm": _recurrent(_LSTM),
    # At the LSTM's learning rate, or at the usual init_std, it learns little but word frequencies.
    "elmo-tiny": _recurrent(replace(_TINY_ELMO, init_std=0.2), 4e-3),
    "elmo": _recurrent(_ELMO),
    "cove-tiny": _recurrent(replace(_COVE, vocab_size=8192, context=128, width=288), 1e-2),
    "cove": _recurrent(_COVE),
}


def preset(name: str, /, **changes: Any) -> Config:
    """A named architecture with any fields changed: `preset("gpt-tiny", positions="rope")`."""
    require(name in PRESETS, f"No architecture is named {name!r}; choose from {', '.join(PRESETS)}.")
    fields = [field.name for field in dataclasses.fields(Config)]
    for change in changes:
        require(change in fields, f"An architecture has no field {change!r}; its fields are {', '.join(fields)}.")
    base = PRESETS[name]
    left = {field: getattr(base, field) for field in fields if field not in (*changes, "name", "recipe")}
    config = replace(base, **{"name": name, "recipe": replace(base.recipe, preset=name, fields=left), **changes})
    if not config.attends:
        unread = changes.keys() - {*_SIZES, *getattr(config.backbone, "fields", ())}
        require(not unread, f"{', '.join(sorted(unread))}: no effect on {name}; leave it out.")
    elif not config.backbone:
        require(not changes.keys() & {"cells", "word_bytes"}, "cells and word_bytes have no effect on a Transformer.")
    for field in changes:
        needs = "rope" if "rope" in field else "learned" if field == "init_positions" else config.positions
        require(config.positions == needs, f"{field} has no effect with {config.positions} positions; leave it out.")
        unused = field in ("global_every", "local_rope_base") and not config.window
        require(not unused, f"{field} has no effect without a window; give one, or leave it out.")
    return config


def recipe_of(config: Config) -> Recipe:
    """A configuration that did not begin as a preset gets the recipe for its size."""
    if config.recipe:
        return config.recipe
    is_small = config.token_width <= 256
    if not config.attends:
        return _recurrent(config, 4e-3 if is_small else None).recipe
    return _small_recipe(config) if is_small else RELEASED


def usual_masking(config: Config) -> Mapping[str, Any]:
    """An encoder with RoPE and no segments, released or converted from a decoder, is trained as ModernBERT was."""
    is_modern = config.positions == "rope" and not config.segments and config.attention == "bidirectional"
    return recipe_of(config).masking or (_PACKED if is_modern else {})


def left_to_preset(config: Config) -> list[str]:
    """The fields that the user has neither given nor changed since."""
    return [name for name, value in recipe_of(config).fields.items() if getattr(config, name) == value]
