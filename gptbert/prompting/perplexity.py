"""Benchmarks that score whole texts."""

import abc
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np

from gptbert.data.io.files import read_lines
from gptbert.data.io.source import Source
from gptbert.data.tokens.corpus import Corpus, DocumentRule
from gptbert.errors import require
from gptbert.metrics.answers import is_chinese
from gptbert.metrics.scores import of_sums
from gptbert.prompting.engine import Benchmark, BenchmarkRun, ScoredItems
from gptbert.settings import setting
from gptbert.text.words import word_slices

_WIKITEXT = [
    ("s '", "s'"),
    *((f" @{sign}@ ", sign) for sign in (r"-", r",")),
    (r" @\.@ ", "."),
    *((f" {re.escape(sign)} ", f"{sign} ") for sign in ":;.!?,"),
    *(
        (rf"\{left}\s*([^\{right}]*?)\s*\{right}", rf"{left}\1{right}")
        for left, right in ("()", "[]", "{}", '""', "''")
    ),
    *((" ".join("=" * size), "=" * size) for size in (4, 3, 2)),
    (" ° ", "°"),
    (" ?\n ?", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]
_PTB = [(" '", "'"), (" ?\n ?", "\n"), (" n't", "n't"), (r"(?<!\S)N(?!\S)", "1"), (r"([$#]) 1", r"\g<1>1")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WholeTexts(Benchmark):
    stride: int | None = setting(
        None, "The stride of the sliding window, in tokens; by default the whole window.", low=1
    )

    split = "test"
    word_rule: ClassVar[str] = "between spaces"

    @abc.abstractmethod
    def texts(self, source: Source) -> Iterator[str]: ...

    def words(self, text: str) -> int:
        return len(text.split())

    def detokeniser(self) -> tuple[str, list[tuple[str, str]]]:
        return "no detokeniser", []

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        trial.refuse_shots("Perplexity")
        engine, texts, (name, rules) = trial.engine, trial.source.take(self.texts(trial.source)), self.detokeniser()
        scored = engine.score_texts([detokenised(text, rules) for text in texts], self.stride)
        chinese = is_chinese(texts)
        records = [
            {
                "beginning": text[:80],
                "log_probability": sum(window.total for window in windows),
                "tokens": sum(len(window.likeliest) for window in windows),
                "words": len(word_slices(text)) if chinese else self.words(text),
                "bytes": len(text.encode()),
            }
            for text, windows in zip(texts, scored, strict=True)
        ]
        tokens, words, size = (sum(each[unit] for each in records) for unit in ("tokens", "words", "bytes"))  # type: ignore[misc]

        @np.errstate(over="ignore")
        def metrics(total: float, count: float) -> dict[str, float]:
            nats = -total / count * tokens
            per_unit = {"perplexity": tokens, "word_perplexity": words, "byte_perplexity": size}
            return {name: np.exp(nats / units) for name, units in per_unit.items()} | {
                "bits_per_byte": nats / size / np.log(2)
            }

        first = f"the first following {engine.opening_name}" if engine.opening else "but for each text's first"
        protocol = (
            f"perplexity is per token, over {tokens:,} tokens in {len(texts):,} text(s), each scored once, {first}; "
            f"context {engine.context}, stride {self.stride or engine.context}; {name}; {words:,} words "
            f"({'by jieba' if chinese else self.word_rule}) and {size:,} bytes of the text as given"
        )
        scores = of_sums(
            [(window.total, len(window.likeliest)) for window in itertools.chain(*scored)], metrics, protocol
        )
        scores.details.update(tokens=tokens, words=words, bytes=size)
        return ScoredItems(scores, len(texts), records)


def detokenised(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _lines(source: Source) -> Iterator[str]:
    """Of the original files. Hugging Face's copies have a row for each, and an empty one for a blank line."""
    if source.is_plain_text:
        source.refuse_columns("This is plain text")
        return (line for path in source.files() for line in read_lines(path, source.encoding))
    names = source.text or ("text", "sentence")
    rows = (each.text(each.column(*names)) for each in source.records(names, names[:1]))
    return (row if row.endswith("\n") else f" {row} \n" if row else " \n" for row in rows)


def _documents(source: Source, rule: DocumentRule) -> Iterator[str]:
    require(source.label is None and len(source.text) < 2, "Perplexity reads one column, of text; name no more.")
    column, pieces = (*source.text, "text")[0], []
    if not source.locations:
        yield from (each.text(each.column(column)) for each in source.records([column], [column]))
        return
    for piece in Corpus(source.locations, rule, column, source.encoding, table=source).pieces():
        pieces.append(piece.text)
        if piece.last:
            yield "".join(pieces)
            pieces = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Perplexity(_WholeTexts):
    """Perplexity on any corpus, per token, word and byte."""

    documents: DocumentRule = setting(
        "file", "What counts as one document: a whole file or record, a paragraph, or a line."
    )

    split = "validation"

    def texts(self, source: Source) -> Iterator[str]:
        return _documents(source, self.documents)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WikiText(_WholeTexts):
    """Perplexity on WikiText."""

    form: Literal["articles", "joined"] = setting(
        "articles", "Detokenised articles, as in lm-eval; or the lines as one text, as in transformers' guide."
    )

    word_rule = "between spaces, and as in lm-eval one for any space at a text's ends"

    def texts(self, source: Source) -> Iterator[str]:
        lines = _lines(source)
        if self.form == "joined":
            yield "\n\n".join(line if line.strip() else "" for line in source.take(lines))
        else:
            yield from filter(str.strip, re.split(r"\n(?= ?= [^=].* = ?$)", "".join(lines), flags=re.MULTILINE))

    def words(self, text: str) -> int:
        return len(re.split(r"\s+", text))

    def detokeniser(self) -> tuple[str, list[tuple[str, str]]]:
        return ("WikiText's detokeniser", _WIKITEXT) if self.form == "articles" else super().detokeniser()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ptb(_WholeTexts):
    """Perplexity on the Penn Treebank, detokenised."""

    word_rule = "between spaces, and one for each line's end"

    def texts(self, source: Source) -> Iterator[str]:
        yield "".join(source.take(_lines(source)))

    def words(self, text: str) -> int:
        return sum(len(line.split()) + 1 for line in text.split("\n") if line.strip())

    def detokeniser(self) -> tuple[str, list[tuple[str, str]]]:
        return "the Penn Treebank's detokeniser", _PTB
