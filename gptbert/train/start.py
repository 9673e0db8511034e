"""The model that a run starts from: trained weights, or an architecture and a vocabulary."""

import dataclasses
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gptbert.console import note
from gptbert.errors import UsageError, require
from gptbert.model import Model, as_model
from gptbert.nn.config import Config
from gptbert.presets import PRESETS, preset
from gptbert.runs.folder import RunFolder
from gptbert.store.records import digest
from gptbert.store.weights import Params, checksums
from gptbert.tasks.parts import with_vocabulary
from gptbert.text.loading import load_tokenizer
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, for_fresh_weights, read_saved_tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.train.hooks import Hook
from gptbert.train.room import Demand
from gptbert.train.settings import Finetune, Training

TrainVocabulary = Callable[[VocabularyKind, int, bool], Tokenizer]

_FEW_TOKENS = 32


def starting_model(
    settings: Training, train: TrainVocabulary | None, folder: RunFolder | None, for_training: bool = False
) -> tuple[Model, dict[str, Any]]:
    """The model, and what identifies it when the run is resumed.

    `for_training` refuses a run that these devices cannot hold. Its data may be prepared or inspected anywhere.
    """
    needs_room = for_training and not (folder and folder.result())
    identity: dict[str, Any] = {"vocabulary": None, "initial_weights": None}
    if settings.model is not None:
        model = as_model(settings.model)
        if needs_room:
            Demand.of_settings(settings, model.config).require_room()
        identity |= weights_identity(model)
    else:
        config = settings.arch if isinstance(settings.arch, Config) else preset(str(settings.arch))
        if needs_room:  # the vocabulary may come out far smaller than `vocab_size`
            Demand.of_settings(settings, dataclasses.replace(config, vocab_size=_FEW_TOKENS)).require_room()
        kind: Any = (
            settings.tokenizer if settings.tokenizer is not None else {"gpt": "bpe", "bert": "wordpiece"}[config.family]
        )
        if kind in typing.get_args(VocabularyKind):
            if train is None:
                raise UsageError("A Trainer has no text to train a vocabulary on; give its data set's model as model.")
            lowercase = is_uncased(kind, settings.lowercase, config)
            identity["vocabulary"] = [kind, config.vocab_size, lowercase]
            tokenizer = _stored_vocabulary(folder, identity["vocabulary"]) or train(kind, config.vocab_size, lowercase)
        else:
            tokenizer = for_fresh_weights(kind if isinstance(kind, Tokenizer) else load_tokenizer(kind))
            require(
                config.vocab_size in (len(tokenizer), PRESETS.get(config.origin or config.name, Config()).vocab_size),
                f"vocab_size is {config.vocab_size} but the tokenizer has {len(tokenizer)}; leave vocab_size out.",
            )
        model = Model(dataclasses.replace(config, vocab_size=len(tokenizer)), {}, tokenizer)
    if identity["vocabulary"] is None:
        model = _as_the_run_began(model, settings, folder)
        uncased = model.tokenizer.lowercase
        require(
            settings.lowercase in (None, uncased),
            f"lowercase is {settings.lowercase}, but the vocabulary is {'un' * uncased}cased; leave lowercase out.",
        )
    return with_dropout(model, settings), identity | vocabulary_identity(model.tokenizer)


def model_for_trainer(settings: Training, given: Model | None, of_data: Model | None) -> tuple[Model, dict[str, Any]]:
    """Returns the model and its fingerprints. The data set's own model needs none, as the data set records it."""
    require(
        type(settings) is not Training or (settings.limit, settings.encoding) == (None, Training.encoding),
        "limit and encoding have no effect on a Trainer; give them to the data set.",
    )
    if isinstance(settings, Finetune):
        require(
            (settings.freeze_layers, settings.word_vectors, settings.keep, settings.patience)
            == (None, None, "last", None),
            "Only finetune applies freeze_layers, keep and patience, and freezes word_vectors. "
            "Give a Trainer a gptbert.Training, with freeze and hooks.",
        )
    if given is None:
        model, identity = starting_model(settings, None, None)
    else:
        model = with_dropout(given, settings)
        identity = {} if given is of_data else weights_identity(given) | vocabulary_identity(given.tokenizer)
    require(
        of_data is None
        or of_data.tokenizer is model.tokenizer
        or of_data.tokenizer.fingerprint == model.tokenizer.fingerprint,
        "The data set is in another vocabulary, perhaps with special tokens added; start from its `model`.",
    )
    return model, identity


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
    return [] if isinstance(settings.model, Model) else [_Release(model.params)]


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


def _stored_vocabulary(folder: RunFolder | None, request: list[Any]) -> Tokenizer | None:
    """A resumed run keeps the vocabulary it began with, whatever has become of the cache or the libraries."""
    if folder is None or not _has_begun(folder):
        return None
    return read_saved_tokenizer(folder.model) if folder.record()["configuration"].get("vocabulary") == request else None


def _as_the_run_began(model: Model, settings: Training, folder: RunFolder | None) -> Model:
    """A run that began before a tokenizer's usage was read goes on without it, so that its data stays the same."""
    if folder is None or not _has_begun(folder) or (stored := read_saved_tokenizer(folder.model)).usage.recorded:
        return model
    ids = range(min(len(stored), len(model.tokenizer)))  # the task may have added tokens
    same = stored.tokens(ids) == model.tokenizer.tokens(range(len(model.tokenizer)))
    same &= settings.model is not None or stored.lowercase == model.tokenizer.lowercase
    return with_vocabulary(model, stored, settings.seed) if same else model


def _has_begun(folder: RunFolder) -> bool:
    return (folder.model / DESCRIPTION).exists() and folder.has_progress
