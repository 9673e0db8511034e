"""Writing a target after a prompt, with the loss on the target alone."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.datasets.parallel import aligned_files, parallel_records
from gptbert.data.datasets.templates import Template, unescaped
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.metrics.generated import TextMetric, score_texts
from gptbert.metrics.scores import Scores
from gptbert.nn.config import Config
from gptbert.nn.network import Network
from gptbert.settings import check_fields, setting
from gptbert.tasks.base import Batch, Inference, Layout, Row, Supervised, Term
from gptbert.tasks.prompts import (
    SPECIAL_TOKENS_HELP,
    encode_pair,
    for_prompts,
    require_plain_data,
    spaced,
    spelt_special,
)
from gptbert.text.tokenizer import Tokenizer

_TARGETS = ("target", "completion", "answer")


def read_completions(source: Source, template: Template, target: str | None) -> list[Example]:
    """An example's texts are the template's cells, and its label holds every accepted answer."""
    source.refuse_columns("The templates name the columns")
    require(template.columns, f"The template {template.text!r} names no column; write one as {{name}}.")
    wanted = Template(target).columns if target else _TARGETS
    require(wanted, f"The target {target!r} names no column; write one as {{name}}.")
    names = [*template.columns, *wanted]
    read = parallel_records if aligned_files(source).keys() >= set(template.columns) else Source.records

    def example(record: Any) -> Example:
        answers = None
        if source.labelled:
            answers = tuple(filter(str.strip, Template(target or f"{{{record.column(*wanted)}}}").each(record)))
            require(answers, f"{record.where} has no target; give it one, or remove it.")
        return Example(template.cells(record), answers, record.where, id=id_of(record))

    return source.take(map(example, read(source, names, names[: len(template.columns) + source.labelled])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Complete(Supervised):
    """Instruction-style fine-tuning of a causal model: it learns to generate the answer to a prompt."""

    template: str | None = setting(
        None, r"The prompt, with {column} for a cell and \n for a line break; by default {prompt}."
    )
    target: str | None = setting(None, "The answer's template; by default the column target, completion or answer.")
    metric: TextMetric | None = setting(None, "The metric for generated answers; by default exact_match.")
    max_new_tokens: int | None = setting(
        None, "The maximum output length; by default the longest training target, up to half the context.", low=1
    )
    stop: tuple[str, ...] = setting((), "An answer ends before these strings, as it does at the end token.")
    lm_weight: float = setting(0.0, "Weight of a language-model loss on the prompt.", low=0)
    special_tokens: bool | None = setting(None, SPECIAL_TOKENS_HELP)

    adjustable = ("template", "target", "metric", "max_new_tokens", "stop", "special_tokens")

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def main_metric(self) -> str:
        return "rougeL" if self.metric == "rouge" else self.metric or "exact_match"

    def read(self, source: Source) -> list[Example]:
        return read_completions(source, Template(self.template or "{prompt}"), self.target)

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        require(
            config.attention == "causal", f"complete needs causal attention, and this model's is {config.attention}."
        )
        return self

    def vocabulary(self, tokenizer: Tokenizer, config: Config) -> Tokenizer:
        return tokenizer.with_specials(end="<|endoftext|>")  # GPT-1 has none

    def sized(self, rows: Sequence[Row], layout: Layout) -> Self:
        longest = max(int(row.arrays["scored"].sum()) for row in rows)
        new = self.max_new_tokens or min(longest + 8, layout.config.context // 2)
        return dataclasses.replace(self, max_new_tokens=new, special_tokens=self.special_tokens or None)

    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        template, rows = Template(self.template or "{prompt}"), []
        is_trained = not training and self.max_new_tokens  # so it reads its template as it did in training
        written = [] if is_trained else [template.text, self.target or ""]
        tokenizer = for_prompts(layout.tokenizer, written, self.special_tokens)
        new = self.max_new_tokens or 32
        room = min(layout.seq_len, layout.config.context - new)
        require(training or room > 0, f"max_new_tokens is {new}, which fills the model's context; lower it.")
        for number, example in enumerate(examples):
            require(
                len(example.texts) == len(template.columns),
                f"{example.where} needs a text for each of {', '.join(template.columns)}.",
            )
            if self.special_tokens:
                is_cell = training and not spelt_special(layout.tokenizer, [self.target or ""])
                require_plain_data(layout.tokenizer, example.texts + (example.label if is_cell else ()), example.where)
            written_out, cut = template.fill([text.strip() for text in example.texts])
            prompt = written_out.rstrip(" ")  # the space goes with the answer
            if not training:
                ids, _, truncated, *_ = encode_pair(tokenizer, prompt, "", room, cut)
                rows.append(Row({"tokens": np.array(ids, np.int32), "lengths": np.int32(len(ids))}, number, truncated))
                continue
            answer = written_out[len(prompt) :] + spaced(written_out, example.label[0])
            context, whole = encode_pair(tokenizer, prompt).context, encode_pair(tokenizer, prompt, answer)
            if whole.context != context:  # the answer changes the prompt's last tokens, which it cannot in prediction
                whole = encode_pair(tokenizer, "", answer, opened=False)
            # A target that is cut short has no end token, or the model would learn to stop there.
            most = max(layout.seq_len // 2, layout.seq_len + 1 - len(context))
            target = (*whole.continuation, tokenizer.special("end"))[:most]
            if truncated := len(context) + len(target) > layout.seq_len + 1:
                context = encode_pair(tokenizer, prompt, "", layout.seq_len + 1 - len(target), cut).context
            ids_T = np.array(context + target, np.int32)
            scored_T = (np.arange(1, len(ids_T)) >= len(context)).astype(np.int32)
            arrays = {
                "tokens": ids_T[:-1],
                "targets": ids_T[1:],
                "scored": scored_T,
                "lengths": np.int32(len(scored_T)),
            }
            rows.append(Row(arrays, number, truncated or len(target) <= len(whole.continuation)))
        return rows

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        states_BTD, scored_BT = network(batch["tokens"], batch["lengths"]), batch["scored"]
        terms = {"target_loss": Term(network.token_losses(states_BTD, batch["targets"], scored_BT)[0], scored_BT.sum())}
        if self.lm_weight:
            prompt_BT = (jnp.arange(scored_BT.shape[1]) < batch["lengths"][:, None]) - scored_BT
            total = network.token_losses(states_BTD, batch["targets"], prompt_BT)[0]
            terms["token_loss"] = Term(total, prompt_BT.sum(), self.lm_weight)
        return terms

    def predict(self, model: Inference, rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, str]]:
        prompts = [row.arrays["tokens"].tolist() for row in rows]
        texts = model.complete(prompts, self.max_new_tokens or 32, [unescaped(stop) for stop in self.stop])
        return [{"text": text.strip()} for text in texts]

    def score(self, predictions: Sequence[dict[str, str]], examples: Sequence[Example]) -> Scores:
        references = [tuple(map(self._without_end, each.label)) for each in examples]
        found = [self._without_end(each["text"]) for each in predictions]
        scores = score_texts(self.metric or "exact_match", found, references)
        return dataclasses.replace(
            scores, protocol=f"greedy, up to {self.max_new_tokens or 32} tokens; {scores.protocol}"
        )

    def _without_end(self, text: str) -> str:
        """A target may end in a stop or in special tokens, which a generated text never shows."""
        ending = (self.target or "").rpartition("}")[2] if self.special_tokens else ""
        for mark in [*re.findall(r"<[^<>\s]+>", ending)[::-1], *map(unescaped, self.stop)]:
            text = text.rstrip().removesuffix(mark.rstrip()).rstrip()
        return text
