"""A model's states as features."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.console import note, note_once
from gptbert.data.datasets.examples import Example
from gptbert.errors import require
from gptbert.inference.packing import packed_states, worth_packing
from gptbert.inference.runner import Runner
from gptbert.inference.sentence_vectors import Step, sentence_modules
from gptbert.nn.network import Network, mean_state
from gptbert.settings import check_fields, setting
from gptbert.store.weights import flatten
from gptbert.tasks.base import Batch, Layout, Row
from gptbert.tasks.batching import row_lengths
from gptbert.tasks.formats import Format
from gptbert.tasks.parts import note_untrained_positions
from gptbert.tasks.supervised.with_head import chosen_layers
from gptbert.text.tokenizer import Tokenizer

Pooling = Literal["mean", "cls", "last", "pooler", "token", "word", "sentence-transformers"]


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """The result of `Model.embed`: `vectors`, with each text's `tokens` and any `words` or `attention` weights."""

    vectors: Any  # [texts, features] if pooled; otherwise a list of [tokens or words, features]
    tokens: list[list[str]]  # with the special tokens
    words: list[list[str]] | None = None
    attention: list[np.ndarray] | None = None  # for each text, [attention calls in their order, heads, query, key]

    def __repr__(self) -> str:
        pooled = isinstance(self.vectors, np.ndarray)
        vectors = f"vectors of shape {self.vectors.shape}" if pooled else "a list of vectors for each"
        return f"<Embeddings of {len(self.tokens):,} text(s): {vectors}>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features:
    layers: tuple[int, ...] = setting(
        (-1,), "The layers to read: 0 is the embeddings, -1 the last. Several are concatenated."
    )
    pooling: Pooling | None = setting(
        None,
        "How hidden states are pooled; by default as the model declares, or else the mean. "
        "token and word give a vector for each of those.",
    )
    attention: bool = setting(False, "Also return the attention weights of every layer.")
    truncate: bool = setting(False, "Cut a text that is longer than the context, instead of refusing it.")

    def __post_init__(self) -> None:
        if isinstance(self.layers, int):
            object.__setattr__(self, "layers", (self.layers,))
        check_fields(self)

    def compute(self, network: Network, batch: Batch) -> tuple[Array, Array | None]:
        inputs, weights_BLHQK = (batch["tokens"], batch["lengths"], batch.get("segments")), None
        if self.attention:
            layers, weights_BLHQK = _with_attention(network, inputs)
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


def _with_attention(network: Network, inputs: tuple[Any, ...]) -> tuple[list[Array], Array]:
    """The layers' states, and the weights of each call to attention. Shared blocks are called several times."""
    calls: dict[tuple[str, int], None] = {}

    def watch(method: Any, args: Any, options: Any, context: Any) -> Any:
        output, module = method(*args, **options), context.module
        if module.scope and module.has_variable("attention", "weights"):
            name = "/".join([*module.path, "weights"])
            calls.update({(name, call): None for call in range(len(module.get_variable("attention", "weights")))})
        return output

    module, variables = network.unbind()
    with nn.intercept_methods(watch):
        layers, sown = module.apply(variables, *inputs, method=Network.layers, mutable="attention")
    require(calls, "This model's backbone has no attention weights to show.")
    found = flatten(sown["attention"])
    return layers, jnp.stack([found[name][call] for name, call in calls], axis=1)


def embed(runner: Runner, examples: Sequence[Example], features: Features) -> Embeddings:
    """Each example is one text or a pair."""
    model, tokenizer, texts = runner.model, runner.model.tokenizer, [example.texts for example in examples]
    pooling = features.pooling or ("sentence-transformers" if model.sentence_files else "mean")
    require(
        all(len(each) == 1 or (len(each) == 2 and pooling != "word") for each in texts),
        "Give texts or, except for word pooling, pairs.",
    )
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
    form = Format(Layout(model.config, tokenizer, context := model.config.context))
    rows = _rows(form, tokenizer, texts)
    if cut := [example.where for example, row in zip(examples, rows, strict=True) if row.truncated]:
        require(
            features.truncate,
            f"{cut[0]} is longer than the context of {context:,}; shorten it, or give --truncate (truncate=True).",
        )
        note(f"{len(cut):,} of {len(rows):,} texts are cut to {context:,} tokens.")
    note_untrained_positions(model, max(row_lengths(rows), default=0))
    found = _embedded(runner, rows, dataclasses.replace(features, pooling=pooling))
    if pooling == "word":
        by_word = [
            _by_word(text, tokenizer, states_TF[len(form.opening) : len(states_TF) - len(form.closing)])
            for (text,), states_TF in zip(texts, found.vectors, strict=True)
        ]
        return dataclasses.replace(found, words=[each for each, _ in by_word], vectors=[each for _, each in by_word])
    return found if pooling == "token" else dataclasses.replace(found, vectors=np.stack(found.vectors))


def _rows(form: Format, tokenizer: Tokenizer, texts: Sequence[Sequence[str]]) -> list[Row]:
    encoded = iter(tokenizer.encode_batch([text for each in texts for text in each]))
    return [form.row(*itertools.islice(encoded, len(each))) for each in texts]


def _embedded(runner: Runner, rows: Sequence[Row], features: Features, kept: Step = np.copy) -> Embeddings:
    """With a list of vectors: what is `kept` of each row's states."""
    vectors: list[Any] = [None] * len(rows)
    attention = list(vectors)
    for index, (states, weights) in _each_output(runner, features, rows):
        length = len(rows[index].arrays["tokens"])
        # NumPy would add up bfloat16 in bfloat16, and cannot save it.
        vectors[index] = kept(np.asarray(states[:length] if states.ndim > 1 else states, np.float32))
        attention[index] = None if weights is None else weights[..., :length, :length].astype(np.float32)
    tokens = [runner.model.tokenizer.tokens(row.arrays["tokens"]) for row in rows]
    return Embeddings(vectors, tokens, None, attention if features.attention else None)


def _by_word(text: str, tokenizer: Tokenizer, states_TF: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Of a text that was cut, only the words that are whole."""
    encoding = tokenizer.encode_words(text)
    kept = tokenizer.usage.cut(np.arange(len(encoding.ids)), len(states_TF))
    pieces = np.split(np.arange(len(encoding.ids)), np.flatnonzero(encoding.word_starts))[1:]
    pieces = [own for own in pieces if kept[0] <= own[0] and own[-1] <= kept[-1]]
    spelt = [text[encoding.offsets[own[0], 0] : encoding.offsets[own[-1], 1]].strip() for own in pieces]
    means = [states_TF[own - kept[0]].mean(axis=0) for own, word in zip(pieces, spelt, strict=True) if word]
    return list(filter(None, spelt)), np.array(means).reshape(-1, states_TF.shape[-1])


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
            yield index, (states_TF[{"cls": 0, "last": -1}.get(str(features.pooling), slice(None))], None)


def _as_sentence_transformers(runner: Runner, texts: Sequence[Sequence[str]], features: Features) -> Embeddings:
    model, modules = runner.model, sentence_modules(runner.model.sentence_files)
    require(
        features.layers in ((-1,), (model.config.layers,)),
        "The pooling that this model declares is for its last layer. For other layers, give --pooling, such as mean.",
    )
    longest = min(modules.longest, model.config.context)
    form = Format(Layout(model.config, model.tokenizer, longest))
    rows = _rows(form, model.tokenizer, [modules.texts(each) for each in texts])
    if any(row.truncated for row in rows):
        note_once(f"Some texts are cut to {longest} tokens, as sentence-transformers cuts them.")
    if modules.modes in (("mean",), ("cls",)):  # on the device, so that only the vectors leave it
        found = _embedded(runner, rows, dataclasses.replace(features, pooling=modules.modes[0]))  # type: ignore[arg-type]
    else:
        found = _embedded(runner, rows, dataclasses.replace(features, pooling="token"), modules.pooled)
    return dataclasses.replace(found, vectors=modules.finish(np.stack(found.vectors)))
