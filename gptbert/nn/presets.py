"""Named architectures: the papers', as published, and small ones of our own."""

import dataclasses
from dataclasses import replace
from typing import Any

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
}


def preset(name: str, /, **changes: Any) -> Config:
    """A named architecture with any fields changed: `preset("gpt-tiny", positions="rope")`."""
    require(name in PRESETS, f"No architecture is named {name!r}; choose from {', '.join(PRESETS)}.")
    fields = [field.name for field in dataclasses.fields(Config)]
    for change in changes:
        require(change in fields, f"An architecture has no field {change!r}; its fields are {', '.join(fields)}.")
    config = replace(PRESETS[name], **{"name": name, **changes})
    idle = {"learned": "rope_base", "rope": "init_positions"}[config.positions]
    require(idle not in changes, f"{idle} has no effect with {config.positions} positions; leave it out.")
    return config
