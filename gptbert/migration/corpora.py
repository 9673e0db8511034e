"""Runs of formats 1 and 2 shard and shuffle a corpus whole. They hold hashes of its tokens, so this never changes."""

import dataclasses
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.console import note
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.blocks import LocalCopy
from gptbert.data.tokens.building import built, cache_for, is_built, reading_options, text_rules
from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.prepared import is_tokenised, prepared_folder, vocabulary_of
from gptbert.data.tokens.shards import Tokenising
from gptbert.data.tokens.stream import Stream
from gptbert.devices import hosts
from gptbert.migration import words
from gptbert.store import remote
from gptbert.store.files import cache_root, local_cache_root
from gptbert.store.records import Json, digest

Streams = dict[str, tuple[Stream, float]]


def opened_as_stored(
    rules: str, data: Json, opened: Callable[[Any], tuple[Streams, Streams]]
) -> tuple[Streams, Streams]:
    """The release that began the run says which definition of a word is likely. The run's hashes of its data decide."""
    recorded = [*data.get("sources", ()), *data.get("validation", ())]
    likely = opened(functools.partial(_cache_for, rules == "first word rules"))
    if not _lookalikes(likely, recorded):
        return likely
    other = opened(functools.partial(_cache_for, rules != "first word rules"))
    return other if _lookalikes(other, recorded) < _lookalikes(likely, recorded) else likely


def _lookalikes(parts: tuple[Streams, Streams], recorded: list[Json]) -> int:
    """How many streams have a recorded length but another content. Word boundaries change no length."""
    lengths, fingerprints = ({each[name] for each in recorded} for name in ("tokens", "fingerprint"))
    streams = [stream for part in parts for stream, _ in part.values()]
    return sum(len(stream) in lengths and stream.cache.fingerprint not in fingerprints for stream in streams)


class _FirstAnnotator(Annotator):
    def word_numbers(self, text: str) -> np.ndarray:
        return words.word_numbers(text, self.segmenter)


def _cache_for(has_first_words: bool, corpus: Corpus, annotator: Annotator, root: Path) -> TokenCache:
    """With the name and the shards of format 1."""
    if (folder := prepared_folder(corpus)) and not vocabulary_of(folder):  # the run's hash shows that it is right
        return _ShuffledWhole(folder)
    if is_tokenised(corpus):
        return _ShuffledWhole(cache_for(corpus, annotator, root).folder)
    kind = _FirstAnnotator if has_first_words else Annotator
    annotator = dataclasses.replace(kind(**vars(annotator)), boundaries=True)
    key = [corpus.identity(), text_rules(corpus, annotator, 1) + ["word rules 2"] * (not has_first_words)]
    if hosts.count() == 1 and is_built(usual := cache_root() / "tokens" / digest(key)):
        return _ShuffledWhole(usual)  # it was there, even for a run on a bucket
    job = functools.partial(Tokenising, corpus, annotator, [corpus.portions()])
    return _ShuffledWhole(built(corpus, key, root, job, reading_options(corpus, annotator)).folder)


class _ShuffledWhole(TokenCache):
    """At any size, so every block is in use all the time."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.is_large, self._by_range, size = False, False, self._first_bytes[-1] + 8 * self.documents
        if isinstance(self._blocks, LocalCopy) and size > self._blocks.capacity:
            (root := local_cache_root()).mkdir(parents=True, exist_ok=True)
            self._blocks.capacity, self._by_range = size, size > shutil.disk_usage(root).free / 2
            if self._by_range:
                note(f"The token cache is too large for this disk, so each batch is read from {self.folder}.")

    def _fill(self, parts: list[tuple[memoryview, tuple[int, int], int]]) -> None:
        if not (self._by_range and parts):
            return super()._fill(parts)
        starts = [(self._file(file).path, block * self._block_bytes + offset) for _, (file, block), offset in parts]
        ranges = [(path, at, at + len(out)) for (path, at), (out, _, _) in zip(starts, parts, strict=True)]
        for (out, _, _), content in zip(parts, remote.read_ranges(ranges), strict=True):
            out[:] = content
        return None
