"""Building what is kept for a corpus between runs: its vocabulary and its token cache."""

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from gptbert.console import note, progress
from gptbert.data.cache import END, MANIFEST, SENTENCE, WORD, TokenCache, shard_file, token_dtype
from gptbert.data.corpus import Corpus, Piece
from gptbert.data.prefetch import map_ahead
from gptbert.store.files import FORMATS, read_json, write_versioned, write_whole
from gptbert.store.records import digest
from gptbert.text.sentences import SentenceRule, sentence_starts
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_saved_tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary
from gptbert.text.words import Segmenter, WordList, word_numbers, word_starts

SAMPLE_CHARACTERS = 2**25
_BATCH_CHARACTERS = 2**18
_BATCHES_PER_SHARD = 256


def vocabulary_for(
    corpora: list[tuple[Corpus, float]], kind: VocabularyKind, size: int, lowercase: bool, root: Path
) -> Tokenizer:
    """Trained once, on a bounded sample in which each corpus has at most its weight's share."""
    key = digest([[(corpus.identity(), weight) for corpus, weight in corpora], kind, size, lowercase])
    folder = root / "vocabularies" / key
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / DESCRIPTION).exists():
            note(f"Training a {kind} vocabulary of up to {size:,} tokens.")
            samples = [corpus.sample(int(SAMPLE_CHARACTERS * weight)) for corpus, weight in corpora]
            texts = [text for sample, _ in samples for text in sample]
            tokenizer = train_vocabulary(texts, kind, size, lowercase)
            used, whole = sum(map(len, texts)), sum(whole for _, whole in samples)
            note(f"It has {len(tokenizer):,} tokens, from {used:,} characters; {whole - used:,} were skipped.")
            tokenizer.save(folder)
    return read_saved_tokenizer(folder)


@dataclasses.dataclass(frozen=True)
class Annotator:
    """Turns pieces of documents into the cache's records."""

    tokenizer: Tokenizer
    sentences: SentenceRule = "prose"
    segmenter: Segmenter | None = None

    @property
    def id_bytes(self) -> int:
        return 2 if len(self.tokenizer) <= 2**16 else 4

    def __call__(self, pieces: list[Piece]) -> np.ndarray:
        texts = [piece.before + piece.text for piece in pieces]
        ids, offsets, counts = self.tokenizer.encode_flat(texts)
        owners = np.repeat(np.arange(len(pieces)), counts)
        new = offsets[:, 0] >= np.array([len(piece.before) for piece in pieces])[owners]
        trailing = offsets[:, 0] >= np.array([len(text.rstrip()) for text in texts])[owners]  # begins no word

        # One pass over all the texts; the blank line between them begins a sentence under either rule.
        joined = "\n\n".join(texts)
        offsets += np.cumsum([0] + [len(text) + 2 for text in texts])[owners, None]
        numbers = word_numbers(joined, self.segmenter)
        opens_sentence = np.zeros(numbers[-1] + 1, bool)
        opens_sentence[numbers[sentence_starts(joined, self.sentences)]] = True
        opens_text = np.diff(owners, prepend=-1) > 0
        opens_word = (word_starts(numbers, offsets) | opens_text) & ~trailing
        flags = opens_word * (WORD + SENTENCE * (opens_sentence[numbers[offsets[:, 0]]] | opens_text))

        records = np.empty(np.count_nonzero(new), token_dtype(self.id_bytes))
        records["id"], records["flags"] = ids[new], flags[new]
        kept = np.bincount(owners[new], minlength=len(pieces))
        closing = np.array([piece.last for piece in pieces]) & ((kept > 0) | [bool(piece.before) for piece in pieces])
        end = np.array((self.tokenizer.special("end"), END), records.dtype)
        return np.insert(records, np.cumsum(kept)[closing], end)


def cache_for(corpus: Corpus, annotator: Annotator, root: Path) -> TokenCache:
    """Opens the cache for exactly this text, vocabulary and rules; builds it, or the rest of it, if need be."""
    rules: list[Any] = [
        annotator.tokenizer.fingerprint,
        annotator.sentences,
        annotator.segmenter,
        FORMATS["token cache"],
    ]
    if annotator.segmenter and not isinstance(annotator.segmenter, WordList):
        # A function's dictionary may be out of sight, so its work on the start of the corpus counts as well.
        start = "\n".join(piece.text for piece in itertools.islice(corpus.pieces(), 64))
        rules.append(word_numbers(start, annotator.segmenter))
    folder = root / "tokens" / digest([corpus.identity(), rules])
    if not (folder / MANIFEST).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / MANIFEST).exists():
                _build(corpus, annotator, folder)
    return TokenCache(folder)


def _build(corpus: Corpus, annotator: Annotator, folder: Path) -> None:
    shards = []
    with progress("Tokenising", corpus.expected_characters()) as update:

        def batches() -> Iterator[list[Piece]]:
            batch, characters, limit = [], 0, _BATCH_CHARACTERS
            for piece in corpus.pieces():
                batch.append(piece)
                characters += len(piece.text) + 1
                if characters >= limit:
                    yield batch
                    update(characters, f"{characters / 1e6:,.0f} million characters")
                    batch, limit = [], characters + _BATCH_CHARACTERS
            if batch:
                yield batch

        # A shard's text is fixed by reading alone, so a finished shard is passed over without tokenising it again.
        for index, numbered in itertools.groupby(enumerate(batches()), lambda item: item[0] // _BATCHES_PER_SHARD):
            receipt = shard_file(folder, index, "json")
            if not receipt.exists():
                records = map_ahead(annotator, (batch for _, batch in numbered), min(8, os.cpu_count() or 1))
                write_whole(receipt, json.dumps(_write_shard(folder, index, records)).encode())
            shards.append(read_json(receipt))
    manifest = {"source": corpus.name, "id_bytes": annotator.id_bytes, "fingerprint": digest(shards), "shards": shards}
    write_versioned(folder / MANIFEST, "token cache", manifest)


def _write_shard(folder: Path, index: int, batches: Iterable[np.ndarray]) -> dict[str, Any]:
    tokens, documents, checksum = 0, 0, hashlib.sha256()
    with shard_file(folder, index, "tokens").open("wb") as body, shard_file(folder, index, "ends").open("wb") as ends:
        for records in batches:
            closed = tokens + 1 + np.flatnonzero(records["flags"] & END)
            body.write(records.tobytes())
            ends.write(closed.astype("<i8").tobytes())
            checksum.update(records.tobytes())
            tokens, documents = tokens + len(records), documents + len(closed)
        for file in (body, ends):
            file.flush()
            os.fsync(file.fileno())
    return {"tokens": tokens, "documents": documents, "sha256": checksum.hexdigest()}
