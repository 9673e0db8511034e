"""A model's states as features."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.console import note_once
from gptbert.errors import UsageError, require
from gptbert.inference.packing import packed_states, worth_packing
from gptbert.inference.runner import Runner
from gptbert.inference.sentence_vectors import sentence_modules
from gptbert.nn.network import Network, mean_state
from gptbert.settings import check_fields, setting
from gptbert.store.weights import flatten
from gptbert.tasks.base import Batch, Layout, Row
from gptbert.tasks.formats import Format
from gptbert.tasks.parts import ModelParts, require_fits
from gptbert.tasks.supervised.with_head import chosen_layers

Pooling = Literal["mean", "cls", "last", "pooler", "token", "word", "sentence-transformers"]


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """The result of `Model.embed`: `vectors`, with each text's `tokens` and any `words` or `attention` weights."""

    vectors: Any  # [texts, features] if pooled; otherwise a list of [tokens or words, features]
    tokens: list[list[str]]  # with the special tokens
    words: list[list[str]] | None = None
    attention: list[np.ndarray] | None = None  # for each text, [layers, heads, query, key]

    def __repr__(self) -> str:
        pooled = isinstance(self.vectors, np.ndarray)
        vectors = f"vectors of shape {self.vectors.shape}" if pooled else "a list of vectors for each"
        return f"<Embeddings of {len(self.tokens):,} text(s): {vectors}>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features:
    layers: tuple[int, ...] = setting(
        (-1,), "The layers to read: 0 is the embeddings, -1 the last. Several are concatenated."
    )
    pooling: Pooling = setting("mean", "How hidden states are pooled. token and word give a vector for each of those.")
    attention: bool = setting(False, "Also return the attention weights of every layer.")

    def __post_init__(self) -> None:
        if isinstance(self.layers, int):
            object.__setattr__(self, "layers", (self.layers,))
        check_fields(self)

    def compute(self, network: Network, batch: Batch) -> tuple[Array, Array | None]:
        inputs, weights_BLHQK = (batch["tokens"], batch["lengths"], batch.get("segments")), None
        if self.attention:
            module, variables = network.unbind()
            layers, sown = module.apply(variables, *inputs, method=Network.layers, mutable="attention")
            require(sown, "This model's backbone has no attention weights to show.")
            found = flatten(dict(sown))
            weights_BLHQK = jnp.stack([found[name][0] for name in sorted(found, key=lambda name: (len(name), name))], 1)
        else:
            layers = network.layers(*inputs)
        states_BTF, lengths_B = jnp.concatenate(chosen_layers(layers, self.layers), axis=-1), batch["lengths"]
        if self.pooling == "pooler":
            require(self.layers in ((-1,), (len(layers) - 1,)), "The pooler reads the last layer; leave layers out.")
            return network.pool(states_BTF, lengths_B), weights_BLHQK
        if self.pooling == "mean":
            return mean_state(states_BTF, lengths_B), weights_BLHQK
        if self.pooling in ("cls", "last"):
            return states_BTF[jnp.arange(len(lengths_B)), (lengths_B - 1) * (self.pooling == "last")], weights_BLHQK
        return states_BTF, weights_BLHQK


def embed(runner: Runner, texts: Sequence[Sequence[str]], features: Features) -> Embeddings:
    """Each of `texts` is one text or a pair."""
    model, tokenizer, pooling = runner.model, runner.model.tokenizer, features.pooling
    if pooling == "sentence-transformers":
        return _as_sentence_transformers(runner, texts, features)
    blind = {"causal": "cls", "right-to-left": "last"}.get(model.config.attention)
    require(
        pooling != blind,
        f"Under {model.config.attention} attention the {pooling} position sees no other; pool by mean.",
    )
    require(
        pooling != "pooler" or "pooler" in model.params,
        "This model has no pooler, or it was never trained or not saved; pool by cls or mean.",
    )
    require(
        all(len(each) == 1 or (len(each) == 2 and pooling != "word") for each in texts),
        "Give texts or, except for word pooling, pairs.",
    )
    form = Format(Layout(model.config, tokenizer, 2**31))
    encoded = iter(tokenizer.encode_batch([text for each in texts for text in each]))
    rows = [form.row(*itertools.islice(encoded, len(each))) for each in texts]
    require_fits(model, longest := max(len(row.arrays["tokens"]) for row in rows))
    if model.sentence_files and pooling not in ("token", "word"):
        _remark_on_other_vectors(model, pooling, longest)
    vectors: list[Any] = [None] * len(rows)
    words, attention = list(vectors), list(vectors)
    for index, (states, weights) in _each_output(runner, features, rows):
        length = len(rows[index].arrays["tokens"])
        vectors[index] = (states[:length] if states.ndim > 1 else states).copy()
        attention[index] = None if weights is None else weights[..., :length, :length].copy()
        if pooling == "word":
            text, encoding = texts[index][0], tokenizer.encode_words(texts[index][0])
            pieces = np.split(np.arange(len(encoding.ids)), np.flatnonzero(encoding.word_starts))[1:]
            spelt = [text[encoding.offsets[own[0], 0] : encoding.offsets[own[-1], 1]].strip() for own in pieces]
            means = [
                states[own + len(form.opening)].mean(axis=0) for own, word in zip(pieces, spelt, strict=True) if word
            ]
            words[index], vectors[index] = list(filter(None, spelt)), np.array(means).reshape(-1, states.shape[-1])
    return Embeddings(
        vectors if pooling in ("token", "word") else np.stack(vectors),
        [tokenizer.tokens(row.arrays["tokens"]) for row in rows],
        words if pooling == "word" else None,
        attention if features.attention else None,
    )


def _each_output(runner: Runner, features: Features, rows: Sequence[Row]) -> Iterator[tuple[int, Any]]:
    """`features.compute` of each row. Packed rows are pooled on the host."""
    packed = [] if features.attention or features.pooling == "pooler" else worth_packing(runner, rows)
    others = sorted(set(range(len(rows))) - set(packed))
    for number, output in runner.each_output(features.compute, [rows[index] for index in others]):
        yield others[number], output
    for index, states_TF in packed_states(runner, rows, packed, features.layers):
        if features.pooling == "mean":
            yield index, (states_TF.mean(axis=0, dtype=np.float32), None)
        else:
            yield index, (states_TF[{"cls": 0, "last": -1}.get(features.pooling, slice(None))], None)


def _as_sentence_transformers(runner: Runner, texts: Sequence[Sequence[str]], features: Features) -> Embeddings:
    model, modules = runner.model, sentence_modules(runner.model.sentence_files)
    require(
        features.layers in ((-1,), (model.config.layers,)) and not features.attention,
        "sentence-transformers pools the last layer and gives no attention weights; leave layers and attention out.",
    )
    require(all(len(each) == 1 for each in texts), "sentence-transformers gives a vector for one text; give no pairs.")
    form = Format(Layout(model.config, model.tokenizer, min(modules.longest, model.config.context)))
    rows = list(map(form.row, model.tokenizer.encode_batch([modules.text(text) for (text,) in texts])))
    if any(row.truncated for row in rows):
        note_once(f"Some texts are cut to {modules.longest} tokens, as sentence-transformers cuts them.")
    pooled_ND = np.stack([vector for vector, _ in runner.outputs(modules.pooler.compute, rows)])
    return Embeddings(modules.finish(pooled_ND), [model.tokenizer.tokens(row.arrays["tokens"]) for row in rows])


def _remark_on_other_vectors(model: ModelParts, pooling: str, tokens: int) -> None:
    with suppress(UsageError):  # modules that gptbert does not compute give other vectors too
        if sentence_modules(model.sentence_files).is_just("lasttoken" if pooling == "last" else pooling, tokens):
            return
    note_once(
        f"These vectors are pooled by {pooling} alone. sentence-transformers gives others for this model; for those, "
        "use --pooling sentence-transformers."
    )
