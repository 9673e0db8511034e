"""Making vocabularies. The same text always gives the same one."""

import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from gptbert.errors import UsageError, require, require_unicode
from gptbert.text.backends import SentencePiece, Tokenizers
from gptbert.text.characters import code_points, comparable
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.words import SOUTHEAST_ASIAN

VocabularyKind = Literal["wordpiece", "bpe", "sentencepiece"]

# Every vocabulary made here has the special tokens of both families, so any kind serves any objective.
BERT_SPECIALS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "end": "[SEP]", "mask": "[MASK]"}
_BYTE_SPECIALS = {"end": "<|endoftext|>", "cls": "[CLS]", "mask": "[MASK]"}
_PART = re.compile(r".{1,16384}\Z|.{1,16383}\S(?= \S)|.{1,16384}", re.DOTALL)


def train_vocabulary(texts: Sequence[str], kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
    """Trains a vocabulary of at most `size` tokens. A small text may give fewer."""
    require_unicode(texts)
    require(
        any(comparable(text).strip() for text in texts),
        "Every training text is empty, so no vocabulary can be made; check the data, and that --text names its column.",
    )
    if kind == "wordpiece":
        return _train_wordpiece(texts, size, lowercase)
    require(size >= 300, f"A {kind} vocabulary holds every byte, so vocab_size must be at least 300, not {size}.")
    return (_train_bpe if kind == "bpe" else _train_sentencepiece)(texts, size, lowercase)


def wordpiece(
    vocabulary: Sequence[str], unknown: str, normalizer: normalizers.Normalizer, cuts_long_words: bool = False
) -> Tokenizers:
    model = models.WordPiece({token: i for i, token in enumerate(vocabulary)}, unk_token=unknown)
    inner = _bert_pipeline(model, normalizer, cuts_long_words)
    return Tokenizers(inner.to_str().encode())


def byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return inner


def bytes_tokenizer() -> Tokenizer:
    """A byte's id is its value."""
    # Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from 256 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(symbol for symbol in alphabet if ord(symbol) >= 256)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    return Tokenizer(Tokenizers(byte_level(models.BPE(vocabulary, [])).to_str().encode()), _BYTE_SPECIALS)


def _bert_pipeline(
    model: models.WordPiece, normalizer: normalizers.Normalizer, cuts_long_words: bool
) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.normalizer, inner.decoder = normalizer, decoders.WordPiece()
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if cuts_long_words:  # over 100 code points make one unknown token, and a Thai sentence has no spaces
        parts = pre_tokenizers.Split(tokenizers.Regex(r".{1,95}\p{M}{0,5}"), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([inner.pre_tokenizer, parts])
    return inner


def _wordpiece_normalizer(characters: str, lowercase: bool) -> normalizers.Normalizer:
    """Combining marks tell words apart, so they are kept if the training text has any.

    If it has none, BERT's rule serves: a word with an accent is better read without it than as an unknown token.
    """
    marked = any(unicodedata.category(each)[0] == "M" for each in characters)
    if not marked and unicodedata.is_normalized("NFD", characters):
        return normalizers.BertNormalizer(lowercase=lowercase)
    keeping = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    return normalizers.Sequence([normalizers.NFC(), keeping])


def _in_parts(texts: Sequence[str]) -> Iterator[str]:
    """A trainer needs over a hundred bytes for each character of a text. A cut between two words changes no count."""
    return (part[0] for text in texts for part in _PART.finditer(text))


def _train_bpe(texts: Sequence[str], size: int, lowercase: bool) -> Tokenizer:
    inner = byte_level(models.BPE())
    if lowercase:
        inner.normalizer = normalizers.Lowercase()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - len(_BYTE_SPECIALS), initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(_in_parts(texts), trainer)
    return Tokenizer(Tokenizers(inner.to_str().encode()), _BYTE_SPECIALS)


def _train_wordpiece(texts: Sequence[str], size: int, lowercase: bool) -> Tokenizer:
    characters = " ".join(_commonest_characters(texts))
    normalizer = _wordpiece_normalizer(characters, lowercase)
    unspaced = bool(re.search(f"[{SOUTHEAST_ASIAN}]", characters))
    inner = _bert_pipeline(models.WordPiece(unk_token="[UNK]"), normalizer, unspaced)
    # The trainer numbers single characters in hash order and breaks ties by number. Listing them first fixes both.
    pieces, alphabet = list(BERT_SPECIALS.values()), []
    for symbol in dict.fromkeys("".join(normalizer.normalize_str(characters).split())):
        if len(pieces) + 2 <= size:
            joins = len(inner.pre_tokenizer.pre_tokenize_str(normalizer.normalize_str("a" + symbol))) == 1
            alphabet.append(symbol)
            pieces += [symbol, "##" + symbol] if joins else [symbol]
    require(
        alphabet,
        f"vocab_size {size} leaves no room for any character of the text; raise it."
        if len(pieces) + 2 > size
        else "The training text holds only control characters, so no vocabulary can be made; check the data.",
    )
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=pieces,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    inner.train_from_iterator(_in_parts(texts), trainer)
    vocabulary = inner.get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)[:size]
    return Tokenizer(wordpiece(tokens, "[UNK]", normalizer, unspaced), BERT_SPECIALS)


def _commonest_characters(texts: Sequence[str]) -> list[str]:
    counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(texts), 64):
        composed = (unicodedata.normalize("NFC", text) for text in texts[start : start + 64])
        seen = np.bincount(code_points("".join(composed)))
        counts[: len(seen)] += seen
    return list(map(chr, np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]))


def _train_sentencepiece(texts: Sequence[str], size: int, lowercase: bool) -> Tokenizer:
    model = io.BytesIO()
    # The trainer skips long lines, so it is handed short stretches, cut before a space where there is one.
    stretches = (stretch for text in texts for stretch in re.findall(r".{1,500}(?= |$)|.{1,500}", text, re.MULTILINE))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=stretches,
            model_writer=model,
            vocab_size=size - len(_BYTE_SPECIALS),
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="nfkc_cf" if lowercase else "identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"SentencePiece could not train ({error}); give more text or a larger vocab_size.") from error
    return Tokenizer(SentencePiece(model.getvalue()), {"unk": "<unk>", **_BYTE_SPECIALS})
