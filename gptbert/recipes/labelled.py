"""The examples of a fine-tuning, read and tokenised only when they are not in the cache."""

import dataclasses
import functools
import gc
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gptbert.builtin import TASKS
from gptbert.console import note, recorded_notes, working
from gptbert.data.datasets.examples import Example, with_extra_columns
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.inference.predicting import Encoded, task_of
from gptbert.metrics.overlap import text_hashes
from gptbert.model import Model
from gptbert.nn.config import Config, as_tuples
from gptbert.recipes import dev_sets
from gptbert.recipes.dev_sets import DevSet
from gptbert.recipes.encoding_cache import EncodingCache
from gptbert.recipes.sampling import sampled
from gptbert.store.code import is_plain
from gptbert.store.records import digest
from gptbert.tasks.base import Layout, Row, Supervised
from gptbert.tasks.batching import row_lengths
from gptbert.tasks.packed import PackedRows
from gptbert.tasks.supervised.labels import refuse_indices
from gptbert.text.tokenizer import Tokenizer
from gptbert.train.settings import Finetune
from gptbert.train.start import check_coverage

_SHOWN = 600  # characters of an example


class LabelledExamples:
    """Call `fitted`, and then `encode`. The `summary` then stands for the rows, which a finished run never needs."""

    summary: dict[str, Any]

    def __init__(self, settings: Finetune, cache: EncodingCache, source: Source, dev: dict[str, Source]) -> None:
        self.source, self.dev_sources = source, dev
        self._reader, self._cache, self._keeps_head = settings.task, cache, settings.keep_head
        self._sample = settings.sample and (settings.sample, settings.seed)
        # A user's own task may read anything, so its rows are made afresh each time.
        self._is_cached = type(settings.task) in TASKS.values() and all(map(is_plain, _fields(settings.task).values()))
        self._rows: Sequence[Row] | None = None
        for source in (self.source, *self.dev_sources.values()):
            self._key([source])  # a file is hashed before it is read, so that a change between the two is noticed

    @functools.cached_property
    def examples(self) -> list[Example]:
        if not self._sample:
            return self._all_examples
        examples = sampled(self._all_examples, *self._sample, self._reader.strata(self._all_examples))
        note(f"Training on a random sample of {len(examples):,} of {len(self._all_examples):,} examples.")
        return examples

    @functools.cached_property
    def _all_examples(self) -> list[Example]:
        with working(f"Reading {self.source.name}"), _no_garbage_collection():
            return with_extra_columns(self._reader.read(self.source), self.source, self._reader.extra_columns)

    @functools.cached_property
    def _dev_examples(self) -> dict[str, list[Example]]:
        return {name: self._reader.read(each) for name, each in self.dev_sources.items()}

    def fitted(self, task: Supervised, config: Config) -> Supervised:
        def fit() -> Supervised:
            return (task.before_sampling(self._all_examples) if self._sample else task).fitted(self.examples, config)

        if not (key := self._key([self.source], "task", self._sample, task, _without_dropout(config))):
            return fit()
        return _with_fields(task, self._cache.entry(key, lambda: _fields(fit())))

    def declares_classes(self) -> bool:
        key = self._key([self.source], "classes", self._reader)
        return self._cache.entry(key, lambda: bool(self._all_examples[0].classes))

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """Of the training examples' texts."""
        name = f"{self._rows_key}.hashes"
        if self._rows_key and (kept := self._cache.arrays(name, self.summary["hashes"])):
            return kept["hashes"]
        with recorded_notes(unprinted=self._cache.repeated):
            return text_hashes(example.texts for example in self.examples)

    def scored_set(
        self, name: str, origin: str, examples: Sequence[Example], role: str, **others: np.ndarray
    ) -> DevSet:
        """A dev or a test set, with the count of its examples that the training set or `others` have too."""
        if self._model.columns.unordered:
            refuse_indices(self._model.task, examples)
        encoded = Encoded.of(self._model, examples, f"{role} examples")
        overlap = dev_sets.counted_overlap(origin, encoded, {"training": self.hashes} | others)
        return DevSet(name, origin, encoded, overlap)

    def encode(self, model: Model) -> Model:
        """Returns the model, whose task has learned what it needs from the rows."""
        layout = [model.task, _without_dropout(model.config), model.tokenizer.fingerprint, model.seq_len]
        layout += [model.columns.unordered]
        self._unsized, self._rows_key = model, self._key([self.source], "rows", self._sample, *layout)
        self._sized = task_of(model)
        self.summary = self._cache.entry(self._rows_key, self._encode)
        task = _with_fields(self._sized, self.summary["task"]) if self._rows_key else self._sized
        self._model = dataclasses.replace(model, task=task)
        key = self._key([self.source, *self.dev_sources.values()], "dev", self._sample, task, *layout)
        self.dev_record = self._cache.entry(key, lambda: list(map(dev_fingerprint, self.dev)))
        return self._model

    @property
    def rows(self) -> Sequence[Row]:
        if self._rows is None and self._rows_key:
            arrays = self._cache.arrays(f"{self._rows_key}.safetensors", self.summary["checksum"])
            self._rows = PackedRows(arrays) if arrays else None
        if self._rows is None:
            with recorded_notes(unprinted=self._cache.repeated):
                same = self._encode()["record"] == self.summary["record"]
            require(same, f"{self.source.name} changed while it was read; run the command again.")
        assert self._rows is not None
        return self._rows

    @functools.cached_property
    def dev(self) -> list[DevSet]:
        with recorded_notes(unprinted=self._cache.repeated):
            return [
                self.scored_set(name, self.dev_sources[name].name, each, "dev")
                for name, each in self._dev_examples.items()
            ]

    def _key(self, sources: list[Any], *behind: Any) -> str | None:
        return self._cache.key(sources, *behind) if self._is_cached else None

    def _encode(self) -> dict[str, Any]:
        model, examples = self._unsized, self.examples
        _ = self._dev_examples  # a mistake in them must not wait for the long work
        if model.columns.unordered and self._keeps_head:
            refuse_indices(model.task, examples)
        with working(f"Encoding {len(examples):,} training examples"), _no_garbage_collection():
            encoded = Encoded.of(model, examples, "training examples", training=True)
            require(rows := encoded.rows, f"{self.source.name} has nothing to train on.")
            self._sized = task_of(model).sized(rows, Layout(model.config, model.tokenizer, encoded.seq_len))
            check_coverage(model.tokenizer, np.concatenate([_real_tokens(row) for row in rows]), self.source.name)
            if empty := [example for example in examples if not any(example.texts) or not example.texts[-1]]:
                note(f"{empty[0].where} has an empty text, as do {len(empty) - 1:,} other training examples.")
            shown = as_text(seen_by_model(rows[0], examples, model.tokenizer), _SHOWN)
            note(f"The first training example, as the model sees it:\n{shown}")
            shape = [int(np.prod(rows[0].arrays["tokens"].shape[:-1])), max(row_lengths(rows))]
            summary: dict[str, Any] = {"record": _fingerprint(rows), "shape": shape}
            self._rows = rows
            if not self._rows_key:
                return summary
            self._rows = PackedRows.of(rows)
            self.hashes = text_hashes(example.texts for example in examples)
            summary["checksum"] = self._cache.keep_arrays(f"{self._rows_key}.safetensors", self._rows.arrays)
            summary["hashes"] = self._cache.keep_arrays(f"{self._rows_key}.hashes", {"hashes": self.hashes})
        del self.examples, self._all_examples  # they take several times the memory of the rows
        return summary | {"task": _fields(self._sized)}


def seen_by_model(row: Row, examples: Sequence[Example], tokenizer: Tokenizer) -> dict[str, Any]:
    """A row's tokens, with a list for each of its sequences, and its example's label."""
    ids_ST, lengths_S = np.atleast_2d(row.arrays["tokens"]), row.fixed.get("sequence_lengths")
    sequences = list(ids_ST) if lengths_S is None else [ids[:n] for ids, n in zip(ids_ST, lengths_S, strict=True) if n]
    example = examples[row.example]
    return {
        "where": example.where.rstrip(","),
        "tokens": [tokenizer.tokens(ids) for ids in sequences],
        "ids": [ids.tolist() for ids in sequences],
        "label": example.label,
        "truncated": bool(row.truncated),
    }


def as_text(seen: dict[str, Any], most: int | None = None) -> str:
    lines = [*(" ".join(tokens) for tokens in seen["tokens"]), f"label: {seen['label']!r}"]
    lines = [f"{line[: most // 2]} ... {line[-most // 2 :]}" if most and len(line) > most else line for line in lines]
    return "\n".join(f"  {line}" for line in lines)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Millions of small objects are made and kept, and Python would search them all for cycles again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fields(task: Any) -> dict[str, Any]:
    return {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}


def _with_fields(task: Any, fields: dict[str, Any]) -> Supervised:
    return dataclasses.replace(task, **{name: as_tuples(value) for name, value in fields.items()})


def _without_dropout(config: Config) -> Config:
    """So that a sweep over dropout shares its rows."""
    return dataclasses.replace(config, dropout=0.0, attention_dropout=0.0)


def _real_tokens(row: Row) -> np.ndarray:
    tokens, lengths = row.arrays["tokens"], row.fixed.get("sequence_lengths")
    return tokens.ravel() if lengths is None else tokens[np.arange(tokens.shape[1]) < lengths[:, None]]


def _fingerprint(rows: Sequence[Row]) -> dict[str, Any]:
    checksum = hashlib.sha256()
    for row in rows:
        checksum.update(
            b"".join([np.asarray(array).tobytes() for array in (*row.arrays.values(), *row.fixed.values())])
        )
    return {"fingerprint": checksum.hexdigest()[:16], "rows": len(rows)}


def dev_fingerprint(dev: DevSet) -> dict[str, Any]:
    return _fingerprint(dev.encoded.rows) | {"labels": digest([example.label for example in dev.encoded.examples])}
