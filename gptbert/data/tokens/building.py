"""Building what is kept for a corpus between runs: its vocabulary and its token cache."""

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gptbert.console import note, progress
from gptbert.data.io.prefetch import map_ahead
from gptbert.data.tokens.cache import END, MANIFEST, SENTENCE, WORD, TokenCache, shard_file, token_dtype
from gptbert.data.tokens.corpus import Corpus, Piece
from gptbert.devices import hosts, stopping
from gptbert.errors import require
from gptbert.store.files import FORMATS, locked, read_json, refresh, whole_file, write_versioned, write_whole
from gptbert.store.records import digest
from gptbert.text import first_release_words
from gptbert.text.sentences import SentenceRule, sentence_starts
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_saved_tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary
from gptbert.text.words import Segmenter, WordList, word_numbers, word_starts

SAMPLE_CHARACTERS = 2**25
_BATCH_CHARACTERS = 2**18
_BATCHES_PER_SHARD = 256
# These are part of the names in the cache, so that nothing made by the first release's rules is taken for today's.
_WORD_RULES, _WORDPIECE_RULES = "word rules 2", "wordpiece rules 2"


class _Team(NamedTuple):
    """The hosts that build something in one folder."""

    folder: Path
    place: int
    size: int

    def is_stopped(self) -> bool:
        return any(hosts.exchange(stopping.asked())) if self.size > 1 else stopping.asked()


@contextmanager
def _team(parent: Path, key: Any, corpora: list[Corpus]) -> Iterator[_Team]:
    """Hosts that share `parent` work as one, under the first one's name for the work: their copies' dates differ."""
    keys, sizes = zip(*hosts.exchange([digest(key), digest([corpus.sizes() for corpus in corpora])]), strict=True)
    require(len(set(sizes)) == 1, f"The hosts find different files under {corpora[0].name}; give all the same ones.")
    shared = hosts.share(parent)
    team = _Team(parent / keys[0], hosts.index(), hosts.count()) if shared else _Team(parent / digest(key), 0, 1)
    with nullcontext() if team.place else locked(team.folder):
        if shared:  # otherwise a neighbour may be waiting for this lock, and could not answer
            hosts.exchange()
        yield team
    hosts.exchange()
    refresh(team.folder)


def vocabulary_for(
    corpora: list[tuple[Corpus, float]], kind: VocabularyKind, size: int, lowercase: bool, root: Path
) -> Tokenizer:
    """Trained once, on a bounded sample in which each corpus has at most its weight's share."""
    key: list[Any] = [[(corpus.identity(), weight) for corpus, weight in corpora], kind, size, lowercase]
    key += [_WORDPIECE_RULES] * (kind == "wordpiece")
    with _team(root / "vocabularies", key, [corpus for corpus, _ in corpora]) as (folder, place, _):
        if place == 0 and not (folder / DESCRIPTION).exists():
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
    old_words: bool = False  # for a run that began with the first release's definition of a word

    def word_numbers(self, text: str) -> np.ndarray:
        return (first_release_words.word_numbers if self.old_words else word_numbers)(text, self.segmenter)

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
        numbers = self.word_numbers(joined)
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
        rules.append(annotator.word_numbers(start))
    rules += [_WORD_RULES] * (not annotator.old_words)
    with _team(root / "tokens", [corpus.identity(), rules], [corpus]) as team:
        built = (team.folder / MANIFEST).exists()
        count = 0 if built else _build(corpus, annotator, team)
        if not team.is_stopped() and team.place == 0 and not built:
            refresh(team.folder)
            shards = [read_json(shard_file(team.folder, index, "json")) for index in range(count)]
            manifest = {"source": corpus.name, "id_bytes": annotator.id_bytes, "fingerprint": digest(shards)}
            write_versioned(team.folder / MANIFEST, "token cache", manifest | {"shards": shards})
    stopping.stop_if_asked()
    return TokenCache(team.folder)


def _build(corpus: Corpus, annotator: Annotator, team: _Team) -> int:
    """Every host reads all the text, and tokenises its own share of the shards. Returns how many there are."""
    index = -1
    with progress("Tokenising", corpus.expected_characters(), transient=True) as update:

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
            if index % team.size == 0 and team.is_stopped():
                break
            receipt = shard_file(team.folder, index, "json")
            if index % team.size == team.place and not receipt.exists():
                records = map_ahead(annotator, (batch for _, batch in numbered), min(8, os.cpu_count() or 1))
                write_whole(receipt, json.dumps(_write_shard(team.folder, index, records)).encode())
    return index + 1


def _write_shard(folder: Path, index: int, batches: Iterable[np.ndarray]) -> dict[str, Any]:
    tokens, documents, checksum = 0, 0, hashlib.sha256()
    with whole_file(shard_file(folder, index, "tokens")) as body, whole_file(shard_file(folder, index, "ends")) as ends:
        for records in batches:
            closed = tokens + 1 + np.flatnonzero(records["flags"] & END)
            body.write(records.tobytes())
            ends.write(closed.astype("<i8").tobytes())
            checksum.update(records.tobytes())
            tokens, documents = tokens + len(records), documents + len(closed)
    return {"tokens": tokens, "documents": documents, "sha256": checksum.hexdigest()}
