"""Pretraining: a data set of running text, and the trainer on it."""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.tokens.order import Windows, window_count
from gptbert.data.tokens.phases import Phase, Reading
from gptbert.data.tokens.prepared import is_tokenised
from gptbert.data.tokens.stream import Stream
from gptbert.data.tokens.vocabulary import vocabulary_for
from gptbert.devices import hosts, stopping
from gptbert.devices.connecting import connect
from gptbert.errors import UsageError, require
from gptbert.hub.configs import write_config
from gptbert.model import Model
from gptbert.nn.config import Config
from gptbert.recipes import inheriting
from gptbert.recipes.corpora import Corpora, splits_of
from gptbert.recipes.streams import Streams, open_streams, spot_checks, token_root
from gptbert.runs.folder import RunFolder, run_context
from gptbert.runs.spec import CARRIED, Rules
from gptbert.settings import is_given
from gptbert.store.code import is_built_in
from gptbert.store.hub_data import pinning
from gptbert.store.records import Json
from gptbert.tasks.base import Batch, Layout, Objective
from gptbert.tasks.parts import for_task
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind
from gptbert.train.dataset import Dataset, batch_hash
from gptbert.train.earlier import Earlier, earlier_run
from gptbert.train.hyperparameters import batch_shape, require_within_context
from gptbert.train.result import Result, Validation
from gptbert.train.settings import IN_MEMORY, Pretrain, given_settings
from gptbert.train.start import release_loaded_weights, starting_model
from gptbert.train.trainer import Trainer

_VALIDATION_TOKENS = 2**18
_FIRST = np.zeros(1, np.int64)  # gives its shapes to a host that has no example


def pretrain(settings: Pretrain) -> Result:
    """Pretrains a model, or resumes the run in `settings.out`. On a finished run it only returns the result."""
    with run_context(settings.out, settings.cache) as (_, cache):
        settings = dataclasses.replace(settings, cache=cache)
        data = CorpusDataset(settings, earlier_run(settings), for_training=True)
        _note_if_not_exportable(data.model.config)
        hooks = release_loaded_weights(settings, data.model)
        return Trainer(settings, data.task, data, model=data.model, hooks=hooks).run()


def _note_if_not_exportable(config: Config) -> None:
    """Said before training, since it is too late afterwards. Nobody expects it of their own code or of an LSTM."""
    try:
        if config.attends and not (config.block or config.backbone):
            write_config(config)
    except UsageError as error:
        note(str(error))


def prepare(settings: Pretrain) -> dict[str, Any]:
    """Builds the vocabulary and the token caches that the run will need, and describes them.

    `caches` has the folder of each source's cache, which can be given as `data` in place of the text.
    """
    connect()
    with hosts.together(), stopping.listening():
        data = CorpusDataset(settings, earlier_run(settings))
    described = {"data": _fingerprints(data.training), "validation": _fingerprints(data.held_out)}
    caches = {name: str(stream.cache.folder) for name, (stream, _) in (data.training | data.held_out).items()}
    return {"vocabulary": len(data.model.tokenizer), **described, "caches": caches}


def inspect(settings: Pretrain, step: int) -> list[dict[str, Any]]:
    data = CorpusDataset(settings, earlier_run(settings))
    batch, tokenizer = data.batch(step - 1), data.model.tokenizer
    tokens_BT, chosen_BT = data.task.uncorrupted(batch)
    return [
        {
            "tokens": tokenizer.tokens(tokens_BT[row, :length]),
            "ids": tokens_BT[row, :length].tolist(),
            "text": tokenizer.decode(tokens_BT[row, :length]),
            "chosen": np.flatnonzero(chosen_BT[row]).tolist(),
            "inputs": tokenizer.tokens(batch["tokens"][row, :length]),
            **({"label": batch["labels"][row].tolist()} if "labels" in batch else {}),
        }
        for row, length in enumerate(batch["lengths"])
    ]


def _splits(given: Pretrain, corpora: Corpora, earlier: Earlier | None, model: Model) -> list[Json]:
    """A model that a run has pretrained counts as a trunk does."""
    carried = earlier.carried if earlier else {}
    if not earlier and model._run and (model._run / "run.json").exists():
        carried = RunFolder(model._run).spec().data.get(CARRIED, {})
    before = carried.get("settings", {}).get("validation")
    has_new_validation = is_given(given, "validation") and (
        before == IN_MEMORY or given_settings(given)["validation"] != before
    )
    return splits_of(corpora, carried.get("splits", []), not earlier or earlier.is_trunk, has_new_validation)


def _starting_model(
    settings: Pretrain, corpora: Corpora, earlier: Earlier | None, for_training: bool
) -> tuple[Model, dict[str, Any]]:
    """A token cache brings its vocabulary, unless the run has one that it trained when it was given the text."""
    is_fresh = settings.model is None and settings.branch_from is None and not (earlier and earlier.spec.vocabulary)
    if is_fresh and (own := corpora.own_vocabulary()):
        require(
            settings.tokenizer not in typing.get_args(VocabularyKind),
            f"A token cache has its own vocabulary, so no {settings.tokenizer} one is trained; leave tokenizer out.",
        )
        settings = dataclasses.replace(settings, tokenizer=own if settings.tokenizer is None else settings.tokenizer)

    def train(kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
        for corpus in corpora.all:
            require(
                not is_tokenised(corpus),
                f"{corpus.name} holds token ids, not text; give the --tokenizer that made it.",
            )
        return vocabulary_for(corpora.training, kind, size, lowercase, token_root(settings), corpora.holdout)

    return starting_model(settings, settings.objective, train, earlier, for_training)


def objective_batch(objective: Objective, layout: Layout, windows: Windows) -> Batch:
    batch = objective.batch(windows, layout)
    require({"tokens", "lengths"} <= batch.keys(), "An objective's batch must hold `tokens` and `lengths`.")
    layout.tokenizer.checked(batch["tokens"])
    return batch


class CorpusDataset(Dataset):
    """An objective's sequences, from a corpus or a mixture of them."""

    model: Model
    task: Objective
    steps: int

    def __init__(self, given: Pretrain, earlier: Earlier | None, for_training: bool = False) -> None:
        self._given, self._earlier = given, earlier
        settings, self._rules = inheriting.for_corpus(given, earlier), earlier.spec.rules if earlier else Rules()
        with pinning(earlier.carried.get("commits", {}) if earlier else {}) as self._commits:
            corpora = Corpora.of(settings, self._rules.holds_out_files)
            if not earlier or (earlier.is_trunk and is_given(given, "data")):  # a run that has begun keeps its data
                corpora.require_held_out()
            model, self._identity = _starting_model(settings, corpora, earlier, for_training)
            self._splits = _splits(given, corpora, earlier, model)
            self.task = inheriting.objective(given, model.config, earlier)
            self.model = dataclasses.replace(for_task(model, self.task), seq_len=None)
            self.batch_size, seq_len = batch_shape(settings, model.config, self.task)
            require_within_context(seq_len, model.config)
            require(
                settings.ramp_from is None or (settings.ramp_steps and settings.ramp_from <= self.batch_size),
                f"ramp_from needs ramp_steps, and must not be above the batch size of {self.batch_size}.",
            )
            self._layout, self._stride = (
                Layout(self.model.config, self.model.tokenizer, seq_len),
                self.task.stride(seq_len),
            )
            self.training, self.held_out = open_streams(settings, corpora, self.task, self._layout, earlier)
        self._settings = dataclasses.replace(
            settings,
            batch_size=self.batch_size,
            seq_len=seq_len,
            holdout=None if corpora.validation else corpora.holdout,
            validation_tokens=settings.validation_tokens or _VALIDATION_TOKENS,
        )
        self.main_metric = "min:validation_loss" if self.held_out else None
        self._streams = _by_content(self.training, seq_len)
        self._plan_reading()

    def _plan_reading(self) -> None:
        """Adds a phase, if the settings differ from those that the run or its trunk has had so far."""
        settings, earlier, carried = self._settings, self._earlier, self._earlier.carried if self._earlier else {}
        weights = {name: weight for name, (_, weight) in self._streams.items()}
        goes_on = earlier and "positions" in carried
        self._positions = carried["positions"] if goes_on else dict(self.model.corpus_positions)
        step = earlier.step if earlier and goes_on else 0
        self._phases = [each for each in carried["phases"] if each["step"] < step] if goes_on else []
        if earlier and earlier.is_trunk and not is_given(self._given, "data"):
            stored = [each["fingerprint"] for each in earlier.spec.data["sources"]]
            require(
                stored == [stream.cache.fingerprint for stream, _ in self.training.values()]
                or self.task.uses_boundaries != carried.get("boundaries"),
                f"The data of {earlier.folder} has changed since it was trained; to branch on to it, give it as data.",
            )
        require(
            not (earlier and earlier.is_trunk and 0 < settings.ramp_steps <= step)
            or settings.ramp_steps == self._phases[-1]["ramp_steps"],
            f"ramp_steps counts from the trunk's start, so it would end before this branch begins, at step {step}.",
        )
        shape = {"batch_size": self.batch_size, "ramp_steps": settings.ramp_steps, "ramp_from": settings.ramp_from or 1}
        phase = Phase(step=step, seed=int(settings.seed), weights=weights, length=self._mean_length(), **shape)
        if not self._phases or self._phases[-1] != dataclasses.asdict(phase) | {"step": self._phases[-1]["step"]}:
            self._phases = [*self._phases, dataclasses.asdict(phase)]
        self._reading = Reading(self._positions, self._phases)
        self.steps = self._reading.steps_for(settings.tokens) if settings.tokens else settings.steps
        self.keep_steps = tuple(map(self._reading.steps_for, settings.keep_tokens))
        reached = self._reading.positions(max(step, self.steps))
        begun = {*self._positions, *(name for each in self._phases if each["step"] < step for name in each["weights"])}
        for (name, (stream, _)), content in zip(self.training.items(), weights, strict=True):
            epochs = reached[content]["count"] / window_count(stream, self._stride)
            anew = " It starts afresh, whatever an earlier phase has read of it." * bool(begun and content not in begun)
            note(f"{name}: {len(stream):,} tokens in {stream.documents:,} document(s), for {epochs:.3g} epochs.{anew}")

    def _mean_length(self) -> float:
        """Of a sequence without its padding, from a sample. Only the end of a corpus cuts packed text short."""
        share, seq_len = 0.0, self._layout.seq_len
        for stream, weight in self.training.values():
            rows = np.arange(spot_checks(stream) if self.task.uses_boundaries else 1)
            lengths = self._sample(stream, rows, 0, 0)["lengths"]
            share += weight * (lengths.mean() / seq_len if self.task.uses_boundaries else 1)
        if share < 0.75:
            note(
                f"Documents are short, so sequences are {share:.0%} full and an epoch reads about that much; "
                "lower seq_len."
            )
        return seq_len * (1 if share > 0.98 else round(float(share), 3))

    def _sample(self, stream: Stream, rows: np.ndarray, step: int, progress: float) -> Batch:
        windows = Windows.numbered(stream, self._stride, rows, 0, "sample", few=True)
        return objective_batch(self.task, self._layout, dataclasses.replace(windows, step=step, progress=progress))

    def batch(self, step: int) -> Batch:
        return self.part(step, np.arange(self._reading.at(step).size(step)))

    def part(self, step: int, examples: np.ndarray) -> Batch:
        examples, parts, order = examples[examples < self._reading.at(step).size(step)], [], []
        for name, position, places, counts in self._reading.rows(step, examples if len(examples) else _FIRST):
            require(
                name in self._streams, f"Step {step + 1:,} read other data, or at another length, than these settings."
            )
            stream = self._streams[name][0]
            counts = position.in_order(counts, window_count(stream, self._stride), self._stride)
            windows = Windows.numbered(stream, self._stride, counts, position.seed, position.order)
            windows = dataclasses.replace(windows, step=step, progress=min(1, step / self.steps))
            parts.append(objective_batch(self.task, self._layout, windows))
            order.append(places)
        if len(parts) == 1:
            return {name: array[: len(examples)] for name, array in parts[0].items()}
        in_order = np.argsort(np.concatenate(order))
        return {name: np.concatenate([part[name] for part in parts])[in_order] for name in parts[0]}

    def validate(self, trainer: Trainer) -> Validation:
        """`loss` is that of the tokens alone, and every source counts the same, so that all arms compare."""
        if not self.held_out:
            return Validation()
        metrics: dict[str, float] = {}
        each: dict[str, float] = {}
        count, named, as_trained = 0, self._settings.validation is not None, self._rules.validates_on_training_loss
        for name, (stream, weight) in self.held_out.items():
            size = min(window_count(stream, self._stride), -(-(self._settings.validation_tokens or 0) // self._stride))
            means, count = trainer.mean_losses(self._validation_batches(stream, size)), count + size
            if not as_trained:
                means["loss"], weight = means.get("token_loss", means["loss"]), 1 / len(self.held_out)
            metrics = {term: metrics.get(term, 0) + weight * mean for term, mean in means.items()}
            each |= {f"{term}/{name}": mean for term, mean in means.items() if named or len(self.held_out) > 1}
        held, trained = (sum(len(stream) for stream, _ in part.values()) for part in (self.held_out, self.training))
        source = ", ".join(self.held_out) if named else f"a held-out {held / (held + trained):.1%} of the data"
        protocol = f"losses in nats on {count:,} sequences of {self._layout.seq_len} tokens of {source}"
        return Validation(metrics | each, count, protocol)

    def _validation_batches(self, stream: Stream, size: int) -> Iterator[Batch]:
        """The same sequences and masks every time, whatever the run's seed and batch size."""
        for first in range(0, size, self.batch_size):
            numbers = np.arange(first, min(size, first + self.batch_size))
            windows = Windows.numbered(stream, self._stride, numbers, 0, "validation", few=True)
            yield objective_batch(self.task, self._layout, windows)

    def example_shape(self) -> tuple[int, int]:
        return 1, self._layout.seq_len

    def record(self, steps: int) -> dict[str, Any]:
        settings, stream = self._settings, next(iter(self.training.values()))[0]
        moments = {} if is_built_in(self.task) else {0: 0, 100: 0.25, 1000: 0.5, 100_000: 1}  # steps, and progress
        samples = {str(at[0]): batch_hash(self._sample(stream, np.arange(32), *at)) for at in moments.items()}
        carried = inheriting.carried(self._given, settings, self._given.objective, self.task, self._commits)
        reading = {"positions": self._positions, "phases": self._phases, "boundaries": self.task.uses_boundaries}
        return self._identity | {
            "seed": settings.seed,
            "task": self.task,
            "steps": self.steps,
            "sources": _fingerprints(self.training),
            "validation": _fingerprints(self.held_out),
            "validation_tokens": settings.validation_tokens,
            "ramp": [settings.ramp_steps, settings.ramp_from],
            "samples": samples,
            CARRIED: carried | reading | {"splits": self._splits},
        }

    def for_run(self, earlier: Earlier | None) -> "CorpusDataset":
        require(
            bool(self._given.branch_from) == bool(earlier and (earlier.is_trunk or earlier.spec.parent)),
            "For a branch, give branch_from both in the data set's settings and in the Trainer's.",
        )
        return self if earlier == self._earlier else CorpusDataset(self._given, earlier)


def _by_content(streams: Streams, seq_len: int) -> Streams:
    """Under the names that their positions have, wherever their files are and whichever run reads them."""
    named: Streams = {}
    for stream, weight in streams.values():
        name = f"{stream.cache.fingerprint}, {len(stream)} tokens, length {seq_len}"
        named[name + "'" * sum(each.startswith(name) for each in named)] = stream, weight
    return named


def _fingerprints(streams: Streams) -> list[dict[str, Any]]:
    return [
        {
            "fingerprint": stream.cache.fingerprint,
            "tokens": len(stream),
            "documents": int(stream.documents),
            "weight": weight,
        }
        for stream, weight in streams.values()
    ]
