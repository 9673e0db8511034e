"""One interface to every kind of vocabulary."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from gptbert.console import progress
from gptbert.errors import UsageError, require, require_unicode
from gptbert.store.files import PathLike, as_described, as_folder, read_versioned, write_versioned, write_whole
from gptbert.text.backends import Backend, SentencePiece, Tokenizers, as_arrays
from gptbert.text.characters import widened
from gptbert.text.spellings import Spellings
from gptbert.text.words import Segmenter, word_numbers, word_starts

DESCRIPTION = "vocabulary.json"
_BATCH_TEXTS = 4096  # the libraries' own records are a hundred times the size of the ids


@dataclasses.dataclass(frozen=True)
class Encoding:
    ids: np.ndarray
    offsets: np.ndarray  # [N, 2]: each token's slice of the original string
    word_starts: np.ndarray  # whether each token begins a word


class Tokenizer:
    """Text to ids and back. No control token is ever added to a text or read from one.

    `specials` maps roles to ids: `end` closes a document or segment, `cls` opens BERT's input, `mask` hides a token,
    `unk` stands for unknown text, `pad` is for other libraries, and `start`, `delimiter` and `extract` are GPT-1's.
    """

    def __init__(self, backend: Backend, specials: Mapping[str, str]) -> None:
        require_unicode(specials.values())
        unmarked = [token for token in specials.values() if backend.find(token) not in backend.controls]
        self._backend = backend.extended(unmarked, control=True) if unmarked else backend
        self._spellings = dict(specials)
        self.specials: dict[str, int] = {role: self._backend.find(token) or 0 for role, token in specials.items()}

    def __len__(self) -> int:
        return self._backend.size

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_words(self, text: str, segmenter: Segmenter | None = None) -> Encoding:
        """The ids with their offsets and word boundaries."""
        ids, offsets, _ = self.encode_flat([text])
        # A combining mark that the vocabulary erases belongs to the token before it.
        ends = np.minimum(widened(offsets, text)[:, 1], np.append(offsets[:, 0], len(text))[1:])
        offsets[:, 1] = np.maximum(offsets[:, 1], ends)
        return Encoding(ids, offsets, word_starts(word_numbers(text, segmenter), offsets))

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        require_unicode(texts)
        arrays: list[np.ndarray] = []
        with progress("Tokenising", len(texts), transient=True) if len(texts) > _BATCH_TEXTS else nullcontext() as show:
            for start in range(0, len(texts), _BATCH_TEXTS):
                lists = self._backend.encode_ids(list(texts[start : start + _BATCH_TEXTS]))
                edges = list(itertools.accumulate(map(len, lists), initial=0))
                ids = self._without_controls(np.fromiter(itertools.chain.from_iterable(lists), np.int32, edges[-1]))
                arrays += [ids[first:stop] for first, stop in itertools.pairwise(edges)]
                if show:
                    show(len(arrays), f"{len(arrays):,} of {len(texts):,} texts")
        return arrays

    def encode_flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids of all the texts in a row, their offsets as [N, 2], and the number of tokens in each text."""
        require_unicode(texts)
        ids, offsets, counts = as_arrays(self._backend.encode(list(texts)))
        return self._without_controls(ids), offsets, counts

    def _without_controls(self, ids: np.ndarray) -> np.ndarray:
        if "unk" in self.specials:  # a foreign vocabulary may list a control token among its ordinary pieces
            ids[self.is_control[ids]] = self.specials["unk"]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(self.checked(list(ids)).tolist())

    def tokens(self, ids: Iterable[int]) -> list[str]:
        """Each id as the vocabulary spells it."""
        return [self._backend.token(token_id) for token_id in self.checked(list(ids)).tolist()]

    def checked(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """JAX would clamp or wrap a bad index in silence."""
        array = np.asarray(ids)
        require(array.size == 0 or array.dtype.kind in "iu", f"Token ids must be integers, not {array.dtype}.")
        outside = array[(array < 0) | (array >= len(self))]
        require(outside.size == 0, f"Token ids must be from 0 to {len(self) - 1}; got {outside[:5].tolist()}.")
        return array.astype(np.int32)

    def special(self, role: str) -> int:
        require(
            role in self.specials,
            f"The vocabulary has no {role} token; use another, or add one: with_specials({role}='[{role.upper()}]').",
        )
        return self.specials[role]

    @functools.cached_property
    def is_control(self) -> np.ndarray:
        """For each id, whether it is structure and not text. The unknown token is text."""
        return np.isin(np.arange(len(self)), list(self._backend.controls - {self.specials.get("unk")}))

    @functools.cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self)), list(self._backend.controls))

    @property
    def lowercase(self) -> bool:
        return self.encode("The A") == self.encode("the a")

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy in which each of `tokens` is one token. Existing ids keep their meaning.

        A token is found anywhere in a text, but one that begins and ends with a letter or digit only as a whole word.
        """
        require(not isinstance(tokens, str) and all(map(str.strip, tokens)), "Give a list of tokens, none blank.")
        require_unicode(tokens)
        controls = [token for token in tokens if self._backend.find(token) in self._backend.controls]
        require(not controls, f"{', '.join(controls)}: a control token cannot become text; choose another spelling.")
        new = [token for token in tokens if len(ids := self.encode(token)) != 1 or ids[0] == self.specials.get("unk")]
        taken = [token for token in new if (i := self._backend.find(token)) is not None and self.decode([i]) != token]
        require(
            not taken, f"{', '.join(taken)}: the vocabulary uses that spelling for other text, so it cannot be added."
        )
        return Tokenizer(self._backend.extended(new, control=False), self._spellings)

    def with_specials(self, **spellings: str) -> "Tokenizer":
        """A copy with control tokens for the roles that are not yet filled."""
        return Tokenizer(self._backend, spellings | self._spellings)

    @functools.cached_property
    def fingerprint(self) -> str:
        roles = json.dumps(self.specials, sort_keys=True).encode()
        return hashlib.sha256(self._backend.serialize() + roles).hexdigest()[:16]

    def save(self, folder: PathLike) -> None:
        path = as_folder(folder)
        require(
            not (path / self._backend.file).exists() or (path / DESCRIPTION).exists() or (path / "model.json").exists(),
            f"{folder} already holds another library's vocabulary; give an empty or a new folder.",
        )
        write_whole(path / self._backend.file, self._backend.serialize())
        write_versioned(path / DESCRIPTION, "tokenizer", {"file": self._backend.file, "specials": self._spellings})


def encode_with_offsets(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each text's ids and offsets, tokenised in parallel batches."""
    for start in range(0, len(texts), _BATCH_TEXTS // 8):  # offsets make the records larger still
        ids, offsets, counts = tokenizer.encode_flat(texts[start : start + _BATCH_TEXTS // 8])
        for first, stop in itertools.pairwise([0, *np.cumsum(counts).tolist()]):
            yield ids[first:stop], offsets[first:stop]


def serialized(tokenizer: Tokenizer) -> tuple[str, bytes]:
    """The name and the content of the file that its library reads."""
    return tokenizer._backend.file, tokenizer._backend.serialize()


def differ_only_in_matching(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether they are the same but for which added tokens must be whole words."""
    rules = [
        (each.specials, each._backend.serialize().replace(b'"single_word":true', b'"single_word":false'))
        for each in (one, other)
    ]
    return rules[0] == rules[1]


@functools.lru_cache(maxsize=4)
def spellings_of(tokenizer: Tokenizer) -> Spellings:
    require(tokenizer._backend.is_wordpiece, "A model that reads characters needs a WordPiece vocabulary; give one.")
    tokens, marks = tokenizer.tokens(range(len(tokenizer))), map(tokenizer.special, ("cls", "end"))
    return Spellings.of(tokenizer.fingerprint, tokens, tokenizer.is_control, *marks)


def with_vectors(
    tokenizer: Tokenizer, vectors: Iterable[tuple[str, np.ndarray]]
) -> tuple[Tokenizer, dict[int, np.ndarray]]:
    """A copy that holds these words whole, and their vectors by id. An exact spelling wins, then the first."""
    backend = tokenizer._backend
    require(backend.is_wordpiece, "Word vectors need a WordPiece vocabulary; set tokenizer to wordpiece.")
    assert isinstance(backend, Tokenizers)
    found: dict[str, np.ndarray] = {}
    for spelling, vector in vectors:
        if (word := backend.as_word(spelling)) and (word == spelling or word not in found):
            found[word] = vector
    backend = backend.with_words(found)
    return Tokenizer(backend, tokenizer._spellings), {backend.find(word) or 0: each for word, each in found.items()}


def read_backend(path: Path) -> Backend:
    try:
        return (Tokenizers if path.suffix == ".json" else SentencePiece)(path.read_bytes())
    except Exception as error:  # both libraries raise plain exceptions
        raise UsageError(f"{path} is not a readable vocabulary ({error}); restore it from a copy.") from error


def read_saved_tokenizer(folder: Path) -> Tokenizer:
    description = read_versioned(folder / DESCRIPTION, "tokenizer")
    with as_described(folder / DESCRIPTION):
        known = description["file"] in (Tokenizers.file, SentencePiece.file)
        require(known, f"{folder / DESCRIPTION} names a file that is not its vocabulary; restore it from a copy.")
        return Tokenizer(read_backend(folder / description["file"]), description["specials"])
