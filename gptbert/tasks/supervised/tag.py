"""A label for each word: named entities, parts of speech."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import optax
from jax import Array
from scipy.special import softmax

from gptbert.console import note
from gptbert.data.datasets.examples import Example
from gptbert.data.datasets.tagged import read_tagged, sentence
from gptbert.data.io.source import Source
from gptbert.errors import UsageError, require
from gptbert.metrics.classes import checked_for_collapse, confusion
from gptbert.metrics.entities import SCHEME_TAG, entities_in, score_entities
from gptbert.metrics.scores import Scores, of_sums
from gptbert.nn.config import Config
from gptbert.settings import setting
from gptbert.tasks.base import Batch, Layout, Row, Term
from gptbert.tasks.formats import Format
from gptbert.tasks.supervised.labels import WithClasses, classes_in, listed
from gptbert.tasks.supervised.with_head import TaskWithHead, mean_over
from gptbert.text.characters import character_slices
from gptbert.text.tokenizer import Tokenizer, needs_space
from gptbert.text.words import UNSPACED, word_slices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tag(WithClasses, TaskWithHead):
    """Token classification, such as named-entity recognition (NER) or part-of-speech tagging."""

    labels: tuple[str, ...] = setting((), "The tags, in order; by default those of the training set, sorted.")
    unit: Literal["word", "character"] | None = setting(
        None, "What raw text is split into; by default as in the training file."
    )
    piece: Literal["first", "last"] | None = setting(
        None, "The subword token that carries a word's tag; by default the last if attention is causal."
    )
    document_context: bool | None = setting(None, "Fill each sequence with the neighbouring sentences of its document.")

    per_token = True
    adjustable = ("unit", "document_context")

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {label: self._classes.index(label) for label in self.labels}

    def _index(self, tag: str, where: str) -> int:
        """Most tags are spelt exactly as a label is, and that is much quicker to find."""
        return self._indices[tag] if tag in self._indices else self._classes.index(tag, where)

    @property
    def _marks_entities(self) -> bool:
        return all(map(SCHEME_TAG.fullmatch, self.labels))

    @property
    def main_metric(self) -> str:
        return "f1" if self._marks_entities else "accuracy"

    def read(self, source: Source) -> list[Example]:
        return read_tagged(source)

    def example(self, given: Any, where: str) -> Example:
        """Raw text, or a list of words."""
        texts = super().example(given, where).texts
        return Example(texts, None, where) if isinstance(given, str) else sentence(texts, None, where)

    def _labels_of(self, examples: Sequence[Example]) -> tuple[str, ...]:
        declared = self.labels or examples[0].classes
        labels = declared or classes_in((tag, each.where) for each in examples for tag in each.label)
        require(
            declared or not all(map(str.isdecimal, labels)), "The tags are numbers; name them, in order, with --labels."
        )
        return labels

    def before_sampling(self, examples: Sequence[Example]) -> Self:
        require(not self.document_context, "A sample's sentences have no neighbours; leave document_context out.")
        return dataclasses.replace(self, labels=self._labels_of(examples))

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        labels = self._labels_of(examples)
        strays = [label for label in labels if not SCHEME_TAG.fullmatch(label)]
        if strays and 2 * sum(label[1:2] in ("-", "_") and label not in strays for label in labels) > len(labels) - 2:
            where = next((each.where for each in examples if strays[0] in each.label), "labels")
            raise UsageError(f"{where} has the tag {strays[0]!r} among tags like B-PER; fix it.")
        require(
            strays or len(set(map(str.casefold, labels))) == len(labels),
            "Entities are scored without regard to case, and two of the tags differ only in case; rename one.",
        )
        words = [each.texts[0][start:end] for each in examples[:1000] for start, end in each.words or ()]
        unspaced = [word for word in words if UNSPACED.search(word)]
        by_character = len(unspaced) > 0.2 * len(words) and all(len(character_slices(word)) == 1 for word in unspaced)
        unit = self.unit or ("character" if by_character else "word")
        scoring = "as entities" if not strays else f"one by one, since {strays[0]!r} is no tag like I-PER"
        note(f"{len(labels)} tags, one for each {unit}: {listed(labels)}. They are scored {scoring}.")
        piece = self.piece or ("last" if config.attention == "causal" else "first")
        return dataclasses.replace(super().fitted(examples, config), labels=labels, unit=unit, piece=piece)  # type: ignore[arg-type]

    def _words(self, example: Example) -> Sequence[tuple[int, int]]:
        if example.words is not None:
            return example.words
        return (character_slices if self.unit == "character" else word_slices)(example.texts[0])

    def _gold(self, example: Example) -> list[str]:
        """An entity of a known type may come in another scheme than the model's."""
        kinds = {label[2:].casefold() for label in self.labels} if self._marks_entities else set()
        return [
            tag
            if SCHEME_TAG.fullmatch(tag) and kinds and tag[2:].casefold() in kinds
            else self.labels[self._index(tag, example.where)]
            for tag in example.label
        ]

    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        form, rows = Format(layout), []
        words = [[each.texts[0][start:end] for start, end in self._words(each)] for each in examples]
        pieces = self._pieces(set(itertools.chain(*words)), layout.tokenizer)
        longest = max(1, form.room(1) // 2)  # a longer word loses its end, so that it fits a window
        for numbers in self._read_together(examples):
            parts = [pieces[word][:longest] for number in numbers for word in words[number]]
            ids, edges, first = np.concatenate([np.zeros(0, np.int32), *parts]), np.cumsum([0, *map(len, parts)]), 0
            for number in numbers:
                example, stop = examples[number], first + len(words[number])
                gold = example.label and self._gold(example)
                cut = any(len(pieces[word]) > longest for word in words[number])
                for low, high, start, end in _windows(edges, first, stop, form.room(1), layout.config.attention):
                    carriers = edges[low + 1 : high + 1] - 1 if self.piece == "last" else edges[low:high]
                    row = form.row(ids[start:end])._replace(origin=carriers - start + len(form.opening))
                    if training:
                        row.arrays.update(self._targets(row, gold[low - first : high - first], example.where))
                    rows.append(row._replace(example=number, truncated=cut))
                first = stop
        return rows

    def _read_together(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """The numbers of the examples that are context for each other."""
        for document, group in itertools.groupby(range(len(examples)), lambda number: examples[number].document):
            numbers = list(group)
            yield from [numbers] if self.document_context and document is not None else ([each] for each in numbers)

    def _targets(self, row: Row, tags: Sequence[str], where: str) -> dict[str, np.ndarray]:
        labels_T, scored_T = np.zeros((2, len(row.arrays["tokens"])), np.int32)
        labels_T[row.origin], scored_T[row.origin] = [self._index(tag, where) for tag in tags], 1
        return {"labels": labels_T, "scored": scored_T}

    def _pieces(self, words: set[str], tokenizer: Tokenizer) -> dict[str, np.ndarray]:
        """Each word on its own, so that no token spans two. One that the tokenizer erases still needs a token."""
        listed, stand_in = list(words), np.array([tokenizer.specials.get("unk", tokenizer.ordinary_ids[0])], np.int32)
        space = " " * (self.unit != "character" and needs_space(tokenizer))
        encoded = tokenizer.encode_batch([space + word for word in listed])
        return {word: ids if len(ids) else stand_in for word, ids in zip(listed, encoded, strict=True)}

    def terms(self, logits: Array, batch: Batch) -> dict[str, Term]:
        return mean_over(optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]), batch["scored"] > 0)

    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        shares = (softmax(logits_WC, axis=1) for logits_WC in self.word_logits(logits, rows, examples))
        return [
            self.prediction(example, shares_WC.argmax(axis=1), shares_WC)
            for example, shares_WC in zip(examples, shares, strict=True)
        ]

    def word_logits(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[np.ndarray]:
        """From each row's [positions, tags] to each example's [words, tags], joined over its windows."""
        parts: list[list[np.ndarray]] = [[np.zeros((0, self.width))] for _ in examples]
        for logits_TC, row in zip(logits, rows, strict=True):
            parts[row.example].append(logits_TC[row.origin])
        return [np.concatenate(own) for own in parts]

    def prediction(self, example: Example, chosen_W: np.ndarray, probabilities_WC: np.ndarray) -> dict[str, Any]:
        """What `predict` returns, entities included, given each word's index into `labels`."""
        text, words, sure = example.texts[0], self._words(example), probabilities_WC[np.arange(len(chosen_W)), chosen_W]
        tags = [self.labels[index] for index in chosen_W]
        prediction: dict[str, Any] = {
            "words": [text[start:end] for start, end in words],
            "tags": tags,
            "probabilities": sure.tolist(),
        }
        if self._marks_entities:
            prediction["entities"] = [
                {
                    "type": kind,
                    "text": text[start:end],
                    "start": start,
                    "end": end,
                    "probability": float(sure[first:stop].mean()),
                }
                for kind, first, stop in entities_in(tags)
                for start, end in [(words[first][0], words[stop - 1][1])]
            ]
        return prediction

    def score(self, predictions: Sequence[dict[str, Any]], examples: Sequence[Example]) -> Scores:
        predicted, gold = [each["tags"] for each in predictions], [self._gold(example) for example in examples]
        if self._marks_entities:
            scores = score_entities(predicted, gold)
        else:
            counts = [(sum(map(str.__eq__, *pair)), len(pair[1])) for pair in zip(predicted, gold, strict=True)]
            scores = of_sums(counts, lambda right, words: {"accuracy": right / words}, "over all the words")
        flat = [list(itertools.chain(*tags)) for tags in (gold, predicted)]
        commonest = max(collections.Counter(flat[0]).values(), default=0) / max(1, len(flat[0]))
        scores.details["baseline"] = {"f1": 0.0} if self._marks_entities else {"accuracy": commonest}
        names = list(dict.fromkeys([*self.labels, *flat[0]]))
        indices = {name: index for index, name in enumerate(names)}
        scores.details.update(confusion([indices[tag] for tag in flat[0]], [indices[tag] for tag in flat[1]], names))
        protocol = scores.protocol + "; with document context" * bool(self.document_context)
        return checked_for_collapse(dataclasses.replace(scores, protocol=protocol), list(map(repr, flat[1])))


def _windows(
    edges: np.ndarray, first: int, stop: int, room: int, attention: str
) -> Iterator[tuple[int, int, int, int]]:
    """Words `first` to `stop`, each once: a run of them, and the tokens of whole words that it is read among."""
    core = room if edges[stop] - edges[first] <= room else max(1, room // 2)
    while first < stop:
        high = min(stop, int(np.searchsorted(edges, edges[first] + core, "right")) - 1)
        spare = room - (edges[high] - edges[first])
        ahead = {"causal": 0, "right-to-left": spare}.get(attention, spare // 2)
        start = edges[np.searchsorted(edges, edges[first] - spare + min(ahead, edges[-1] - edges[high]))]
        end = edges[high] if attention == "causal" else edges[np.searchsorted(edges, start + room, "right") - 1]
        yield first, high, start, end
        first = high
