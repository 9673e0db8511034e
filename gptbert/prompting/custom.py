"""The user's own benchmark, from a file and a template."""

import dataclasses
from typing import Any

from gptbert.data.datasets.answer_labels import Labelled, answer_indices
from gptbert.data.datasets.examples import LABELS
from gptbert.data.datasets.templates import Template, unescaped
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.inference.caching import require_causal
from gptbert.metrics.generated import TextMetric
from gptbert.prompting.engine import Benchmark, BenchmarkRun, ScoredItems
from gptbert.prompting.generation import Writing
from gptbert.prompting.ranking import Normalization, Ranking
from gptbert.prompting.shots import Item
from gptbert.settings import setting
from gptbert.tasks.prompts import SPECIAL_TOKENS_HELP, for_prompts, require_plain_data
from gptbert.tasks.supervised.complete import read_completions
from gptbert.text.tokenizer import Tokenizer

_FOR_WRITING = ("target", "metric", "stop", "max_new_tokens", "beams", "length_penalty")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompt(Benchmark):
    """Your own prompt. With `choices`, they are ranked by likelihood. Without, the model generates its answer."""

    template: str = setting("{prompt}", r"The prompt, with {column} for a cell and \n for a line break.")
    choices: tuple[str, ...] = setting((), "Answers to rank: words or templates. --label names the right one's column.")
    normalization: Normalization | None = setting(
        None, "The length normalisation of the choices' log-probabilities; by default plain."
    )
    target: str | None = setting(None, "The answer's template; by default the column target, completion or answer.")
    metric: TextMetric | None = setting(None, "The metric for generated answers; by default exact_match.")
    stop: tuple[str, ...] = setting((), "An answer ends before these strings; by default a line break.")
    max_new_tokens: int | None = setting(None, "The maximum number of tokens to generate; by default 32.", low=1)
    beams: int | None = setting(None, "The number of beams. A value above 1 uses beam search.", low=1)
    length_penalty: float | None = setting(None, "The length penalty of beam search.")
    special_tokens: bool | None = setting(None, SPECIAL_TOKENS_HELP)

    needs_causal_attention = False

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = [
            name
            for name in (_FOR_WRITING if self.choices else ["normalization"])
            if getattr(self, name) not in (None, ())
        ]
        require(
            not unused, f"{', '.join(unused)}: no effect {'with' if self.choices else 'without'} choices; leave it out."
        )

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        engine, model = trial.engine, trial.engine.runner.model
        tokenizer = for_prompts(model.tokenizer, [self.template, *self.choices], self.special_tokens)
        runner = dataclasses.replace(engine.runner, model=dataclasses.replace(model, tokenizer=tokenizer))
        trial = dataclasses.replace(trial, engine=dataclasses.replace(engine, runner=runner))
        own: dict[str, Any] = {"own": self, "plain": model.tokenizer}
        if not self.choices:
            require_causal(model, "A prompt without choices")
            own |= {"max_new_tokens": self.max_new_tokens, "length_penalty": self.length_penalty}
            return _Written(**own, beams=self.beams or 1).run(trial)
        return _Ranked(**own, normalization=self.normalization).run(trial)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ranked(Ranking):
    own: Prompt
    plain: Tokenizer  # reads no special tokens

    def wording(self) -> str:
        return f"{self.own.template!r} with the choices {list(self.own.choices)}"

    def items(self, source: Source) -> list[Item]:
        require(not source.text, "The template names the columns, so text has no effect; leave it out.")
        template, labels, rows = (
            Template(self.own.template),
            [source.label] if source.label else [*LABELS, "answer"],
            [],
        )
        for record in source.records([*template.columns, *labels], [*template.columns, labels[0]]):
            choices = tuple(text for choice in self.own.choices for text in Template(choice).each(record))
            require(len(choices) > 1, f"{record.where} has {len(choices)} choice(s); give two or more.")
            if self.own.special_tokens:
                cells = [*template.cells(record), *set(choices).difference(self.own.choices)]
                require_plain_data(self.plain, cells, record.where)
            rows.append(Labelled(record, record.column(*labels), choices))
        filled = [template.fill(template.cells(row.record)) for row in source.take(rows)]
        indices = answer_indices(rows)  # from every row, whatever the limit
        return [
            Item((prompt,), tuple(row.choices), gold, cut)
            for (prompt, cut), row, gold in zip(filled, rows, indices, strict=False)
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Written(Writing):
    own: Prompt
    plain: Tokenizer

    def items(self, source: Source) -> list[Item]:
        template = Template(self.own.template)
        examples = read_completions(source, template, self.own.target)
        for each in examples if self.own.special_tokens else ():
            require_plain_data(self.plain, [*each.texts, *each.label], each.where)
        filled = [(*template.fill(each.texts), each.label) for each in examples]
        return [Item((prompt,), answers, cut=cut) for prompt, cut, answers in filled]

    def rules(self) -> tuple[str, str]:
        return self.own.metric or "exact_match", repr(self.own.template)

    def decoding(self) -> dict[str, Any]:
        return {"temperature": 0, "stop": tuple(map(unescaped, self.own.stop)) or ("\n",)}
