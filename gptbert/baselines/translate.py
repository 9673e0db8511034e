"""Translating with a decoder of the task's own, which is how CoVe's encoder is trained."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gptbert.baselines.recurrent import CoVe
from gptbert.baselines.translator import BEGIN_OR_END, LstmDecoder, Translator
from gptbert.data.datasets.examples import Example, id_of
from gptbert.data.datasets.parallel import language_name, translation_columns, translation_records
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.metrics.generated import uncased_bleu, uncased_words
from gptbert.metrics.scores import Scores
from gptbert.nn.config import Config
from gptbert.nn.network import Network
from gptbert.settings import check_fields, setting
from gptbert.tasks.base import Batch, Inference, Layout, Row, Supervised, Term
from gptbert.tasks.formats import Format
from gptbert.tasks.supervised.with_head import mean_over
from gptbert.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Translate(Supervised):
    """Machine translation with an attentional decoder, which is how CoVe is trained."""

    languages: tuple[str, ...] = setting(
        (), "The source and target languages, such as en de; by default the order of the two files."
    )
    max_new_tokens: int | None = setting(
        None, "The maximum output length; by default that of the longest training target.", low=1
    )
    # The decoder's words: the end token, and the ids that the training targets hold.
    written: tuple[int, ...] = ()

    adjustable = ("max_new_tokens",)
    reads_aligned_files = True

    def __post_init__(self) -> None:
        check_fields(self)
        object.__setattr__(self, "written", tuple(self.written))
        require(len(self.languages) in (0, 2), "languages must name two: from, and to.")

    @property
    def main_metric(self) -> str:
        return "bleu"

    def read(self, source: Source) -> list[Example]:
        records = iter(translation_records(source))
        origin, goal = translation_columns(source, first := next(records), self.languages)
        names = language_name(origin), language_name(goal)
        way = (origin, goal) if all(names) else ()
        return source.take(
            Example((r.text(origin),), tuple(r.texts(goal)) if goal else None, r.where, id=id_of(r), classes=way)
            for r in itertools.chain([first], records)
        )

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        return dataclasses.replace(self, languages=self.languages or examples[0].classes)

    def vocabulary(self, tokenizer: Tokenizer, config: Config) -> Tokenizer:
        return tokenizer

    def encode(self, examples: Sequence[Example], layout: Layout, training: bool) -> list[Row]:
        for example in examples:
            require(len(example.texts) == 1, f"{example.where} has {len(example.texts)} texts; the model takes 1.")
        ways = {tuple(map(language_name, way)) for way in (self.languages, *(each.classes for each in examples)) if way}
        require(len(ways) < 2, f"The model translates {' to '.join(self.languages)}; give the texts in that order.")
        form, tokenizer = Format(layout), layout.tokenizer
        sources = tokenizer.encode_batch([example.texts[0].strip() for example in examples])
        rows = [form.row(ids)._replace(example=number, origin=tokenizer) for number, ids in enumerate(sources)]
        if not training:
            return rows
        texts = [example.label[0].strip() for example in examples]
        targets = tokenizer.encode_batch(texts)
        sample = list(zip(texts[:200], targets, strict=False))
        lost = sum(uncased_words(tokenizer.decode(ids)) != uncased_words(text) for text, ids in sample)
        require(
            lost <= 0.1 * len(sample),
            f"The vocabulary cannot spell {lost} of the first {len(sample)} targets: it lacks their letters or strips "
            "their accents. Train one with --no-lowercase.",
        )
        return [self._with_targets(row, ids, layout) for row, ids in zip(rows, targets, strict=True)]

    def _with_targets(self, row: Row, ids: np.ndarray, layout: Layout) -> Row:
        targets = np.append(ids, np.int32(layout.tokenizer.special("end")))[: layout.seq_len]
        size = max(len(targets), row.arrays["lengths"])
        arrays = row.arrays | {"targets": targets, "scored": np.ones(len(targets), np.int32)}
        padded = {name: np.pad(each, (0, size - len(each))) if each.ndim else each for name, each in arrays.items()}
        return row._replace(arrays=padded, truncated=row.truncated or len(ids) >= layout.seq_len)

    def sized(self, rows: Sequence[Row], layout: Layout) -> Self:
        targets, end = (
            [row.arrays["targets"][row.arrays["scored"] > 0] for row in rows],
            layout.tokenizer.special("end"),
        )
        ids = np.setdiff1d(np.concatenate(targets), [end]).tolist()
        new = set(ids) - set(self.written) if self.written else ()
        require(not new, f"The kept decoder never wrote {len(new):,} of the targets' tokens; leave keep_head out.")
        longest = self.max_new_tokens or max(map(len, targets))
        return dataclasses.replace(self, written=self.written or (end, *ids), max_new_tokens=longest)

    def head(self, config: Config) -> Translator:
        return Translator(len(self.written), parent=None)

    def _decoder(self, network: Network, batch: Batch) -> LstmDecoder:
        states_BSD, head = network(batch["tokens"], batch["lengths"], batch.get("segments")), network.head
        if network.config.backbone is CoVe:  # as in the paper, the decoder does not see the word vectors
            states_BSD = states_BSD[..., network.config.token_width :]
        assert head is not None
        return head(states_BSD, batch["lengths"])

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        places_V = np.zeros(network.config.vocab_size, np.int32)
        places_V[list(self.written)] = np.arange(len(self.written))
        targets_BT, rate = jnp.asarray(places_V)[batch["targets"]], network.config.dropout
        logits = self._decoder(network, batch).teacher_forced(
            targets_BT, lambda x, site: network.dropout(x, rate, site)
        )
        return mean_over(optax.softmax_cross_entropy_with_integer_labels(logits, targets_BT), batch["scored"] > 0)

    def greedy(self, network: Network, batch: Batch) -> Array:
        return self._decoder(network, batch).greedy(self.max_new_tokens or 0)

    def predict(self, model: Inference, rows: Sequence[Row], examples: Sequence[Example]) -> list[dict[str, Any]]:
        written, texts = np.array(self.written), []
        for words_T, row in zip(model.outputs(self.greedy, rows), rows, strict=True):
            texts.append(row.origin.decode(written[words_T[np.cumsum(words_T == BEGIN_OR_END) == 0]]).strip())
        return [{"text": text} for text in texts]

    def score(self, predictions: Sequence[dict[str, str]], examples: Sequence[Example]) -> Scores:
        scores = uncased_bleu([each["text"] for each in predictions], [each.label for each in examples])
        copied = uncased_bleu([each.texts[0] for each in examples], [each.label for each in examples]).metrics["bleu"]
        protocol = (
            f"greedy, up to {self.max_new_tokens} tokens; {scores.protocol}; copying the source gives {copied:.4f}"
        )
        return dataclasses.replace(scores, protocol=protocol, details={"bleu_of_copying": copied})
