"""The plain record that the middle layers exchange."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from gptbert.console import note, note_once
from gptbert.data.io.source import Columns
from gptbert.devices.sharding import on_mesh
from gptbert.errors import require
from gptbert.nn.config import Config, Execution
from gptbert.nn.network import AUXILIARY, AuxiliaryNetwork, Network, parameter_shapes
from gptbert.store.records import describe, digest
from gptbert.store.released import Source
from gptbert.store.weights import Params, check_shapes, checksums, flatten, on_host, unflatten
from gptbert.tasks.base import Auxiliary, Objective, Supervised, Task
from gptbert.tasks.formats import for_decoder, for_encoder
from gptbert.text.tokenizer import Tokenizer, spellings_of, with_usage

_USUAL_CONFIG = describe(Config())
_BY_TOKEN = ("tokens/embedding", "lm/table", "lm/bias")
_POSITIONS = "backbone/positions/embedding"
_READING = ("attention", "family", "mean_pooled")  # a head is trained on the states that these give
_ROPE_BASES = [field.name for field in dataclasses.fields(Config) if "rope_base" in field.name]
CHANGEABLE = (*_READING, "masks_from_previous", "context", *_ROPE_BASES, "dropout", "attention_dropout")


@dataclasses.dataclass(frozen=True, eq=False)
class ModelParts:
    config: Config
    params: Params = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    task: Task | None = None  # the owner of the `head` parameters
    seq_len: int | None = None  # where fine-tuning cut its inputs, so that prediction does the same
    stored_as: str = "float32"  # the type that released weights came in, which `export` gives back
    execution: Execution = dataclasses.field(default=Execution(), repr=False)
    # As fine-tuning was told them.
    columns: Columns = dataclasses.field(default=Columns(), repr=False)
    # The name of a user's task whose layers were left out, because `load` was not given it.
    missing_task: str | None = dataclasses.field(default=None, repr=False)
    # The hub name and commit that `load` fetched these weights from, before any training here. It is not saved.
    source: Source | None = dataclasses.field(default=None, repr=False, kw_only=True)
    # The files by which sentence-transformers pools this model's states, if it came with them. Only `embed` reads them.
    sentence_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False, kw_only=True)
    # How far its pretraining has read each corpus, so that more pretraining reads on.
    corpus_positions: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, kw_only=True)
    # The longest sequence that it was pretrained on, if gptbert began its pretraining.
    trained_length: int | None = dataclasses.field(default=None, repr=False, kw_only=True)
    # The folder of the run that trained it, which knows the examples that it has seen. It is not saved.
    _run: Path | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        require(
            not self.params or len(self.tokenizer) <= self.config.vocab_size,
            f"The tokenizer has {len(self.tokenizer)} tokens and the weights only {self.config.vocab_size}. Use the "
            "model's own tokenizer; Model.add_tokens and Model.add_special_tokens add tokens with their embeddings.",
        )

    def with_config(self, **changes: Any) -> Self:
        """Returns a copy with other values for the fields of `Config` that need no new weights.

        They are `attention`, `context`, the RoPE bases, `dropout`, `attention_dropout`, `mean_pooled`, `family` and
        `masks_from_previous`. Bidirectional attention makes an encoder, with any special tokens that it lacks, and
        one-way attention makes a decoder. Either loses a fine-tuned head, and needs training in its new form.
        """
        old, tokenizer = self.config, self.tokenizer
        _require_changeable(old, changes)
        if "attention" in changes:
            is_encoder = changes["attention"] == "bidirectional"
            shifts = old.masks_from_previous and changes["attention"] == old.attention
            changes = {"family": "bert" if is_encoder else "gpt", "masks_from_previous": shifts} | changes
            if old.attention == "bidirectional" and not is_encoder:  # as decoders' classifiers are
                changes = {"mean_pooled": False, "head_bias": old.head_bias and not old.head_transform} | changes
        config = dataclasses.replace(old, **changes)
        if "family" in changes:
            tokenizer = (for_encoder if config.family == "bert" else for_decoder)(tokenizer, old)
        if config.attention == "bidirectional" != old.attention:
            tokenizer = tokenizer.with_specials(mask="[MASK]")
        model = with_vocabulary(_with_context(self, config), _for_context(tokenizer, old, config))
        if any(getattr(old, name) != getattr(config, name) for name in _READING):
            if "head" in model.params:
                note("The fine-tuned head is left out, because it was trained on other hidden states.")
            plain: dict[str, Any] = {"task": None, "missing_task": None, "seq_len": None}
            if (old.attention, old.family) != (config.attention, config.family):  # pooling changes no hidden state
                plain["sentence_files"] = {}
            model = dataclasses.replace(model, params=without_task(model.params), columns=Columns(), **plain)
        return model

    def add_special_tokens(self, seed: int = 0, **spellings: str) -> Self:
        """Returns a copy with a token and an embedding for each role that has none, as in `mask="[MASK]"`."""
        return with_vocabulary(self, self.tokenizer.with_specials(**spellings), seed)

    def network(self, execution: Execution | None = None) -> Network:
        """The Flax module that `params` belong to."""
        head = self.task.head(self.config) if self.task else None
        spellings = spellings_of(self.tokenizer) if self.config._reads_spellings else None
        auxiliary = tuple(_auxiliary_network(*each, self) for each in _auxiliary_parts(self).items())
        return Network(self.config, head, execution or self.execution, spellings, auxiliary)

    @property
    def fingerprint(self) -> str:
        """Of all that decides what it computes."""
        # Only the fields that are set count, so that a new field of Config changes no stored fingerprint.
        config = {name: each for name, each in describe(self.config).items() if each != _USUAL_CONFIG.get(name)}
        weights, dtype = checksums(self.params), str(self.execution.dtype)
        return digest([config, weights, self.tokenizer.fingerprint, self.task, self.seq_len, dtype])


M = TypeVar("M", bound=ModelParts)


def _require_changeable(config: Config, changes: Mapping[str, Any]) -> None:
    fixed = [name for name in changes if name not in CHANGEABLE]
    require(not fixed, f"{', '.join(fixed)}: a trained model can change only {', '.join(CHANGEABLE)}; leave it out.")
    for name in changes:
        require(
            name not in _ROPE_BASES or config.positions == "rope",
            f"{name} has no effect with {config.positions} positions; leave it out.",
        )
        require(name != "local_rope_base" or config.window, f"This model has no local layers; leave {name} out.")
        require(config.attends or "attention" not in name, f"This backbone has no attention; leave {name} out.")


def _with_context(model: M, config: Config) -> M:
    """A table of positions can lose its last rows. No other weights may depend on the context."""
    flat, old = flatten(model.params), model.config.context
    if flat and config.context != old:
        if _POSITIONS in flat:
            require(
                config.context < old,
                f"context is {config.context:,}, but this model has learned embeddings for only {old:,} positions. "
                "Only a model with RoPE, or with no positions, can take a longer context.",
            )
            flat[_POSITIONS] = on_host(flat[_POSITIONS])[: config.context + config.position_offset]
        backbone = unflatten(flat)["backbone"]
        check_shapes(backbone, parameter_shapes(config)["backbone"], "the model, with the new context,")
        model = _placed(dataclasses.replace(model, params=model.params | {"backbone": backbone}))
    return dataclasses.replace(model, config=config, seq_len=model.seq_len and min(model.seq_len, config.context))


def _for_context(tokenizer: Tokenizer, old: Config, new: Config) -> Tokenizer:
    """An export would otherwise tell transformers to cut texts at the old length."""
    if new.context <= old.context or "model_max_length" not in tokenizer.usage.options:
        return tokenizer
    options = {**tokenizer.usage.options, "model_max_length": new.context}
    return with_usage(tokenizer, dataclasses.replace(tokenizer.usage, options=options))


def _auxiliary_parts(model: ModelParts) -> dict[str, Auxiliary]:
    """Of its task, by the part that holds each one's parameters."""
    return {
        AUXILIARY + name: each
        for name, each in (model.task.auxiliary_models(model.config) if model.task else {}).items()
    }


def _auxiliary_network(part: str, auxiliary: Auxiliary, main: ModelParts) -> AuxiliaryNetwork:
    own = auxiliary.model
    own = ModelParts(own, {}, main.tokenizer) if isinstance(own, Config) else own
    shapes = [(each.config.vocab_size, each.config.token_width) for each in (own, main)]
    require(
        not auxiliary.tie_embeddings or shapes[0] == shapes[1],
        f"To tie embeddings, {part} needs the main model's vocab_size and width, {shapes[1]}; it has {shapes[0]}.",
    )
    if auxiliary.frozen:  # so that the fused kernels serve it
        own = dataclasses.replace(own, config=dataclasses.replace(own.config, attention_dropout=0.0))
    return AuxiliaryNetwork(part, own.network(Execution()), auxiliary.frozen, auxiliary.tie_embeddings)


def auxiliary_params(model: ModelParts, frozen: bool) -> Params:
    """The weights that the task's frozen models have, or that its trained ones start from."""
    return {
        part: {name: tree for name, tree in each.model.params.items() if name != "tokens" or not each.tie_embeddings}
        for part, each in _auxiliary_parts(model).items()
        if each.frozen == frozen and isinstance(each.model, ModelParts)
    }


def frozen_models(model: ModelParts, mesh: Mesh | None) -> Params:
    """They are arguments of a compiled step, divided like any weights, and are never saved."""
    params = auxiliary_params(model, frozen=True)
    return on_mesh(params, mesh) if mesh else params


def keeps_task(task: Task, config: Config) -> bool:
    """Whether a trained model needs the task: to predict, or for the layers that it owns."""
    trains_others = any(not each.frozen for each in task.auxiliary_models(config).values())
    return isinstance(task, Supervised) or bool(task.head(config)) or trains_others


def for_task(model: M, task: Task) -> M:
    """Ready to be trained on the task. It keeps a head only if that is the task's own."""
    if isinstance(task, Objective):
        model = task.adapt(model)  # type: ignore[assignment]
    same = model.task is task or (type(model.task) is type(task) and describe(model.task) == describe(task))
    return dataclasses.replace(
        model, params=model.params if same else without_task(model.params), task=task, missing_task=None
    )


def executed(model: M, execution: Execution) -> M:
    """A copy that is computed so, with its parameters on that mesh."""
    assert execution.mesh is not None
    return dataclasses.replace(model, params=on_mesh(model.params, execution.mesh, model.config), execution=execution)


def _placed(model: M) -> M:
    return executed(model, model.execution) if model.execution.mesh else model


def without_task(params: Params) -> Params:
    return {name: part for name, part in params.items() if name != "head" and not name.startswith(AUXILIARY)}


def require_task_layers(model: ModelParts, remedy: str = "") -> None:
    require(
        not model.missing_task,
        f"This model was trained with the task {model.missing_task}; pass it: gptbert.load(..., task=...), "
        f"or --code FILE on the command line.{remedy}",
    )


def require_output_layer(model: ModelParts) -> None:
    require(
        {"transform", "lm"} & parameter_shapes(model.config).keys() <= model.params.keys(),
        "This model's language-model head was never trained or was not saved; continue pretraining it first.",
    )


def require_fits(model: ModelParts, tokens: int) -> None:
    context = model.config.context
    require(tokens <= context, f"A text of {tokens:,} tokens is longer than the context of {context:,}; shorten it.")
    note_untrained_positions(model, tokens)


def note_untrained_positions(model: ModelParts, tokens: int) -> None:
    """Such a text is not refused, since extrapolation is a subject of research."""
    if model.trained_length and tokens > (length := max(model.trained_length, model.seq_len or 0)):
        note_once(
            f"A text is longer than the {length:,} tokens that this model was trained on, so expect poor results."
        )


def without_spare_rows(model: M) -> M:
    """Released tables may be longer than the vocabulary."""
    known = len(model.tokenizer)
    flat = {name: leaf[:known] if name in _BY_TOKEN else leaf for name, leaf in flatten(model.params).items()}
    return dataclasses.replace(
        model, config=dataclasses.replace(model.config, vocab_size=known), params=unflatten(flat)
    )


def with_vocabulary(model: M, tokenizer: Tokenizer, seed: int = 0) -> M:
    """For a tokenizer that extends this model's. Old rows are kept, and so are old tokens' logits."""
    if len(tokenizer) == len(model.tokenizer) <= model.config.vocab_size:
        return dataclasses.replace(model, tokenizer=tokenizer)
    flat, draws, known = flatten(model.params), np.random.default_rng(seed), len(model.tokenizer)
    size = max(len(tokenizer), model.config.vocab_size)
    for name in filter(flat.__contains__, _BY_TOKEN):
        old = on_host(flat[name])
        # Round the mean, not zero: a trained model's logits can all be far below zero, and new tokens would win.
        noise = draws.normal(0, model.config.init_std * (old.ndim > 1), (len(tokenizer) - known, *old.shape[1:]))
        new = (old[:known].mean(axis=0) + noise).astype(old.dtype)
        flat[name] = np.concatenate([old[:known], new, old[len(tokenizer) :]])
    config = dataclasses.replace(model.config, vocab_size=size)
    return _placed(dataclasses.replace(model, config=config, params=unflatten(flat), tokenizer=tokenizer))


def with_backbone(model: M, config: Config, seed: int) -> M:
    """Every trained parameter of the backbone must find its place in the new one."""
    changed = dataclasses.replace(model, config=config)
    if not model.params:
        return changed
    trained, shapes = flatten(model.params["backbone"]), flatten(parameter_shapes(config)["backbone"])
    check_shapes(trained, {name: shapes[name] for name in trained if name in shapes}, "the model, with the new block,")
    new = sorted(shapes.keys() - trained.keys())
    if new:
        kinds = sorted({re.sub(r"layer_\d+", "layer_*", name) for name in new})
        note(f"{sum(shapes[name].size for name in new):,} new parameters start from fresh values: {', '.join(kinds)}.")

    @jax.jit
    def fresh() -> Params:
        params = Network(config).initial_params(seed, Network.__call__, np.zeros((1, 1), np.int32))
        return {name: flatten(params["backbone"])[name] for name in new}

    backbone = unflatten(trained | on_host(fresh()))
    return _placed(dataclasses.replace(changed, params=model.params | {"backbone": backbone}))


def evaluation_length(model: ModelParts) -> int:
    """The default. A score on positions that were never trained would measure something else."""
    length, context = model.trained_length, model.config.context
    if not length or length >= context:
        return context
    note_once(
        f"The length is {length:,}, the longest that this model was pretrained on; up to {context:,} may be given."
    )
    return length
