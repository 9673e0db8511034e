"""One interface to every kind of vocabulary."""

import copy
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
from gptbert.text.padding import Padding, Truncation, padded_batch
from gptbert.text.spellings import Spellings
from gptbert.text.usage import Frame, Usage
from gptbert.text.words import Segmenter, word_numbers, word_starts

DESCRIPTION = "vocabulary.json"
# The libraries need over a hundred bytes for each character, so they get only this much at a time.
_BATCH_TEXTS, _BATCH_CHARACTERS = 4096, 2**21
_WINDOW, _MARGIN = 2**18, 2**12  # characters of a long text, and those on each side that may change its tokens


@dataclasses.dataclass(frozen=True)
class Encoding:
    ids: np.ndarray
    offsets: np.ndarray  # [N, 2]: each token's slice of the original string
    word_starts: np.ndarray  # whether each token begins a word


class Tokenizer:
    """Converts text to token ids and back. Call it to get a padded batch with special tokens.

    The `encode` methods add no special tokens. Text that spells one, such as [MASK], is always read as ordinary text.

    `specials` maps roles to ids: `end` closes a document or segment, `cls` opens BERT's input, `mask` hides a token,
    `unk` stands for unknown text, `pad` is for other libraries, and `start`, `delimiter` and `extract` are GPT-1's.
    `usage` holds what else a released tokenizer's files declare, such as the truncation side.
    """

    def __init__(self, backend: Backend, specials: Mapping[str, str], usage: Usage | None = None) -> None:
        require_unicode(specials.values())
        unmarked = [token for token in specials.values() if backend.find(token) not in backend.controls]
        self._backend = backend.extended(unmarked, control=True) if unmarked else backend
        self._spellings, self.usage = dict(specials), usage or Usage()
        self.specials: dict[str, int] = {role: self._backend.find(token) or 0 for role, token in specials.items()}

    def __len__(self) -> int:
        return self._backend.size

    def __repr__(self) -> str:
        specials = " ".join(dict.fromkeys(self._spellings.values())) or "none"
        return f"<Tokenizer: {len(self):,} tokens, {'un' * self.lowercase}cased, special tokens: {specials}>"

    def __call__(
        self,
        texts: str | Sequence[str],
        pairs: str | Sequence[str] | None = None,
        *,
        padding: Padding = "longest",
        truncation: Truncation = False,
        max_length: int | None = None,
        add_special_tokens: bool | None = None,
    ) -> dict[str, np.ndarray]:
        """Returns `input_ids`, `attention_mask` and `token_type_ids` of shape [texts, positions], padded on the right.

        `pairs` holds the second text of each pair. A single string gives a batch of one. `padding` and `truncation`
        mean what they do in transformers, but a text longer than `max_length` is refused unless it is truncated.
        A vocabulary without a padding token pads with its end token.

        The special tokens are those that a released tokenizer declares, BERT's or, after fine-tuning a GPT, GPT-1's.
        By default a vocabulary with <|endoftext|> gets none of BERT's; for a BERT that was trained with such a
        vocabulary, give `add_special_tokens=True`.
        """
        firsts, seconds = self._encoded(texts), None if pairs is None else self._encoded(pairs)
        require(seconds is None or len(seconds) == len(firsts), "texts and pairs must have the same number of texts.")
        pad_id = self.specials.get("pad", self.specials.get("end", 0))
        special = self._frame(add_special_tokens, self.usage.frame)
        return padded_batch(firsts, seconds, special, self.usage, pad_id, padding, truncation, max_length)

    def _encoded(self, texts: str | Sequence[str]) -> list[np.ndarray]:
        listed = [texts] if isinstance(texts, str) else list(texts)
        require(
            listed and all(isinstance(text, str) for text in listed),
            "Give a text or a list of texts. For pairs, give the second texts as a second list.",
        )
        return self.encode_batch(listed)

    def _frame(self, wanted: bool | None, declared: Frame | None) -> Frame:
        ids, end = self.specials, self._spellings.get("end")
        if wanted is False:
            return Frame()
        if "start" in ids:
            return gpt1_frame(self)
        if declared:
            return declared
        if not ("cls" in ids and end and (wanted or end != "<|endoftext|>")):
            return Frame()
        is_roberta = (self._spellings["cls"], end) == ("<s>", "</s>")
        return Frame((ids["cls"],), (ids["end"],) * (1 + is_roberta), (ids["end"],), int(not is_roberta))

    def encode(self, text: str) -> list[int]:
        """Returns the ids of one text, without special tokens."""
        return self.encode_batch([text])[0].tolist()

    def encode_words(self, text: str, segmenter: Segmenter | None = None) -> Encoding:
        """Returns the ids with their offsets and word boundaries."""
        ids, offsets, _ = self.encode_flat([text])
        # A combining mark that the vocabulary erases belongs to the token before it.
        ends = np.minimum(widened(offsets, text)[:, 1], np.append(offsets[:, 0], len(text))[1:])
        offsets[:, 1] = np.maximum(offsets[:, 1], ends)
        return Encoding(ids, offsets, word_starts(word_numbers(text, segmenter), offsets))

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text in a list, without special tokens or padding."""
        require_unicode(texts)
        arrays: list[np.ndarray] = []
        with progress("Tokenising", len(texts), transient=True) if len(texts) > _BATCH_TEXTS else nullcontext() as show:
            for batch in _batches(texts, _BATCH_TEXTS):
                if len(batch[0]) > _WINDOW:
                    arrays.append(np.concatenate([ids for ids, _ in self._in_windows(batch[0])]))
                    continue
                lists = self._backend.encode_ids(batch)
                edges = list(itertools.accumulate(map(len, lists), initial=0))
                ids = self._without_controls(np.fromiter(itertools.chain.from_iterable(lists), np.int32, edges[-1]))
                arrays += [ids[first:stop] for first, stop in itertools.pairwise(edges)]
                if show:
                    show(len(arrays), f"{len(arrays):,} of {len(texts):,} texts")
        return arrays

    def encode_flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the concatenated ids of all texts, their offsets as [N, 2], and each text's number of tokens."""
        require_unicode(texts)
        parts = [as_arrays([])]
        for batch in _batches(texts, len(texts)):
            if len(batch[0]) > _WINDOW:
                ids, offsets = map(np.concatenate, zip(*self._in_windows(batch[0]), strict=True))
                parts.append((ids, offsets, np.array([len(ids)])))
            else:
                parts.append(as_arrays(self._backend.encode(batch)))
        ids, offsets, counts = map(np.concatenate, zip(*parts, strict=True))
        return self._without_controls(ids), offsets, counts

    def _in_windows(self, text: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and offsets of a long text. Each window is read with its margins, and gives the tokens it begins."""
        for start in range(0, len(text) + 1, _WINDOW):
            first = max(0, start - _MARGIN)
            ids, offsets, _ = as_arrays(self._backend.encode([text[first : start + _WINDOW + _MARGIN]]))
            offsets += first
            own = (start <= offsets[:, 0]) & (offsets[:, 0] < start + _WINDOW)
            yield self._without_controls(ids[own]), offsets[own]

    def _without_controls(self, ids: np.ndarray) -> np.ndarray:
        if "unk" in self.specials:  # a foreign vocabulary may list a special token among its ordinary pieces
            ids[self.is_control[ids]] = self.specials["unk"]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of a sequence of ids."""
        return self._backend.decode(self.checked(list(ids)).tolist())

    def tokens(self, ids: Iterable[int]) -> list[str]:
        """Returns the token string of each id."""
        return [self._backend.token(token_id) for token_id in self.checked(list(ids)).tolist()]

    def checked(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns the ids as an array, and refuses any outside the vocabulary, which JAX would silently clamp."""
        array = np.asarray(ids)
        require(array.size == 0 or array.dtype.kind in "iu", f"Token ids must be integers, not {array.dtype}.")
        outside = array[(array < 0) | (array >= len(self))]
        require(outside.size == 0, f"Token ids must be from 0 to {len(self) - 1}; got {outside[:5].tolist()}.")
        return array.astype(np.int32)

    def special(self, role: str) -> int:
        """Returns the id of the special token with this role, such as `mask` or `end`."""
        require(
            role in self.specials,
            f"The vocabulary has no {role} token. Use another, or add one and train it: "
            f"model.add_special_tokens({role}='[{role.upper()}]').",
        )
        return self.specials[role]

    @functools.cached_property
    def is_control(self) -> np.ndarray:
        """For each id, whether it is a special token. The unknown token counts as text."""
        return np.isin(np.arange(len(self)), list(self._backend.controls - {self.specials.get("unk")}))

    @functools.cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self)), list(self._backend.controls))

    @property
    def lowercase(self) -> bool:
        return self.encode("The A") == self.encode("the a")

    def with_tokens(self, tokens: str | Sequence[str]) -> "Tokenizer":
        """Returns a copy in which each of `tokens` is one token. Existing ids keep their meaning.

        A token is found anywhere in a text, but one that begins and ends with a letter or digit only as a whole word.
        """
        tokens = [tokens] if isinstance(tokens, str) else tokens
        require(all(map(str.strip, tokens)), "A token is blank; leave it out.")
        require_unicode(tokens)
        controls = [token for token in tokens if self._backend.find(token) in self._backend.controls]
        require(not controls, f"{', '.join(controls)}: a special token cannot become text; choose another spelling.")
        new = [token for token in tokens if len(ids := self.encode(token)) != 1 or ids[0] == self.specials.get("unk")]
        taken = [token for token in new if (i := self._backend.find(token)) is not None and self.decode([i]) != token]
        require(
            not taken, f"{', '.join(taken)}: the vocabulary uses that spelling for other text, so it cannot be added."
        )
        return Tokenizer(self._backend.extended(new, control=False), self._spellings, self.usage)

    def with_specials(self, **spellings: str) -> "Tokenizer":
        """Returns a copy with special tokens for the roles that do not have one yet."""
        return Tokenizer(self._backend, spellings | self._spellings, self.usage)

    @functools.cached_property
    def fingerprint(self) -> str:
        usage = self.usage
        unusual = {  # only these, so that the fingerprint of any other tokenizer stays what it was
            "truncation_side": usage.truncation_side == "left",
            "frame": usage.frame not in (None, self._frame(None, None)),
            "bos": usage.bos is not None,
            "stops": usage.stops,
            "mask_keeps_space": usage.mask_keeps_space,
        }
        rules = self.specials | {name: getattr(usage, name) for name in unusual if unusual[name]}
        return hashlib.sha256(self._backend.serialize() + json.dumps(rules, sort_keys=True).encode()).hexdigest()[:16]

    def save(self, folder: PathLike) -> None:
        """Saves the tokenizer in a folder that `load_tokenizer` can open."""
        path = as_folder(folder)
        is_ours = (path / DESCRIPTION).exists()
        require(
            is_ours or not (path / self._backend.file).exists(),
            f"{folder} already holds another library's vocabulary; give an empty or a new folder.",
        )
        require(
            not (is_ours and (path / "model.json").exists())
            or read_saved_tokenizer(path).fingerprint == self.fingerprint,
            f"{folder} holds a model, whose weights need its own vocabulary; give an empty or a new folder.",
        )
        self._write(path)

    def _write(self, path: Path) -> None:
        write_whole(path / self._backend.file, self._backend.serialize())
        content = {"file": self._backend.file, "specials": self._spellings}
        usage = {"usage": vars(self.usage)} if self.usage.recorded else {}
        write_versioned(path / DESCRIPTION, "tokenizer", content | usage)


def _batches(texts: Sequence[str], most: int) -> Iterator[list[str]]:
    """In order. A text that is longer than a window is a batch of its own."""
    batch: list[str] = []
    room = 0
    for text in texts:
        size = _BATCH_CHARACTERS + 1 if len(text) > _WINDOW else len(text)
        if size > room or len(batch) == most or not batch:
            yield from [batch] if batch else []
            batch, room = [], _BATCH_CHARACTERS
        batch.append(text)
        room -= size
    yield from [batch] if batch else []


def gpt1_frame(tokenizer: Tokenizer) -> Frame:
    """[START] a [DELIMITER] b [EXTRACT], less any of these that the vocabulary lacks."""
    ids = tokenizer.specials
    opening, middle, closing = ((ids[role],) if role in ids else () for role in ("start", "delimiter", "extract"))
    return Frame(opening, middle, closing)


def document_opening(tokenizer: Tokenizer) -> tuple[int, ...]:
    """What a decoder has read when it predicts a text's first token. By default, the end of the document before."""
    usage = tokenizer.usage
    first = tokenizer.specials.get("end") if usage.bos is None else usage.bos
    return prompt_opening(tokenizer) or (() if first is None else (first,))


def prompt_opening(tokenizer: Tokenizer) -> tuple[int, ...]:
    """What a released decoder's tokenizer puts before every text."""
    return tokenizer.usage.frame.opening if tokenizer.usage.frame else ()


def needs_space(tokenizer: Tokenizer) -> bool:
    """Whether a word that is tokenised alone needs a space before it, to have the tokens that it has in a text."""
    alone = tokenizer.encode("a")
    return alone != tokenizer.encode(" a") and alone * 2 != tokenizer.encode("a a")


def mask_takes_space(tokenizer: Tokenizer) -> bool:
    """Whether the space before a word is part of its token, as in BPE and SentencePiece, and so is hidden with it."""
    tokens = map(tokenizer._backend.token, range(len(tokenizer)))
    return not tokenizer.usage.mask_keeps_space and any(len(each) > 1 and each[0] in " Ġ▁" for each in tokens)


def with_usage(tokenizer: Tokenizer, usage: Usage, without_roles: Sequence[str] = ()) -> Tokenizer:
    spellings = {role: token for role, token in tokenizer._spellings.items() if role not in without_roles}
    return Tokenizer(tokenizer._backend, spellings, usage)


def for_fresh_weights(tokenizer: Tokenizer) -> Tokenizer:
    """Without the format of the model that it came with, which the new weights will never see."""
    usage = Usage(truncation_side=tokenizer.usage.truncation_side, recorded=tokenizer.usage.recorded)
    return tokenizer if usage == tokenizer.usage else with_usage(tokenizer, usage)


@functools.lru_cache(maxsize=4)
def matching(tokenizer: Tokenizer, ids: frozenset[int] | None = None) -> Tokenizer:
    """A copy that finds these special tokens in text, or all of them. It is for prompts, and never for data."""
    found = copy.copy(tokenizer)
    found._backend = tokenizer._backend.matching(tokenizer._backend.controls if ids is None else ids)
    vars(found).pop("is_control", None)
    return found


def encode_with_offsets(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each text's ids and offsets, tokenised in parallel batches."""
    for start in range(0, len(texts), _BATCH_TEXTS // 8):  # offsets make the records larger still
        ids, offsets, counts = tokenizer.encode_flat(texts[start : start + _BATCH_TEXTS // 8])
        for first, stop in itertools.pairwise([0, *np.cumsum(counts).tolist()]):
            yield ids[first:stop], offsets[first:stop]


def serialized(tokenizer: Tokenizer) -> tuple[str, bytes]:
    """The name and the content of the file that its library reads."""
    return tokenizer._backend.file, tokenizer._backend.serialize()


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
    by_id = {backend.find(word) or 0: each for word, each in found.items()}
    return Tokenizer(backend, tokenizer._spellings, tokenizer.usage), by_id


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
        backend = read_backend(folder / description["file"])
        return Tokenizer(backend, description["specials"], Usage.read(description.get("usage")))
