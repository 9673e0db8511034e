"""The model that a run starts from: trained weights, a trunk's checkpoint, or an architecture and a vocabulary."""

import dataclasses
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gptbert import saved
from gptbert.console import note
from gptbert.errors import UsageError, require
from gptbert.migration.vocabularies import as_stored_without_usage
from gptbert.model import Model, as_model, load
from gptbert.nn.config import Config, as_tuples
from gptbert.presets import left_to_preset, preset, recipe_of
from gptbert.runs.folder import RunFolder
from gptbert.runs.spec import Spec
from gptbert.store.files import as_folder
from gptbert.store.records import digest, name_of
from gptbert.store.weights import Params, checksums
from gptbert.tasks.base import Task
from gptbert.text.loading import load_tokenizer
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, for_fresh_weights, read_saved_tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.train.earlier import Earlier, trunk_folder
from gptbert.train.hooks import Hook
from gptbert.train.room import Demand
from gptbert.train.settings import Training

TrainVocabulary = Callable[[VocabularyKind, int, bool], Tokenizer]

IDENTITY = ("vocabulary", "vocabulary_fingerprint", "initial_weights")
_FEW_TOKENS = 32


def starting_model(
    settings: Training,
    task: Task | None,
    train: TrainVocabulary | None,
    earlier: Earlier | None,
    for_training: bool = False,
) -> tuple[Model, dict[str, Any]]:
    """The model, and its part of the spec.

    `for_training` refuses a run that these devices cannot hold. Its data may be prepared or inspected anywhere.
    """
    needs_room = for_training and not RunFolder(settings.out).result()
    identity: dict[str, Any] = dict.fromkeys(IDENTITY)
    if settings.branch_from is not None:
        assert earlier is not None
        return with_dropout(_of_trunk(settings, task, earlier), settings), identity
    has_begun = earlier and (earlier.folder / "model" / DESCRIPTION).exists()
    stored = read_saved_tokenizer(earlier.folder / "model") if earlier and has_begun else None
    if settings.model is not None:
        model, began = as_model(settings.model), earlier and earlier.spec.source
        if began and model.source and isinstance(settings.model, str) and began[0] == model.source.name:
            has_moved = began[1] != model.source.commit and began[2] == settings.model
            model = load(began[0], revision=began[1]) if has_moved else model  # a run keeps the commit that it got
        if needs_room:
            Demand.of_settings(settings, model.config).require_room()
        identity |= weights_identity(model)
    else:
        config = as_begun(_architecture(settings), earlier)
        if needs_room:  # the vocabulary may come out far smaller than `vocab_size`
            Demand.of_settings(settings, dataclasses.replace(config, vocab_size=_FEW_TOKENS)).require_room()
        kind: Any = settings.tokenizer
        if kind is None:
            kind = recipe_of(config).vocabulary or {"gpt": "bpe", "bert": "wordpiece"}[config.family]
        if kind in typing.get_args(VocabularyKind):
            if train is None:
                raise UsageError("A Trainer has no text to train a vocabulary on; give its data set's model as model.")
            request = identity["vocabulary"] = [kind, config.vocab_size, is_uncased(kind, settings.lowercase, config)]
            # A resumed run keeps the vocabulary it began with, whatever has become of the cache or the libraries.
            tokenizer = stored if stored and earlier and earlier.spec.vocabulary == request else train(*request)
        else:
            tokenizer = for_fresh_weights(kind if isinstance(kind, Tokenizer) else load_tokenizer(kind))
            require(
                config.vocab_size in (len(tokenizer), recipe_of(config).fields.get("vocab_size", Config.vocab_size)),
                f"vocab_size is {config.vocab_size} but the tokenizer has {len(tokenizer)}; leave vocab_size out.",
            )
        model = Model(_with_defaults(config, {"vocab_size": len(tokenizer)}), {}, tokenizer)
    if identity["vocabulary"] is None:
        model = as_stored_without_usage(model, stored, settings.seed, is_trained=settings.model is not None)
        uncased = model.tokenizer.lowercase
        require(
            settings.lowercase in (None, uncased),
            f"lowercase is {settings.lowercase}, but the vocabulary is {'un' * uncased}cased; leave lowercase out.",
        )
    return with_dropout(model, settings), identity | vocabulary_identity(model.tokenizer)


def _architecture(settings: Training) -> Config:
    return settings.arch if isinstance(settings.arch, Config) else preset(str(settings.arch))


def as_begun(config: Config, earlier: Earlier | None) -> Config:
    """The fields that the user left to the preset are as they were when the run began."""
    if earlier is None or earlier.spec.preset != recipe_of(config).preset:
        return config
    spec = earlier.spec
    stored = spec.arch | {"vocab_size": spec.vocabulary[1] if spec.vocabulary else config.vocab_size}
    left = [name for name in left_to_preset(config) if f"arch.{name}" in spec.defaults]
    return _with_defaults(
        config, {name: as_tuples(stored[name]) for name in left if not isinstance(stored[name], dict)}
    )


def _with_defaults(config: Config, fields: dict[str, Any]) -> Config:
    """With those fields changed. The ones that were left to the preset still count as that."""
    left = {name: fields.get(name, getattr(config, name)) for name in left_to_preset(config)}
    recipe = config.recipe and dataclasses.replace(config.recipe, fields=left)
    return dataclasses.replace(config, **fields, recipe=recipe)


def _of_trunk(settings: Training, task: Task | None, earlier: Earlier) -> Model:
    """`arch` or `model` may bring a user's own code, and change what needs no new weights."""
    trunk = trunk_folder(settings.branch_from or "", settings.out)
    began = RunFolder(trunk).record()["attempts"][-1]["settings"]
    for name in ("model", "tokenizer", "lowercase"):
        given = getattr(settings, name)
        require(
            given is None or isinstance(given, Model) or began.get(name) in (given, str(given)),
            f"A branch goes on with its trunk's weights and vocabulary; leave {name} out.",
        )
    wanted = _architecture(settings) if settings.arch else getattr(settings.model, "config", None)
    own: dict[str, Any] = {"config": wanted, "block": wanted and wanted.block, "backbone": wanted and wanted.backbone}
    recorded = saved.user_code_of(trunk).get("task")
    own["task"] = task if recorded and recorded.name == name_of(type(task)) else None
    if earlier.is_trunk:
        model = load(trunk, step=earlier.step, mesh=settings.mesh, **own)
    else:  # its own checkpoint has the weights
        model = Model(**vars(saved.without_weights(trunk / "model", own)))
    model = dataclasses.replace(model, task=own["task"] or model.task)  # its head stays, whatever its settings are now
    if wanted is None:
        return model
    is_same_preset = settings.arch and wanted.name == model.config.name
    same = ["name", "vocab_size", "recipe", *(left_to_preset(wanted) if is_same_preset else ())]
    changes = {name: value for name, value in vars(wanted).items() if value != getattr(model.config, name, None)}
    model = model.with_config(**{name: value for name, value in changes.items() if name not in same})
    given = settings.model
    if isinstance(given, Model) and earlier.is_trunk and "backbone" in given.params:
        # The trunk's first or last model may only be there to bring its code and its configuration.
        is_trunks = (
            (held := _layers_of(given)) == _layers_of(model)
            or weights_identity(given)["initial_weights"] == _first_weights(earlier.spec)
            or (settings.branch_step is not None and held == _layers_of(load(trunk, mesh=settings.mesh, **own)))
        )
        require(
            is_trunks and len(given.tokenizer) <= len(model.tokenizer),
            f"This branch starts from step {earlier.step:,} of its trunk, and the given model has other weights or "
            "more tokens. Choose the checkpoint with branch_step, or leave out either model or branch_from.",
        )
    return model


def _first_weights(spec: Spec) -> str | None:
    """Those of the earliest trunk that is still there."""
    while spec.parent and (as_folder(spec.parent.run) / "run.json").exists():
        earlier = RunFolder(spec.parent.run).spec()
        if earlier.first_step >= spec.first_step:  # that folder now holds another run
            return earlier.initial_weights
        spec = earlier
    return spec.initial_weights


def _layers_of(model: Model) -> dict[str, int]:
    """Checksums of the weights that `with_config` leaves as they are."""
    return checksums({name: each for name, each in model.params["backbone"].items() if name != "positions"})


@dataclasses.dataclass
class _Release(Hook):
    params: Params

    changes_results = False

    def start(self, trainer: Any) -> None:
        for leaf in jax.tree.leaves([self.params.get(name) for name in trainer.state["params"]]):
            if isinstance(leaf, jax.Array):
                leaf.delete()

    def is_due(self, trainer: Any, step: int) -> bool:
        return False


def release_loaded_weights(settings: Training, model: Model) -> list[Hook]:
    """Weights that were loaded for this run alone are freed once the trainer has its copy."""
    return [] if isinstance(settings.model, Model) and not settings.branch_from else [_Release(model.params)]


def with_dropout(model: Model, settings: Training) -> Model:
    require(
        model.config.attends or not settings.attention_dropout,
        "This backbone has no attention; leave attention_dropout out.",
    )
    attention = settings.dropout if settings.attention_dropout is None else settings.attention_dropout
    rates: dict[str, Any] = {"dropout": settings.dropout, "attention_dropout": attention}
    config = dataclasses.replace(model.config, **{name: rate for name, rate in rates.items() if rate is not None})
    return dataclasses.replace(model, config=config, stored_as="float32")


def weights_identity(model: Model) -> dict[str, str]:
    return {"initial_weights": digest(checksums(model.params))}


def vocabulary_identity(tokenizer: Tokenizer) -> dict[str, str]:
    return {"vocabulary_fingerprint": digest(tokenizer.tokens(range(len(tokenizer))))}


def check_coverage(tokenizer: Tokenizer, ids: np.ndarray, name: str) -> None:
    """Text in another script becomes a sequence of unknown tokens, which a model predicts perfectly."""
    unknown = np.mean(ids[~tokenizer.is_control[ids]] == tokenizer.specials.get("unk", -1)) if ids.size else 0
    message = f"The vocabulary does not know {unknown:.0%} of the tokens of {name}"
    require(not unknown > 0.5, f"{message}; use a model or a tokenizer made for its language.")
    if unknown > 0.01:
        note(f"{message}.")


def is_uncased(kind: VocabularyKind, lowercase: bool | None, config: Config) -> bool:
    """By default BERT's vocabulary is uncased, and a recurrent model's is cased."""
    return kind == "wordpiece" and config.attends if lowercase is None else lowercase
