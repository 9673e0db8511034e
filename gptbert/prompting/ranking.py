"""Benchmarks that rank choices by their likelihood."""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np

from gptbert.data.datasets.choices import read_choices
from gptbert.data.datasets.examples import read_examples
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.metrics.classes import checked_for_collapse, matthews
from gptbert.metrics.scores import means, of_sums
from gptbert.prompting.engine import Benchmark, BenchmarkRun, ScoredItems
from gptbert.prompting.shots import FewShot, Item
from gptbert.settings import setting
from gptbert.tasks.supervised.labels import Classes

Normalization = Literal["plain", "token", "character", "unconditional"]
_RULES = {
    "plain": ("accuracy_plain", ""),
    "token": ("accuracy_per_token", " per token"),
    "character": ("accuracy_per_character", " per character"),
    "unconditional": ("accuracy_unconditional", " less that after the answer's cue alone"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking(FewShot):
    normalization: Normalization | None = setting(
        None, "The length normalisation of the log-probabilities for `accuracy`."
    )

    usual: ClassVar[Normalization] = "plain"
    cue: ClassVar[str] = "Answer:"
    form: ClassVar[str]
    needs_causal_attention = False

    def wording(self) -> str:
        return self.form

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        engine, rule = trial.engine, self.normalization or self.usual
        posed, protocol = self.pose(trial, Item.pairs, engine.room)
        pairs = [pair for each in posed for pair in each.encoded]
        is_whole = all(pair.continuation for pair in pairs) and all(all(each.item.answers) for each in posed)
        require(is_whole, f"{trial.source.name} has an empty choice; fix it.")
        answers = [answer for each in posed for _, answer in each.item.pairs()]
        totals = np.array([each.total for each in engine.score([pair[:2] for pair in pairs])])
        scored = [
            engine.tokenizer.decode(pair.continuation) if pair.partial else answer
            for pair, answer in zip(pairs, answers, strict=True)
        ]
        ranks = {
            "plain": totals,
            "token": totals / [len(pair.continuation) for pair in pairs],
            "character": totals / [len(text.removeprefix(" ")) or 1 for text in scored],
        }
        if rule == "unconditional":
            alone = [engine.encode(self.cue, answer, engine.room)[:2] for answer in answers]
            ranks[rule] = totals - [each.total for each in engine.score(alone)]
        cuts, gold = np.cumsum([len(each.encoded) for each in posed])[:-1], [each.item.gold for each in posed]
        chosen = {name: [int(own.argmax()) for own in np.split(values, cuts)] for name, values in ranks.items()}
        right = {name: np.equal(picks, gold).tolist() for name, picks in chosen.items()}
        records = [
            {
                "prompts": each.prompts(engine.tokenizer),
                "choices": each.item.answers,
                "log_probabilities": own.tolist(),
                "prediction": pick,
                "gold": each.item.gold,
                "shots": each.shots,
            }
            for each, own, pick in zip(posed, np.split(totals, cuts), chosen[rule], strict=True)
        ]
        columns = {"accuracy": right[rule]} | {
            _RULES[name][0]: values for name, values in right.items() if len(posed[0].item.prompts) == 1
        }
        scores = means(columns, f"{self.wording()}; {protocol}; accuracy ranks by {engine.measure}{_RULES[rule][1]}")
        scores.details["baseline"] = dict.fromkeys(columns, float(np.mean([1 / len(each.encoded) for each in posed])))
        return ScoredItems(
            checked_for_collapse(scores, [f"choice {pick}" for pick in chosen[rule]]), len(posed), records
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Piqa(Ranking):
    """PIQA: choosing one of two solutions by likelihood."""

    form = "lm-eval's prompt 'Question: ...\\nAnswer:'"

    def items(self, source: Source) -> list[Item]:
        return [  # some solutions end in a space, and the published figures score it
            Item(
                (f"Question: {''.join(each.texts[:2])}\nAnswer:",),
                tuple(f" {text}" for text in each.texts[2:]),
                each.label,
            )
            for each in read_choices(source, verbatim=True)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arc(Piqa):
    """ARC (Easy or Challenge): science questions, by the likelihood of each answer per character."""

    usual, split = "character", "test"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Siqa(Ranking):
    """Social IQa (SIQA): choosing one of three answers about a situation, by likelihood."""

    form, cue = "lm-eval's prompt 'Q: ...\\nA:'", "A:"

    def items(self, source: Source) -> list[Item]:
        return [
            Item((f"Q: {each.texts[0]} {each.texts[1]}\nA:",), tuple(f" {text}" for text in each.texts[2:]), each.label)
            for each in read_choices(source, verbatim=True)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoryCloze(Ranking):
    """Story Cloze: choosing a story's ending by likelihood."""

    form, usual = "each ending after the story", "token"

    def items(self, source: Source) -> list[Item]:
        return [
            Item((" ".join(filter(None, each.texts[:2])),), each.texts[2:], each.label) for each in read_choices(source)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Race(Ranking):
    """RACE: multiple-choice reading comprehension, by likelihood."""

    form, usual, cue, split = "'Article: ...\\n\\nQ: ...\\n\\nA:'", "unconditional", "A:", "test"

    def items(self, source: Source) -> list[Item]:
        return [
            Item((f"Article: {each.texts[0]}\n\nQ: {each.texts[1]}\n\nA:",), each.texts[2:], each.label)
            for each in read_choices(source)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Winograd(Ranking):
    """Winograd schemas: each referent replaces the pronoun, and the rest of the sentence is scored."""

    form = "the rest of the sentence, after each referent in the pronoun's place"

    def items(self, source: Source) -> list[Item]:
        require(self.normalization is None, "Every referent has the same continuation; leave normalization out.")
        items = []
        for example in read_choices(source):
            before, _, after = "".join(example.texts[:2]).partition("_")
            require(after.strip(), f"{example.where} needs a _ for the pronoun, and some text after it; fix it.")
            items.append(Item(tuple(before + option for option in example.texts[2:]), (after,), example.label))
        return items


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sst2(Ranking):
    """Zero-shot SST-2, as in GPT-1: which of `positive` and `negative` follows the text and `very`?"""

    form = "GPT-1's heuristic: 'negative' against 'positive' after the text and 'very'"

    def items(self, source: Source) -> list[Item]:
        classes = Classes(("negative", "positive"))
        return [
            Item((f"{each.texts[0]} very",), classes.names, classes.index(each.label, each.where))
            for each in read_examples(source)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cola(Benchmark):
    """Zero-shot CoLA, as in GPT-1: the log-probability per token is compared with a threshold."""

    threshold: float | None = setting(
        None, "The decision threshold; by default the best on --train or, without it, the median score."
    )

    needs_causal_attention = False

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        trial.refuse_shots("cola", train=self.threshold is not None)
        texts, values, gold = self._scored(trial, trial.source)
        threshold, origin = (np.median(values), "the median") if self.threshold is None else (self.threshold, "given")
        if trial.train:
            threshold, origin = (
                _best_threshold(*self._scored(trial, trial.train)[1:]),
                f"the best on {trial.train.name}",
            )
        predicted = (values > threshold).astype(int)

        def metrics(*cells: float) -> dict[str, float]:
            return {"matthews": matthews(*cells), "accuracy": (cells[0] + cells[3]) / sum(cells)}

        rule = f"the {trial.engine.measure} per token is above {threshold:.4f}"
        protocol = f"GPT-1's heuristic: acceptable if {rule}, {origin}"
        fields: dict[str, Any] = {
            "text": texts,
            "score": values.tolist(),
            "prediction": predicted.tolist(),
            "gold": gold.tolist(),
        }
        records = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return ScoredItems(of_sums(np.eye(4)[2 * gold + predicted], metrics, protocol), len(texts), records)

    def _scored(self, trial: BenchmarkRun, source: Source) -> tuple[list[str], np.ndarray, np.ndarray]:
        examples, classes = read_examples(source), Classes(("unacceptable", "acceptable"))
        texts, gold = [each.texts[0] for each in examples], [classes.index(each.label, each.where) for each in examples]
        values = []
        for example, windows in zip(examples, trial.engine.score_texts(texts), strict=True):
            require(windows, f"{example.where} has no tokens to score; fix it.")
            values.append(np.concatenate([each.log_probabilities for each in windows]).mean(dtype=np.float64))
        return texts, np.array(values), np.array(gold)


def _best_threshold(values: np.ndarray, gold: np.ndarray) -> float:
    levels, group = np.unique(values, return_inverse=True)
    wrongly, rightly = (np.cumsum(np.bincount(group, gold == label)) for label in (1, 0))  # rejected at each level
    return levels[matthews(rightly, rightly[-1] - rightly, wrongly, wrongly[-1] - wrongly).argmax()]
