"""Making vocabularies. The same text always gives the same one."""

import io
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from gptbert.errors import UsageError, require
from gptbert.text.backends import SentencePiece, Tokenizers
from gptbert.text.tokenizer import Tokenizer

VocabularyKind = Literal["wordpiece", "bpe", "sentencepiece"]

# Every vocabulary made here has the control tokens of both families, so any kind serves any objective.
BERT_SPECIALS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "end": "[SEP]", "mask": "[MASK]"}
_BYTE_SPECIALS = {"end": "<|endoftext|>", "cls": "[CLS]", "mask": "[MASK]"}


def train_vocabulary(texts: Sequence[str], kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
    """At most `size` tokens: a small text may not have that many to offer."""
    if kind == "wordpiece":
        return _train_wordpiece(texts, size, lowercase)
    require(size >= 300, f"A {kind} vocabulary holds every byte, so vocab_size must be at least 300, not {size}.")
    return (_train_bpe if kind == "bpe" else _train_sentencepiece)(texts, size, lowercase)


def wordpiece(vocabulary: Sequence[str], unknown: str, normalizer: normalizers.Normalizer) -> Tokenizers:
    inner = _bert_pipeline(models.WordPiece({token: i for i, token in enumerate(vocabulary)}, unk_token=unknown))
    inner.normalizer = normalizer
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


def _bert_pipeline(model: models.WordPiece) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return inner


def _train_bpe(texts: Sequence[str], size: int, lowercase: bool) -> Tokenizer:
    inner = byte_level(models.BPE())
    if lowercase:
        inner.normalizer = normalizers.Lowercase()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - len(_BYTE_SPECIALS), initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(texts, trainer)
    return Tokenizer(Tokenizers(inner.to_str().encode()), _BYTE_SPECIALS)


def _train_wordpiece(texts: Sequence[str], size: int, lowercase: bool) -> Tokenizer:
    inner = _bert_pipeline(models.WordPiece(unk_token="[UNK]"))
    inner.normalizer = normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    # The trainer numbers single characters in hash order and breaks ties by number. Listing them first fixes both.
    counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(texts), 64):
        seen = np.bincount(np.frombuffer("".join(texts[start : start + 64]).encode("utf-32-le"), np.uint32))
        counts[: len(seen)] += seen
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    pieces, alphabet = list(BERT_SPECIALS.values()), []
    for symbol in dict.fromkeys("".join(normalizer.normalize_str("".join(map(chr, commonest))).split())):
        if len(pieces) + 2 <= size:
            joins = len(inner.pre_tokenizer.pre_tokenize_str(normalizer.normalize_str("a" + symbol))) == 1
            alphabet.append(symbol)
            pieces += [symbol, "##" + symbol] if joins else [symbol]
    require(alphabet, f"vocab_size {size} leaves no room for any character of the text; raise it.")
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=pieces,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    inner.train_from_iterator(texts, trainer)
    vocabulary = inner.get_vocab()
    return Tokenizer(
        wordpiece(sorted(vocabulary, key=vocabulary.__getitem__)[:size], "[UNK]", normalizer), BERT_SPECIALS
    )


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
