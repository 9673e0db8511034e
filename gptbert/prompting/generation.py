"""Benchmarks that have the model write its answer."""

import abc
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from gptbert.data.io.files import ending_of, read_text
from gptbert.data.io.records import Record
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.inference.sampling import Decoding
from gptbert.metrics.generated import score_texts, sentences_of
from gptbert.prompting.engine import BenchmarkRun, ScoredItems
from gptbert.prompting.shots import FewShot, Item
from gptbert.settings import setting

Form = Literal["gpt2", "instruction"]
FORM_HELP = "The GPT-2 paper's prompt, or an instruction."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Writing(FewShot):
    max_new_tokens: int | None = setting(None, "The maximum number of tokens to generate.", low=1)
    beams: int = setting(1, "The number of beams. A value above 1 uses beam search; GPT-3 uses 4.", low=1)
    length_penalty: float | None = setting(None, "The length penalty of beam search; GPT-3 uses 0.6.")

    longest: ClassVar[int] = 32

    @abc.abstractmethod
    def rules(self) -> tuple[str, str]:
        """The metric, and the protocol's words on the prompt."""

    def decoding(self) -> dict[str, Any]:
        return {"temperature": 0, "stop": ("\n",)}

    def trimmed(self, text: str) -> str:
        return text.strip()

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        engine, (metric, form) = trial.engine, self.rules()
        new = self.max_new_tokens or min(self.longest, engine.context // 2)
        require(
            new < engine.context,
            f"max_new_tokens {new} fills the length of {engine.context}; lower it, or raise seq_len.",
        )
        search: dict[str, Any] = {"beams": self.beams, "length_penalty": self.length_penalty, "seed": trial.seed}
        decoding = Decoding(max_new_tokens=new, **search, **self.decoding())
        # A trailing space belongs to the answer's first token.
        posed, protocol = self.pose(trial, lambda item: [(item.prompts[0].rstrip(" "), "")], engine.context - new)
        texts = engine.generate([each.encoded[0].context for each in posed], decoding)
        # After examples a model goes on to make up the next one.
        texts = [self.trimmed(text.strip().partition(self.separator)[0] if trial.shots else text) for text in texts]
        scores = score_texts(metric, texts, [each.item.answers for each in posed])
        how = f"top-{decoding.top_k} sampling with seed {trial.seed}" if decoding.resolved_temperature else "greedy"
        how = (
            f"{self.beams} beams, length penalty {1 if self.length_penalty is None else self.length_penalty}"
            if self.beams > 1
            else how
        )
        records = [
            {
                "prompt": each.prompts(engine.tokenizer)[0],
                "prediction": text,
                "gold": each.item.answers,
                "shots": each.shots,
            }
            for each, text in zip(posed, texts, strict=True)
        ]
        protocol = f"{form}; {protocol}; {how}, up to {new} tokens; {scores.protocol}"
        return ScoredItems(dataclasses.replace(scores, protocol=protocol), len(posed), records)


def _columns(
    source: Source, texts: tuple[str, ...], labels: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    require(len(source.text) < 2, "This benchmark reads one column of text; name no more.")
    return source.text or texts, (source.label,) if source.label else labels


def answers_in(record: Record, names: tuple[str, ...]) -> tuple[str, ...]:
    record.refuse_written_list(column := record.column(*names), json_too=True)
    answers = tuple(filter(None, map(str.strip, record.texts(column))))
    require(answers, f"{record.where} has no answer to score against; give it one, or remove it.")
    return answers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summarization(Writing):
    """Prompted summarisation, scored by ROUGE."""

    form: Form = setting("gpt2", FORM_HELP)

    longest, split = 100, "test"

    def items(self, source: Source) -> list[Item]:
        texts, labels = _columns(source, ("article", "document", "text"), ("highlights", "summary"))
        stories = source.is_files and all(ending_of(path) == ".story" for path in source.files(any_format=True))
        records = _stories(source) if stories else source.records([*texts, *labels], [texts[0], labels[0]])
        before, after = ("", "\nTL;DR:") if self.form == "gpt2" else ("summarize: ", "\nsummary:")
        articles = [
            (before + each.text(each.column(*texts)).strip(), answers_in(each, labels)) for each in source.take(records)
        ]
        return [Item((text + after,), answers, cut=len(text)) for text, answers in articles]

    def rules(self) -> tuple[str, str]:
        return "rouge", (
            "'...\\nTL;DR:'" if self.form == "gpt2" else "'summarize: ...\\nsummary:'"
        ) + ", first 3 sentences"

    def decoding(self) -> dict[str, Any]:
        sampling = {"top_k": 2} if self.form == "gpt2" and self.beams == 1 else {"temperature": 0}
        return sampling | {"stop": ("TL;DR",) if self.form == "gpt2" else ("summarize:",)}

    def trimmed(self, text: str) -> str:
        return "\n".join(sentences_of(text)[:3])


def _stories(source: Source) -> Iterator[Record]:
    """CNN/DailyMail's original files."""
    for path in source.files(any_format=True):
        article, *highlights = map(
            str.strip, re.split("^@highlight$", read_text(path, source.encoding), flags=re.MULTILINE)
        )
        yield Record(str(path), {"article": article, "highlights": "\n".join(highlights)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenQa(Writing):
    """Closed-book question answering, as on Natural Questions."""

    form: Form = setting("gpt2", FORM_HELP)

    longest = 16

    def items(self, source: Source) -> list[Item]:
        texts, labels = _columns(source, ("question",), ("answer", "answers"))
        records = source.take(source.records([*texts, *labels], [texts[0], labels[0]]))
        questions = [each.text(each.column(*texts)).strip().rstrip("?？") for each in records]
        form = "Q: {}?\nA:" if self.form == "gpt2" else "question: {}? answer:"
        return [
            Item((form.format(question),), answers_in(each, labels))
            for question, each in zip(questions, records, strict=True)
        ]

    def rules(self) -> tuple[str, str]:
        return "squad", "'Q: ...?\\nA:'" if self.form == "gpt2" else "'question: ...? answer:'"

    def decoding(self) -> dict[str, Any]:
        return {"temperature": 0, "stop": ("\n", "question:")}
