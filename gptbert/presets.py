"""Named architectures: the papers', as published, and small ones of our own."""

import dataclasses
from dataclasses import replace
from typing import Any

from gptbert.baselines.recurrent import LSTM, CoVe, ELMo
from gptbert.errors import require
from gptbert.nn.config import Config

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
    "origin",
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
    return replace(
        _sized(base, layers, width, heads),
        vocab_size=vocab_size,
        context=context,
        dropout=0.0,
        attention_dropout=0.0,
        init_std=round(0.9 * width**-0.5, 3),
        init_positions="sinusoid",
    )


def _modern(base: Config) -> Config:
    """What has been found since the papers. Without dropout, the fused kernels serve."""
    block: dict[str, Any] = {"norm": "rms", "norm_position": "pre", "norm_eps": 1e-6, "activation": "swiglu"}
    return replace(
        base, **block, positions="rope", bias=False, init_depth_scaled=True, dropout=0.0, attention_dropout=0.0
    )


PRESETS = {
    "gpt-tiny": _laptop(_GPT2, 2, 128, 4, 4096, 128),
    "gpt-small": _laptop(_GPT2, 4, 256, 4, 8192, 256),
    "gpt-modern-tiny": _modern(_laptop(_GPT2, 2, 128, 4, 4096, 128)),
    "gpt-modern-mini": _modern(_laptop(_GPT2, 4, 192, 4, 4096, 128)),
    "gpt-modern": _modern(_GPT2),
    "gpt1": _GPT1,
    "gpt2-small": _GPT2,
    "gpt2-medium": _sized(_GPT2, 24, 1024, 16),
    "gpt2-large": _sized(_GPT2, 36, 1280, 20),
    "gpt2-xl": _sized(_GPT2, 48, 1600, 25),
    "gpt3-small": _GPT3,
    "gpt3-medium": _sized(_GPT3, 24, 1024, 16),
    "gpt3-large": _sized(_GPT3, 24, 1536, 16),
    "gpt3-xl": _sized(_GPT3, 24, 2048, 16),  # the paper's 24 heads of 128 do not make 2048
    "gpt3-2.7b": _sized(_GPT3, 32, 2560, 32),
    "gpt3-6.7b": _sized(_GPT3, 32, 4096, 32),
    "gpt3-13b": _sized(_GPT3, 40, 5120, 40),  # the paper's 5140 is not 40 x 128
    "gpt3-175b": _sized(_GPT3, 96, 12288, 96),
    "bert-tiny": _laptop(_BERT, 2, 128, 4, 8192, 128),
    "bert-small": _laptop(_BERT, 4, 256, 4, 16384, 256),
    "bert-modern-tiny": _modern(_laptop(_BERT, 2, 128, 4, 8192, 128)),
    "bert-modern": _modern(_BERT),
    "bert-base": _BERT,
    "bert-large": _sized(_BERT, 24, 1024, 16),
    "lstm-tiny": replace(_LSTM, vocab_size=4096, context=128, width=128, cells=384, dropout=0.0, init_std=0.2),
    "lstm": _LSTM,
    "elmo-tiny": replace(
        _ELMO, vocab_size=8192, context=128, width=128, cells=128, filters=(16, 16, 32, 64), word_bytes=16, dropout=0.0
    ),
    "elmo": _ELMO,
    "cove-tiny": replace(_COVE, vocab_size=8192, context=128, width=288),
    "cove": _COVE,
}


def preset(name: str, /, **changes: Any) -> Config:
    """A named architecture with any fields changed: `preset("gpt-tiny", positions="rope")`."""
    require(name in PRESETS, f"No architecture is named {name!r}; choose from {', '.join(PRESETS)}.")
    fields = [field.name for field in dataclasses.fields(Config)]
    for change in changes:
        require(change in fields, f"An architecture has no field {change!r}; its fields are {', '.join(fields)}.")
    config = replace(PRESETS[name], **{"name": name, "origin": name, **changes})
    if not config.attends:
        unread = changes.keys() - {*_SIZES, *getattr(config.backbone, "fields", ())}
        require(not unread, f"{', '.join(sorted(unread))}: no effect on {name}; leave it out.")
    elif not config.backbone:
        require(not changes.keys() & {"cells", "word_bytes"}, "cells and word_bytes have no effect on a Transformer.")
    for field, needs in {"rope_base": "rope", "init_positions": "learned"}.items():
        unused = field in changes and config.positions != needs
        require(not unused, f"{field} has no effect with {config.positions} positions; leave it out.")
    return config


def pretraining_warning(config: Config) -> str | None:
    """A preset keeps its defaults, so that its runs resume. Where one of them is known to fail, a run says so."""
    if config.origin == "elmo-tiny" and config.init_std == PRESETS["elmo-tiny"].init_std:
        return (
            f"With init_std {config.init_std}, elmo-tiny tends to learn only word frequencies. "
            "For a new run, give --init-std 0.2 (in Python, gb.preset('elmo-tiny', init_std=0.2))."
        )
    return None
