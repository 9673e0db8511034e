"""The two libraries that split text into tokens, behind one small interface."""

import functools
import itertools
import json
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import sentencepiece
import tokenizers

from gptbert.text.characters import LETTER, MARK, code_points, kinds_of
from gptbert.text.usage import Frame
from gptbert.text.words import UNSPACED

Spans = tuple[list[int], list[tuple[int, int]]]  # ids, and the characters that each covers

_MANY_TEXTS, _MOST_KNOWN = 256, 2**18


class Tokenizers:
    """WordPiece, byte-level BPE, plain bytes, and anything else that a tokenizer.json describes."""

    file = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        self._inner = tokenizers.Tokenizer.from_buffer(content)
        self.truncation_side = (self._inner.truncation or {}).get("direction", "right")
        self._inner.no_truncation()  # some released files cut every text at 128 tokens
        self._inner.no_padding()
        self._inner.encode_special_tokens = True  # text that spells a special token stays text
        self.is_wordpiece = getattr(self._inner.model, "continuing_subword_prefix", None) == "##"
        self.size = max(self._inner.get_vocab().values()) + 1
        self.added = {token.content: token for token in self._inner.get_added_tokens_decoder().values()}
        self.controls = frozenset(i for i, token in self._inner.get_added_tokens_decoder().items() if token.special)
        self._known: dict[str, list[int]] = {}  # the ids of words that were seen in large batches

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._inner.encode_special_tokens = True  # the library does not pickle this

    def encode(self, texts: list[str]) -> list[Spans]:
        return [(each.ids, each.offsets) for each in self._inner.encode_batch(texts, add_special_tokens=False)]

    def encode_ids(self, texts: list[str]) -> list[list[int]]:
        if len(texts) < _MANY_TEXTS or not self._reads_word_by_word:
            return self._ids(texts)
        # Most words recur, and looking one up takes a tenth of the time of tokenising it.
        known = self._known = self._known if len(self._known) < _MOST_KNOWN else {}
        words = [text.split(" ") for text in texts]
        new = list(set(itertools.chain.from_iterable(words)).difference(known))
        known.update(zip(new, self._ids(new), strict=True))
        return [list(itertools.chain.from_iterable(map(known.__getitem__, each))) for each in words]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    @functools.cached_property
    def _reads_word_by_word(self) -> bool:
        """Whether nothing on one side of a space can change the tokens on the other, as with BERT's own rules."""
        inner = self._inner
        return (
            self.is_wordpiece
            and isinstance(inner.normalizer, tokenizers.normalizers.BertNormalizer)
            and isinstance(inner.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer)
            and inner.get_added_tokens_decoder().keys() == self.controls
        )

    def decode(self, ids: list[int]) -> str:
        if not isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel):
            return self._inner.decode(ids, skip_special_tokens=False)
        # That decoder would read the letters of an added token as stand-ins for bytes.
        return _decode_around(self, ids, self._inner.get_added_tokens_decoder().keys(), self._inner.decode)

    def token(self, token_id: int) -> str:
        return self._inner.id_to_token(token_id) or ""

    def find(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def extended(self, tokens: Sequence[str], control: bool) -> "Tokenizers":
        inner = tokenizers.Tokenizer.from_buffer(self.serialize())
        if control:
            inner.add_special_tokens(list(tokens))
        else:
            inner.add_tokens([tokenizers.AddedToken(token, single_word=_is_word(token)) for token in tokens])
        return Tokenizers(inner.to_str().encode())

    def matching(self, ids: Container[int]) -> "Tokenizers":
        """A copy that finds these special tokens in text."""
        content = json.loads(self.serialize())
        for token in content["added_tokens"]:
            token["special"] &= token["id"] not in ids
        return Tokenizers(json.dumps(content).encode())

    def with_released_tokens(self, tokens: Sequence[tokenizers.AddedToken]) -> "Tokenizers":
        if not tokens:
            return self
        inner = tokenizers.Tokenizer.from_buffer(self.serialize())
        inner.add_tokens(list(tokens))
        return Tokenizers(inner.to_str().encode())

    def with_rules(self, casing: Mapping[str, bool | None], prefix_space: bool | None) -> "Tokenizers":
        """A copy with these fields of BERT's normaliser, and with or without a space before each text."""
        content = json.loads(self.serialize())
        normalizer, splitter = content["normalizer"] or {}, content["pre_tokenizer"] or {}
        if normalizer.get("type") == "BertNormalizer":
            normalizer.update(casing)
        if prefix_space is not None:
            if splitter.get("type") == "ByteLevel":
                splitter["add_prefix_space"] = prefix_space
            for step in splitter.get("pretokenizers", [splitter]):
                if step.get("type") == "Metaspace" and (step["prepend_scheme"] != "never") != prefix_space:
                    step["prepend_scheme"] = "always" if prefix_space else "never"
        return Tokenizers(json.dumps(content).encode())

    def frame(self) -> Frame | None:
        """What the file's post-processor adds, if a `Frame` can express it."""
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": self.size, "b": self.size + 1}, "a"))
        if self._inner.post_processor:
            inner.post_processor = self._inner.post_processor
        single, pair = inner.encode("a"), inner.encode("a", "b")
        first, second = single.ids.index(self.size), pair.ids.index(self.size + 1)
        opening, closing = tuple(single.ids[:first]), tuple(single.ids[first + 1 :])
        if len(pair.ids) == 2:  # it says nothing about pairs
            return Frame(opening, closing, closing, pair.type_ids[second])
        frame = Frame(opening, tuple(pair.ids[first + 1 : second]), closing, pair.type_ids[second])
        fits = pair.ids == [*opening, self.size, *frame.middle, self.size + 1, *closing]
        return frame if fits and not any(pair.type_ids[: first + 1]) else None

    def as_word(self, text: str) -> str | None:
        """The text as WordPiece would look it up, if it is one word."""
        text = self._inner.normalizer.normalize_str(text) if self._inner.normalizer else text
        words = self._inner.pre_tokenizer.pre_tokenize_str(text)
        return words[0][0] if len(words) == 1 else None

    def with_words(self, words: Iterable[str]) -> "Tokenizers":
        """As WordPiece's own entries: millions of added tokens would be slow to match."""
        content = json.loads(self.serialize())
        new = [word for word in dict.fromkeys(words) if self.find(word) is None]
        content["model"]["vocab"] = self._inner.get_vocab() | {word: i for i, word in enumerate(new, self.size)}
        return Tokenizers(json.dumps(content).encode())

    def serialize(self) -> bytes:
        return self._inner.to_str().encode()


class SentencePiece:
    file, is_wordpiece = "sentencepiece.model", False
    truncation_side: Literal["right"] = "right"

    def __init__(self, content: bytes) -> None:
        self._inner = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.size = self._inner.get_piece_size()
        self.controls = frozenset(i for i in range(self.size) if self._inner.is_control(i) or self._inner.is_unknown(i))

    def encode(self, texts: list[str]) -> list[Spans]:
        return [(each["ids"], each["offsets"]) for each in self._inner.encode(texts, return_type="offset_mapping")]

    def encode_ids(self, texts: list[str]) -> list[list[int]]:
        return self._inner.encode(texts)

    def decode(self, ids: list[int]) -> str:
        return _decode_around(self, ids, self.controls, self._inner.decode)  # the library drops special tokens

    def token(self, token_id: int) -> str:
        return self._inner.id_to_piece(token_id)

    def find(self, token: str) -> int | None:
        token_id = self._inner.piece_to_id(token)
        return token_id if self.token(token_id) == token else None

    def extended(self, tokens: Sequence[str], control: bool) -> "SentencePiece":
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model, kinds = ModelProto.FromString(self.serialize()), ModelProto.SentencePiece
        for token in dict.fromkeys(token.replace(" ", "▁") for token in tokens):
            kind = kinds.CONTROL if control else kinds.USER_DEFINED
            if (token_id := self.find(token)) is None:
                model.pieces.add(piece=token, type=kind)
            elif token_id not in self.controls:
                model.pieces[token_id].type = kind
        return SentencePiece(model.SerializeToString())

    def matching(self, ids: Container[int]) -> "SentencePiece":
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        model, kinds = ModelProto.FromString(self.serialize()), ModelProto.SentencePiece
        for token_id in self.controls:
            if token_id in ids and model.pieces[token_id].type == kinds.CONTROL:
                model.pieces[token_id].type = kinds.USER_DEFINED
        return SentencePiece(model.SerializeToString())

    def serialize(self) -> bytes:
        return self._inner.serialized_model_proto()


Backend = Tokenizers | SentencePiece


def _is_word(token: str) -> bool:
    """Such a token must not be cut out of a longer word. A marker such as <e1> may touch one."""
    kinds = kinds_of(code_points(token))
    return bool(kinds[0] == LETTER == kinds[kinds != MARK][-1]) and not UNSPACED.search(token)


def _decode_around(
    backend: Backend, ids: list[int], literal: Container[int], decode: Callable[[list[int]], str]
) -> str:
    runs = itertools.groupby(ids, key=literal.__contains__)
    return "".join("".join(map(backend.token, run)) if spelt else decode(list(run)) for spelt, run in runs)


def as_arrays(spans: list[Spans]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All the ids, all the offsets as [N, 2], and the number of tokens in each text."""
    counts = np.array([len(ids) for ids, _ in spans], np.int64)
    chain, total = itertools.chain.from_iterable, int(counts.sum())
    ids = np.fromiter(chain(ids for ids, _ in spans), np.int32, total)
    offsets = np.fromiter(chain(chain(offsets for _, offsets in spans)), np.int64, 2 * total)
    return ids, offsets.reshape(-1, 2), counts
