"""Sentence pairs for next-sentence prediction and sentence order, drawn round a window of the token stream.

As in BERT, whole sentences are gathered up to a target length and divided at a random sentence boundary. Unlike
there, the label is a fair coin whatever the text, and an overlong pair loses only its two outer ends: the form of a
pair then says nothing about its label.
"""

from typing import Literal, NamedTuple

import numpy as np

from gptbert.data.tokens.layout import SENTENCE, WORD
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream


class Pairs(NamedTuple):
    ids_BT: np.ndarray  # the first segment and then the second, with nothing between
    flags_BT: np.ndarray
    first_B: np.ndarray  # the segments' lengths
    second_B: np.ndarray
    labels_B: np.ndarray  # 0 where the second truly follows the first


class _Passage:
    """Three rows' worth of one document, from a given place, or from earlier if the document would run out."""

    def __init__(self, stream: Stream, inside_B: np.ndarray, from_B: np.ndarray, budget: int) -> None:
        self.document_start_B, self.document_end_B = stream.document_around(inside_B)
        origin_B = np.maximum(self.document_start_B, np.minimum(from_B, self.document_end_B - budget))
        self.ids_BT, self.flags_BT = stream.read(origin_B, 3 * budget)
        self.size_B = np.minimum(3 * budget, self.document_end_B - origin_B)
        self.index_T = np.arange(3 * budget)
        self.sentences_BT = (self.flags_BT & SENTENCE > 0) & (self.index_T < self.size_B[:, None])
        self.sentences_BT[:, 0] |= origin_B == self.document_start_B

    def next_sentence(self, at_least_B: np.ndarray) -> np.ndarray:
        """The first sentence start from there on, or the passage's end."""
        found_BT = self.sentences_BT & (self.index_T >= at_least_B[:, None])
        return np.where(found_BT.any(axis=1), found_BT.argmax(axis=1), self.size_B)

    def draw_start(
        self, by_sentence_B: np.ndarray, low_B: np.ndarray, high_B: np.ndarray, u_B: np.ndarray
    ) -> np.ndarray:
        """One of the sentence or word starts strictly between the bounds, or `low_B` if there is none."""
        starts_BT = np.where(by_sentence_B[:, None], self.sentences_BT, self.flags_BT & WORD > 0)
        starts_BT &= (self.index_T > low_B[:, None]) & (self.index_T < high_B[:, None])
        seen_BT = np.cumsum(starts_BT, axis=1, dtype=np.int32)
        drawn_B = (seen_BT > (u_B * seen_BT[:, -1]).astype(np.int32)[:, None]).argmax(axis=1)
        return np.where(seen_BT[:, -1] > 0, drawn_B, low_B)


def draw_pairs(windows: Windows, budget: int, task: Literal["nsp", "sop"], short_share: float) -> Pairs:
    """Pairs of at most `budget` tokens. A document of one word gives an empty second segment, and no label."""
    stream, starts_B = windows.stream, windows.starts_B
    place, short, shortness, cut, label, other_place, other_cut = windows.uniform("pair", 7).T
    target_B = np.where(short < short_share, 2 + (shortness * (budget - 1)).astype(int), budget)

    # A window may hold several documents; each epoch picks one of them afresh.
    inside_B = starts_B + (place * np.minimum(budget, len(stream) - starts_B)).astype(int)
    own = _Passage(stream, inside_B, starts_B, budget)
    begin_B = own.next_sentence(np.zeros_like(starts_B))
    begin_B = np.where(begin_B < np.minimum(budget, own.size_B - 1), begin_B, 0)
    second_sentence_B = own.next_sentence(begin_B + 1)
    end_B = own.next_sentence(np.maximum(begin_B + target_B, second_sentence_B + 1))
    by_sentence_B = second_sentence_B < end_B  # a lone sentence is divided between words
    cut_B = own.draw_start(by_sentence_B, begin_B, end_B, cut)
    cut_B = np.where(cut_B > begin_B, cut_B, end_B)

    labels_B = (label < 0.5) & (cut_B < end_B)
    first, second = np.stack([begin_B, cut_B]), np.stack([cut_B, end_B])  # starts and stops in `ids_BT`
    ids_BT, flags_BT = own.ids_BT, own.flags_BT
    if task == "sop":
        first, second = np.where(labels_B, second, first), np.where(labels_B, first, second)
    else:
        elsewhere_B = windows.outside(own.document_start_B, own.document_end_B + 1, other_place)
        other = _Passage(stream, elsewhere_B, elsewhere_B, budget)
        wanted_B = np.maximum(1, target_B - (cut_B - begin_B))
        # If the true segment ran out with its document, aim half a sentence short of its length, to overshoot to it.
        half_sentence_B = own.size_B // (2 * np.maximum(1, own.sentences_BT.sum(axis=1)))
        wanted_B = np.where(end_B - cut_B < wanted_B, np.maximum(1, end_B - cut_B - half_sentence_B), wanted_B)
        # Where the document is long enough, a false second segment starts early enough to be as long as a true one.
        latest_B = np.maximum(
            other.size_B - wanted_B * (other.size_B >= budget), other.next_sentence(np.ones_like(cut_B)) + 1
        )
        start_B = other.draw_start(by_sentence_B, np.zeros_like(cut_B), np.minimum(latest_B, other.size_B), other_cut)
        stop_B = other.next_sentence(start_B + wanted_B)
        second = np.where(labels_B, ids_BT.shape[1] + np.stack([start_B, stop_B]), second)
        ids_BT, flags_BT = np.hstack([ids_BT, other.ids_BT]), np.hstack([flags_BT, other.flags_BT])

    first_B, second_B = fit_pair(first[1] - first[0], second[1] - second[0], budget)
    past_cut_BT = np.arange(budget) - first_B[:, None]
    sources_BT = past_cut_BT + np.where(past_cut_BT < 0, first[1][:, None], second[0][:, None])
    ids_BT, flags_BT = (np.take_along_axis(x, np.minimum(sources_BT, x.shape[1] - 1), 1) for x in (ids_BT, flags_BT))
    return Pairs(ids_BT, flags_BT, first_B, second_B, labels_B.astype(np.int32))


def fit_pair(first: np.ndarray, second: np.ndarray, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths left after taking tokens from the longer side (from the second, in a tie) until both fit."""
    first = np.minimum(first, np.maximum(budget - second, (budget + 1) // 2))
    return first, np.minimum(second, budget - first)
