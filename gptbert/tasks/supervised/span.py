"""Extractive reading comprehension: the answer is a slice of the passage, or there is none."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import softmax

from gptbert.console import note
from gptbert.data.datasets.answers import MAY_BE_UNANSWERABLE, read_questions
from gptbert.data.datasets.examples import Example
from gptbert.data.io.source import Source
from gptbert.errors import require, require_unicode
from gptbert.metrics import answers
from gptbert.metrics.classes import checked_for_collapse
from gptbert.metrics.overlap import text_hashes
from gptbert.metrics.scores import Scores, means
from gptbert.nn.config import Config
from gptbert.settings import setting
from gptbert.tasks.base import Batch, Layout, Row, Term
from gptbert.tasks.formats import Format
from gptbert.tasks.supervised.with_head import TaskWithHead, mean_over
from gptbert.text.characters import widened
from gptbert.text.tokenizer import encode_with_offsets, spellings_of

_QUESTION_TOKENS = 64
_OVERLAP = 128
_ANSWER_TOKENS = 30
_N_BEST = 20
_MARKS = 8  # questions by which the set that tuned a threshold is known again


class _Passage(NamedTuple):
    ids_N: np.ndarray
    offsets_N2: np.ndarray


class _Window(NamedTuple):
    first: int  # the position of its first passage token
    offsets_N2: np.ndarray  # its tokens' slices of the passage
    central_N: np.ndarray  # whether this window gives a token more context than any other does
    null: int  # the position that stands for no answer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Span(TaskWithHead):
    """Extractive question answering, as in SQuAD: the answer is a span of the passage."""

    overlap: int | None = setting(
        None, "The overlap of windows in tokens (doc stride); by default 128, or half a window.", low=0
    )
    max_answer_tokens: int | None = setting(None, "The longest answer that is predicted; by default 30.", low=1)
    n_best: int | None = setting(None, "How many starts and ends are tried, and answers kept; by default 20.", low=1)
    unanswerable: bool | None = setting(
        None, "Allow no answer, as in SQuAD 2.0; by default if the data has such questions."
    )
    null_threshold: float | None = setting(
        None, "Predict no answer if its score leads by more than this; by default tuned on dev."
    )
    scoring: Literal["squad", "cmrc"] | None = setting(
        None, "The scoring rules; by default CMRC's for Chinese, otherwise SQuAD's."
    )
    tuned: bool | str = False  # if the threshold was chosen on a dev set: hashes of a few of its questions

    per_token = True
    adjustable = ("overlap", "max_answer_tokens", "n_best", "unanswerable", "null_threshold", "scoring")
    bert_recipe = (("lr", 5e-5),)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.unanswerable is not False or self.null_threshold is None or self.tuned,
            "null_threshold has no effect on a model that always answers; leave it out, or set unanswerable.",
        )

    def adjusted(self, changes: Mapping[str, Any], trains_on: bool) -> Self:
        stale = self.tuned and (trains_on or "null_threshold" in changes)
        return super().adjusted({**({"null_threshold": None, "tuned": False} if stale else {}), **changes}, trains_on)

    @property
    def main_metric(self) -> str:
        return "f1"

    @property
    def width(self) -> int:
        return 2

    def default_length(self, config: Config) -> int:
        return 384

    def read(self, source: Source) -> list[Example]:
        return read_questions(source, blank_is_none=bool(self.unanswerable))

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        require(
            config.attention != "right-to-left" or self.head_kind == "bilstm",
            "Read right to left, the passage cannot see the question before it; choose the bilstm head.",
        )
        require(any(example.label for example in examples), "No training question has an answer; is it a test split?")
        found = any(example.label == () for example in examples)
        require(self.unanswerable is not False or not found, "Some questions have no answer; leave unanswerable out.")
        unanswerable = bool(found or self.unanswerable)
        return dataclasses.replace(super().fitted(examples, config), unanswerable=unanswerable)

    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        form, rows, skipped = Format(layout), [], 0
        for example in examples:
            require(len(example.texts) == 2, f"{example.where} must be a question and a passage.")
            require_unicode(answer.text for answer in example.label or ())
        questions = layout.tokenizer.encode_batch([example.texts[0].strip() for example in examples])
        passages = _encoded_passages(examples, layout)
        for number, (example, question) in enumerate(zip(examples, questions, strict=True)):
            windows = self._windows(question, passages[example.texts[1]], form, layout, example.where)
            own = [row._replace(example=number) for row in windows]
            if training:
                located = [answer for answer in example.label if answer.start is not None]
                for row in own:
                    row.arrays["starts"], row.arrays["ends"] = map(np.int32, _target(row.origin, located))
                if example.label and all(row.arrays["starts"] == row.origin.null for row in own):
                    skipped, own = skipped + 1, []
            rows += own
        if skipped:
            note(
                f"{skipped:,} training question(s) are left out: their answer is not in the passage, or fits no window."
            )
        return rows

    def _windows(
        self, question: np.ndarray, encoded: _Passage, form: Format, layout: Layout, where: str
    ) -> Iterator[Row]:
        (passage, offsets), asked, length = encoded, len(question), len(encoded.ids_N)
        question = question[: min(_QUESTION_TOKENS, form.room(2) // 2)]
        size = form.room(2) - len(question)
        overlap = min(_OVERLAP, size // 2) if self.overlap is None else self.overlap
        require(
            overlap < size or length <= size,
            f"{where} leaves {size} tokens of a window for its passage; lower overlap, or raise seq_len.",
        )
        starts = range(0, length - overlap, size - overlap) if length > size else [0]
        owner_N = _most_central(starts, size, length)
        for start in starts:
            row, part = form.row(question, passage[start : start + size]), np.s_[start : start + size]
            # Under causal attention only the last position has seen enough to say that there is no answer.
            null = len(row.arrays["tokens"]) - 1 if layout.config.attention == "causal" else 0
            window = _Window(
                len(form.opening + form.middle) + len(question), offsets[part], owner_N[part] == start, null
            )
            yield row._replace(truncated=len(question) < asked, origin=window)

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        real_B1T = jnp.arange(logits.shape[1]) < batch["lengths"][:, None, None]
        losses_B2 = optax.softmax_cross_entropy_with_integer_labels(
            jnp.where(real_B1T, logits.swapaxes(1, 2), -1e30), jnp.stack([batch["starts"], batch["ends"]], axis=1)
        )
        return mean_over(losses_B2.mean(axis=1), batch["lengths"] > 0)

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        abstains, predictions = self._abstains(examples), []
        for number, own in itertools.groupby(zip(logits, rows, strict=True), lambda pair: pair[1].example):
            passage, windows = examples[number].texts[1], [(each.astype(np.float64), row.origin) for each, row in own]
            found: dict[str, tuple[float, int, int]] = {}
            for total, start, end in sorted(
                (span for pair in windows for span in self._spans(*pair)), key=lambda span: -span[0]
            ):
                if (text := passage[start:end].strip()) and len(found) < (self.n_best or _N_BEST):
                    start = passage.index(text, start)
                    found.setdefault(text, (total, start, start + len(text)))
            totals = [total for total, _, _ in found.values()]
            candidates = [
                {"answer": text, "start": start, "end": end, "probability": float(share)}
                for (text, (_, start, end)), share in zip(found.items(), softmax(totals) if found else (), strict=True)
            ]
            lead = float(min(each[window.null].sum() for each, window in windows) - max(totals)) if found else None
            silent = lead is None or (abstains and lead > (self.null_threshold or 0))
            chosen = {"answer": "", "start": None, "end": None, "probability": None} if silent else candidates[0]
            predictions.append(chosen | {"candidates": candidates} | ({"null_lead": lead} if abstains else {}))
        return predictions

    def _spans(self, logits_T2: np.ndarray, window: _Window) -> Iterator[tuple[float, int, int]]:
        inside_N2 = logits_T2[window.first : window.first + len(window.offsets_N2)]
        starts, ends = np.argsort(-inside_N2, axis=0, kind="stable")[: self.n_best or _N_BEST].T
        for start in starts[window.central_N[starts]]:
            for end in ends[(ends >= start) & (ends - start < (self.max_answer_tokens or _ANSWER_TOKENS))]:
                total = inside_N2[start, 0] + inside_N2[end, 1]
                yield total, int(window.offsets_N2[start, 0]), int(window.offsets_N2[end, 1])

    def _abstains(self, examples: Sequence[Example]) -> bool:
        """A released model does not say whether it learned to, so the data decides."""
        if self.unanswerable is not None or self.null_threshold is not None:
            return self.unanswerable is not False
        return any(example.label == () or example.classes == MAY_BE_UNANSWERABLE for example in examples)

    def _compared(self, texts: Sequence[str], examples: Sequence[Example]) -> tuple[np.ndarray, str]:
        """Exact match and F1 as [2, N], and the name of the rules."""
        name = self.scoring or ("cmrc" if answers.is_chinese([example.texts[1] for example in examples]) else "squad")
        rule = answers.cmrc if name == "cmrc" else answers.squad
        references = ([answer.text for answer in example.label] for example in examples)
        return np.array(list(map(rule, texts, references))).T, {"cmrc": "CMRC", "squad": "SQuAD"}[name]

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        answerable = np.array([bool(example.label) for example in examples])
        require(
            answerable.any() or examples[0].classes, "No question has an answer. An unlabelled split is for predict."
        )
        texts, tuned_columns = [each["answer"] for each in predictions], {}
        if tuned_here := self._abstains(examples) and self._was_tuned_on(examples):
            tuned_columns = dict(
                zip(("tuned_exact_match", "tuned_f1"), self._compared(texts, examples)[0], strict=True)
            )
            texts = list(map(_untuned_answer, predictions))
        (exact, f1), rules = self._compared(texts, examples)
        columns = {"exact_match": exact, "f1": f1}
        protocol = f"{rules}'s scoring; answers of at most {self.max_answer_tokens or _ANSWER_TOKENS} tokens"
        if answerable.any() and not answerable.all():
            columns |= {"f1_answerable": f1[answerable], "f1_unanswerable": f1[~answerable]}
        if tuned_here:
            protocol += f"; no-answer threshold 0, but {self.null_threshold:.4g} in the predictions and in the scores "
            protocol += "named tuned_, which are optimistic: it was tuned on " + (
                "these questions" if isinstance(self.tuned, str) else "a dev set that may be this one"
            )
        elif self._abstains(examples):
            protocol += f"; no-answer threshold {self.null_threshold or 0:.4g}"
            protocol += ", tuned on the fine-tuning's first dev set" * bool(self.tuned)
            if self.unanswerable is None and self.null_threshold is None:
                protocol += ", since the data has unanswerable questions (for predict, set unanswerable)"
        elif not answerable.all():
            protocol += f"; {np.sum(~answerable):,} questions have no answer, but this model always gives one"
        scores = means(columns | tuned_columns, protocol)
        return scores if any(texts) else checked_for_collapse(scores, ["no answer"] * len(texts))

    def _was_tuned_on(self, examples: Sequence[Example]) -> bool:
        """True too if a model does not say which set tuned it."""
        if isinstance(self.tuned, bool):
            return self.tuned
        return not set(self.tuned.split()).isdisjoint(_marks(examples))

    def calibrated(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Self:
        """The threshold with the highest F1, halfway between two questions' leads."""
        usable = [pair for pair in zip(predictions, examples, strict=True) if pair[0].get("null_lead") is not None]
        if self.null_threshold is not None or not usable or all(example.label for example in examples):
            return self
        marks = " ".join(_marks(examples[:: -(-len(examples) // _MARKS)]))
        predictions, examples = zip(*usable, strict=True)
        answered, silent = (
            self._compared([each["candidates"][0]["answer"] * speaks for each in predictions], examples)[0][1]
            for speaks in (1, 0)
        )
        leads, group = np.unique([each["null_lead"] for each in predictions], return_inverse=True)
        gains = np.cumsum([0, *np.bincount(group, answered - silent)])
        edges = np.concatenate([leads[:1] - 2, leads, leads[-1:] + 2])
        return dataclasses.replace(self, null_threshold=float(edges[gains.argmax() :][:2].mean()), tuned=marks)


def _marks(examples: Sequence[Example]) -> list[str]:
    return [f"{number % 2**32:08x}" for number in text_hashes(example.texts for example in examples).tolist()]


def _untuned_answer(prediction: dict[str, Any]) -> str:
    """With a threshold of 0."""
    lead = prediction["null_lead"]
    return "" if lead is None or lead > 0 else prediction["candidates"][0]["answer"]


def _encoded_passages(examples: Sequence[Example], layout: Layout) -> dict[str, _Passage]:
    """A passage that several questions share is tokenised once."""
    texts, passages = list(dict.fromkeys(example.texts[1] for example in examples)), {}
    for text, (ids_N, offsets_N2) in zip(texts, encode_with_offsets(layout.tokenizer, texts), strict=True):
        if layout.config.filters:  # it reads characters: a word's pieces share one state, so each stands for all of it
            begins_N = ~spellings_of(layout.tokenizer).continues_V[ids_N]
            words = np.column_stack([offsets_N2[begins_N, 0], offsets_N2[np.roll(begins_N, -1), 1]])
            offsets_N2 = words[np.cumsum(begins_N) - 1]
        passages[text] = _Passage(ids_N, widened(offsets_N2, text))
    return passages


def _most_central(starts: Sequence[int], size: int, length: int) -> np.ndarray:
    """For each token, the start of the window that gives it the most context. This is BERT's rule."""
    best_N, owner_N = np.full(length, -1.0), np.zeros(length, int)
    for start in starts if len(starts) > 1 else ():
        inside = np.arange(start, min(start + size, length))
        context = np.minimum(inside - start, inside[::-1] - start) + 0.01 * len(inside)
        better = inside[context > best_N[inside]]
        best_N[better], owner_N[better] = context[better - start], start
    return owner_N


def _target(window: _Window, located: list[Any]) -> tuple[int, int]:
    """The first answer's first and last positions, if all of it is in the window."""
    if located and len(offsets := window.offsets_N2):
        start, end = located[0].start, located[0].start + len(located[0].text)
        inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        if len(inside) and offsets[0, 0] <= start and end <= offsets[-1, 1]:
            return window.first + inside[0], window.first + inside[-1]
    return window.null, window.null
