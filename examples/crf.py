"""A tagger with a linear-chain conditional random field (Lafferty et al. 2001), which scores whole sequences of tags.

    python examples/crf.py TRAIN.conll DEV.conll runs/crf [MODEL]

`Crf(head_kind="bilstm")` is the BiLSTM-CRF of Lample et al. (2016). Axes: B rows, T positions, W words, C tags.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax

import gptbert as gb


class CrfHead(gb.nn.Head):
    @nn.compact
    def __call__(self, x_BTD: Any) -> Any:
        moves_CC = self.param("moves", nn.initializers.zeros, (self.outputs, self.outputs))  # from a tag to the next
        return super().__call__(x_BTD), jnp.broadcast_to(moves_CC, (len(x_BTD), *moves_CC.shape))


def through(logits_WC: np.ndarray, moves_CC: np.ndarray, combine: Any) -> np.ndarray:
    """Combines the scores of all the sequences that give each word each tag, by a forward and a backward pass."""
    before_WC, after_WC = np.zeros((2, *logits_WC.shape))
    for word in range(1, len(logits_WC)):
        before_WC[word] = combine(before_WC[word - 1] + logits_WC[word - 1] + moves_CC.T, axis=1)
        after_WC[-word - 1] = combine(after_WC[-word] + logits_WC[-word] + moves_CC, axis=1)
    return before_WC + logits_WC + after_WC


@dataclasses.dataclass(frozen=True, kw_only=True)
class Crf(gb.Tag):
    def head(self, config: gb.Config) -> CrfHead:
        plain = super().head(config)
        return CrfHead(config, plain.outputs, plain.mixed_layers, plain.lstm_width, parent=None)

    def terms(self, logits: Any, batch: dict[str, Any]) -> dict[str, gb.Term]:
        """Only one token of each word is scored, and the chain skips the others."""

        def row_loss(logits_TC: Any, moves_CC: Any, tags_T: Any, scored_T: Any) -> Any:
            def add_word(state: Any, word: Any) -> Any:
                """`paths_C` sums over the sequences that end in each tag, relative to the gold sequence's score."""
                (paths_C, last), (logits_C, tag, scored) = state, word
                moved_C = jax.nn.logsumexp(paths_C + moves_CC.T, axis=1) - moves_CC[last, tag]
                paths_C = jnp.where(last < 0, 0, moved_C) + logits_C - logits_C[tag]
                return (jnp.where(scored, paths_C, state[0]), jnp.where(scored, tag, last)), None

            (paths_C, last), _ = jax.lax.scan(add_word, (jnp.zeros(self.width), -1), (logits_TC, tags_T, scored_T))
            return jnp.where(last < 0, 0, jax.nn.logsumexp(paths_C))

        losses_B = jax.vmap(row_loss)(logits[0], logits[1], batch["labels"], batch["scored"])
        return {"label_loss": gb.Term(losses_B.sum(), batch["scored"].sum())}

    def decode(self, logits: Sequence[Any], rows: Sequence[gb.Row], examples: Sequence[gb.Example]) -> list[Any]:
        """The best sequence, as Viterbi's algorithm finds it, with the marginal probability of each of its tags."""
        words, predictions = self.word_logits([each[0] for each in logits], rows, examples), []
        moves_CC = logits[0][1] if logits else np.zeros(0)  # texts without words have no rows
        for example, logits_WC in zip(examples, words, strict=True):
            best_WC, all_WC = (through(logits_WC, moves_CC, combine) for combine in (np.max, logsumexp))
            predictions.append(self.prediction(example, best_WC.argmax(axis=1), softmax(all_WC, axis=1)))
        return predictions


def run(train: str, dev: str, out: str, model: str = "google/bert_uncased_L-2_H-128_A-2", **changes: Any) -> gb.Result:
    # The moves start at zero and must grow to the size of logits, so they learn faster.
    settings: dict[str, Any] = {"optimizer": "adamw", "lr": 3e-4, "lr_multipliers": {"moves$": 100}} | changes
    return gb.finetune(gb.Finetune(model=model, task=Crf(), train=train, dev=dev, out=out, **settings))


if __name__ == "__main__":
    print(run(*sys.argv[1:]).metrics)
