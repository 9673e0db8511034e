"""Putting worked examples before each item, as many of those asked for as fit."""

import abc
import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from gptbert.console import note
from gptbert.data.io.source import Source
from gptbert.data.tokens.order import hashed, shuffled
from gptbert.errors import require
from gptbert.prompting.engine import Benchmark, BenchmarkRun
from gptbert.tasks.prompts import Request, spaced
from gptbert.text.tokenizer import Tokenizer

_TFDS_POOL = 10_000  # its examples are shuffled, and may be millions


class Item(NamedTuple):
    prompts: tuple[str, ...]  # one; or one for each choice, with a single answer after all of them
    answers: tuple[str, ...]  # the choices, or the accepted answers
    gold: int = 0
    cut: int = 0  # where a prompt that is too long is shortened; by default at its start

    def pairs(self) -> list[tuple[str, str]]:
        if len(self.prompts) > 1:
            return [(prompt, self.answers[0]) for prompt in self.prompts]
        context = (prompt := self.prompts[0]).rstrip(" ")
        return [(context, prompt[len(context) :] + spaced(prompt, answer)) for answer in self.answers]


class Posed(NamedTuple):
    item: Item
    examples: str  # what comes before its prompt
    shots: int
    encoded: list[Request]

    def prompts(self, tokenizer: Tokenizer) -> list[str]:
        """As the model read them."""
        pairs = zip(self.item.prompts, self.encoded, strict=False)
        return [tokenizer.decode(ids.context) if ids.truncated else self.examples + prompt for prompt, ids in pairs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FewShot(Benchmark):
    separator: ClassVar[str] = "\n\n"

    @abc.abstractmethod
    def items(self, source: Source) -> list[Item]: ...

    def pose(
        self, trial: BenchmarkRun, pairs: Callable[[Item], list[tuple[str, str]]], room: int
    ) -> tuple[list[Posed], str]:
        """The items with their examples in `room` tokens, and the protocol."""
        require(trial.shots or not trial.train, "train gives few-shot examples, but shots is 0; set shots.")
        items, origin, posed = self.items(trial.source), trial.train or trial.source, []
        most = _TFDS_POOL if origin.locations and not origin.is_files else None
        pool = self.items(dataclasses.replace(origin, limit=most)) if trial.shots else []
        for number, item in enumerate(items):
            others = (
                each
                for each in _drawn(pool, trial.seed, 0 if trial.shared_shots else number + 1)
                if each.prompts != item.prompts
            )
            shown = [
                "".join(each.pairs()[each.gold]) + self.separator for each in itertools.islice(others, trial.shots)
            ]
            require(
                len(shown) == trial.shots, f"{origin.name} has only {len(shown)} other examples to show; lower shots."
            )
            posed.append(_fitted(trial, item, pairs(item), shown, room))
        protocol = f"{trial.shots}-shot"
        if trial.shots:
            which = "the same for all items" if trial.shared_shots else "anew for each item"
            protocol += f", drawn from {len(pool):,} of {origin.name} with seed {trial.seed}, {which}"
        if fewer := sum(each.shots < trial.shots for each in posed):
            mean = np.mean([each.shots for each in posed])
            note(dropped := f"{fewer:,} item(s) lost examples to fit the context, leaving {mean:.1f} on average")
            protocol += f"; {dropped}"
        if cut := sum(any(pair.truncated for pair in each.encoded) for each in posed):
            note(shortened := f"{cut:,} prompt(s) were cut to fit the context")
            protocol += f"; {shortened}"
        if cut := sum(pair.partial for each in posed for pair in each.encoded):
            note(shortened := f"{cut:,} answer(s) were longer than the context, so only their last tokens are scored")
            protocol += f"; {shortened}"
        return posed, protocol


def _drawn(pool: Sequence[Item], seed: int, key: int) -> Iterator[Item]:
    for start in range(0, len(pool), 64):
        places = np.arange(start, min(start + 64, len(pool)))
        yield from (pool[index] for index in shuffled(places, len(pool), hashed(seed, "shots", key)))


def _fitted(trial: BenchmarkRun, item: Item, pairs: list[tuple[str, str]], shown: list[str], room: int) -> Posed:
    """The last examples go first, so that shared prompts keep their common beginning."""

    def with_shots(shots: int) -> Posed:
        before = "".join(shown[:shots])
        cut = item.cut and len(before) + item.cut
        encoded = [trial.engine.encode(before + prompt, answer, room, cut) for prompt, answer in pairs]
        return Posed(item, before, shots, encoded)

    def too_long(posed: Posed) -> bool:
        return any(pair.truncated for pair in posed.encoded)

    if not too_long(whole := with_shots(len(shown))):
        return whole
    return with_shots(bisect.bisect_left(range(1, len(shown)), True, key=lambda shots: too_long(with_shots(shots))))
