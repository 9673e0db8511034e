"""From pieces of documents to a token cache's records."""

import dataclasses

import numpy as np

from gptbert.data.tokens.corpus import Piece
from gptbert.data.tokens.layout import END, SENTENCE, WORD, id_bytes_for, token_dtype
from gptbert.text.sentences import SentenceRule, sentence_starts
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.words import Segmenter, word_numbers, word_starts

_TEXTS_AT_ONCE = 2048  # for many more, the tokenizer would draw a progress bar of its own


@dataclasses.dataclass(frozen=True)
class Annotator:
    tokenizer: Tokenizer
    sentences: SentenceRule = "prose"
    segmenter: Segmenter | None = None
    boundaries: bool = True  # whether words and sentences are marked

    def word_numbers(self, text: str) -> np.ndarray:
        return word_numbers(text, self.segmenter)

    @property
    def dtype(self) -> np.dtype:
        return token_dtype(id_bytes_for(len(self.tokenizer)), self.boundaries)

    def __call__(self, pieces: list[Piece]) -> np.ndarray:
        records, counts = self._with_flags(pieces) if self.boundaries else self._ids_alone(pieces)
        closing = np.array([piece.last for piece in pieces]) & ((counts > 0) | [bool(piece.before) for piece in pieces])
        end = np.array((self.tokenizer.special("end"), *[END] * self.boundaries), self.dtype)
        return np.insert(records, np.cumsum(counts)[closing], end)

    def _ids_alone(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """The records, and how many each piece has. Tokenizers are much faster when no offsets are asked of them."""
        rows = self._encoded([piece.before + piece.text for piece in pieces])
        continued = [index for index, piece in enumerate(pieces) if piece.before]
        known = self._encoded([pieces[index].before for index in continued])
        for index, ids in zip(continued, known, strict=True):
            joined = not np.array_equal(rows[index][: len(ids)], ids)  # a token spans the cut
            rows[index] = self._encoded([pieces[index].text])[0] if joined else rows[index][len(ids) :]
        return np.concatenate(rows).astype(self.dtype["id"]).view(self.dtype), np.array(list(map(len, rows)))

    def _encoded(self, texts: list[str]) -> list[np.ndarray]:
        parts = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
        return [ids for part in parts for ids in self.tokenizer.encode_batch(part)]

    def _with_flags(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        texts = [piece.before + piece.text for piece in pieces]
        ids, offsets, counts = self.tokenizer.encode_flat(texts)
        owners = np.repeat(np.arange(len(pieces)), counts)
        new = offsets[:, 0] >= np.array([len(piece.before) for piece in pieces])[owners]
        trailing = offsets[:, 0] >= np.array([len(text.rstrip()) for text in texts])[owners]  # begins no word

        # One pass over all the texts; the blank line between them begins a sentence under either rule.
        joined = "\n\n".join(texts)
        offsets += np.cumsum([0] + [len(text) + 2 for text in texts])[owners, None]
        numbers = self.word_numbers(joined)
        opens_sentence = np.zeros(numbers[-1] + 1, bool)
        opens_sentence[numbers[sentence_starts(joined, self.sentences)]] = True
        opens_text = np.diff(owners, prepend=-1) > 0
        opens_word = (word_starts(numbers, offsets) | opens_text) & ~trailing
        flags = opens_word * (WORD + SENTENCE * (opens_sentence[numbers[offsets[:, 0]]] | opens_text))

        records = np.empty(np.count_nonzero(new), self.dtype)
        records["id"], records["flags"] = ids[new], flags[new]
        return records, np.bincount(owners[new], minlength=len(pieces))
