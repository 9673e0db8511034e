"""A resumed run reads its corpus by the rules that it began with, so that its data stays the same."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.stream import Stream
from gptbert.runs.folder import RunFolder

Streams = dict[str, tuple[Stream, float]]  # by name, each with its weight


def as_the_run_began(
    folder: RunFolder, annotator: Annotator, opened: Callable[[Annotator], tuple[Streams, Streams]]
) -> tuple[Streams, Streams]:
    """The training and the validation streams that `opened` gives."""
    # The release that began the run says which definition of a word is likely. The run's hashes of its data decide.
    record = folder.record()
    recorded = [each for part in ("data", "validation") for each in _described_streams(record, part)]
    old_words = "gptbert source" not in record["attempts"][0]["versions"]
    likely = opened(dataclasses.replace(annotator, old_words=old_words))
    if not _lookalikes(likely, recorded):
        return likely
    other = opened(dataclasses.replace(annotator, old_words=not old_words))
    return other if _lookalikes(other, recorded) < _lookalikes(likely, recorded) else likely


def _described_streams(record: dict[str, Any], part: str) -> list[dict[str, Any]]:
    """The folder may hold a run of another kind, which is refused later."""
    described = record["configuration"].get(part)
    return [each for each in described if isinstance(each, dict)] if isinstance(described, list) else []


def _lookalikes(parts: tuple[Streams, Streams], recorded: list[dict[str, Any]]) -> int:
    """How many streams have a recorded length but another content. Word boundaries change no length."""
    lengths, fingerprints = ({each.get(name) for each in recorded} for name in ("tokens", "fingerprint"))
    streams = [stream for part in parts for stream, _ in part.values()]
    return sum(len(stream) in lengths and stream.cache.fingerprint not in fingerprints for stream in streams)
