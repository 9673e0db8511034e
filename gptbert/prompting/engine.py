"""The three kinds of request: score a continuation, score a whole text, generate until a stop."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.inference import filling, generating, scoring
from gptbert.inference.caching import Ids, require_causal
from gptbert.inference.runner import Runner
from gptbert.inference.sampling import Decoding
from gptbert.inference.scoring import Likelihood
from gptbert.metrics.scores import Scores
from gptbert.settings import check_fields
from gptbert.tasks.formats import frame_of
from gptbert.tasks.prompts import Request, encode_pair
from gptbert.text.tokenizer import Tokenizer, document_opening

_WINDOWS_AT_ONCE = 2048


@dataclasses.dataclass(frozen=True)
class Engine:
    runner: Runner
    context: int  # the most tokens that the model reads at once

    @property
    def tokenizer(self) -> Tokenizer:
        return self.runner.model.tokenizer

    @property
    def opening(self) -> Ids:
        return () if self.is_encoder else document_opening(self.tokenizer)

    @property
    def given(self) -> int:
        """How many tokens of a text with its opening are not scored."""
        return len(self.opening) or int(not self.is_encoder)

    @property
    def opening_name(self) -> str:
        """For a protocol."""
        is_end = self.opening == (self.tokenizer.specials.get("end"),)
        return "the end token" if is_end else "".join(self.tokenizer.tokens(self.opening))

    @property
    def is_encoder(self) -> bool:
        return self.runner.model.config.attention == "bidirectional"

    @property
    def measure(self) -> str:
        """What `score` gives, for a protocol."""
        return "pseudo-log-likelihood" if self.is_encoder else "log-probability"

    @property
    def room(self) -> int:
        """For a context and its continuation. An encoder adds special tokens, and a decoder never reads the last."""
        if not self.is_encoder:
            return self.context + 1
        frame = frame_of(self.tokenizer, self.runner.model.config)
        return self.context - len(frame.opening + frame.closing)

    def encode(self, context: str, continuation: str, room: int, cut: int = 0) -> Request:
        return encode_pair(self.tokenizer, context, continuation, room, cut, opened=not self.is_encoder)

    def score(self, requests: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
        if self.is_encoder:
            return filling.pseudo_likelihoods(self.runner, requests)
        require_causal(self.runner.model, "Scoring a text")
        return scoring.score(self.runner, requests)

    def score_texts(self, texts: Sequence[str], stride: int | None = None) -> list[list[Likelihood]]:
        """For each text, its windows. Each token is scored once; the first follows the opening, if there is one."""
        stride = stride or self.context
        require(stride <= self.context, f"stride {stride} is over the length of {self.context}, so it would skip text.")
        require((room := self.room) > 0, f"seq_len {self.context} leaves no room for text; raise it.")
        windows = (
            (number, window)
            for number, ids in enumerate(self.tokenizer.encode_batch(texts))
            for window in _windows((*self.opening, *ids.tolist()), self.given, room - 1, min(stride, room))
        )
        found: list[list[Likelihood]] = [[] for _ in texts]
        while part := list(itertools.islice(windows, _WINDOWS_AT_ONCE)):  # a short stride makes very many
            for (number, _), each in zip(part, self.score([window for _, window in part]), strict=True):
                found[number].append(each)
        require(any(found), "The text has no tokens to score; give more.")
        return found

    def generate(self, prompts: Sequence[Ids], decoding: Decoding) -> list[str]:
        return generating.generate(self.runner, prompts, decoding)


def _windows(ids: Ids, given: int, context: int, stride: int) -> Iterator[tuple[Ids, Ids]]:
    """Every window but a text's only one is full, so the last reaches further back."""
    done = given
    while done < len(ids):
        stop = min(len(ids), context + 1 if done == given else done + stride)
        yield ids[max(0, stop - 1 - context) : done], ids[done:stop]
        done = stop


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkRun:
    """What a benchmark is asked to do."""

    engine: Engine
    source: Source
    train: Source | None  # examples to show, or to tune a threshold on
    shots: int
    shared_shots: bool
    seed: int

    def refuse_shots(self, name: str, train: bool = True) -> None:
        require(not self.shots, f"{name} has no prompt to put examples in; leave shots out.")
        require(not (train and self.train), f"{name} uses no training examples; leave train out.")


@dataclasses.dataclass(frozen=True)
class ScoredItems:
    scores: Scores
    count: int
    records: list[dict[str, Any]]  # every prompt and answer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark(abc.ABC):
    split: ClassVar[str] = "validation"  # what a TFDS name alone means
    needs_causal_attention: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(self)

    @abc.abstractmethod
    def run(self, trial: BenchmarkRun) -> ScoredItems: ...
