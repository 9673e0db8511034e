"""Building a corpus's token cache, with all the hosts and all their cores."""

import concurrent.futures
import itertools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptbert.console import progress
from gptbert.data.io.prefetch import map_ahead
from gptbert.data.io.table_settings import table_options
from gptbert.data.tokens import layout
from gptbert.data.tokens.annotator import Annotator
from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.corpus import Corpus
from gptbert.data.tokens.prepared import open_prepared, prepared_folder
from gptbert.data.tokens.shards import Job, Receipt, Tokenising, read_receipt
from gptbert.data.tokens.team import Team, team_for
from gptbert.data.tokens.token_files import Converting, holds_ids
from gptbert.data.tokens.vocabulary import has_vocabulary, replace_vocabulary
from gptbert.data.tokens.workers import working_on
from gptbert.devices import stopping
from gptbert.errors import UsageError, require
from gptbert.store.code import source_hash
from gptbert.store.files import FORMATS, read_json, refresh, remove_partial_files, sizes_in, write_versioned
from gptbert.store.records import digest
from gptbert.text.words import WordList

WORD_RULES = "word rules 2"  # part of a cache's name, to be changed with the definition of a word
_SECONDS_BETWEEN_REPORTS = 0.5


def cache_for(corpus: Corpus, annotator: Annotator, root: Path) -> TokenCache:
    """Opens the cache for exactly this text, vocabulary and rules; builds it, or the rest of it, if need be."""
    tokenizer = annotator.tokenizer
    if folder := prepared_folder(corpus):
        return open_prepared(folder, tokenizer)
    if holds_ids(corpus):
        key = [corpus.identity()[:2], tokenizer.fingerprint, FORMATS["token cache"]]
        return built(corpus, key, root, lambda: Converting(corpus, tokenizer), None)
    rules = [*text_rules(corpus, annotator, FORMATS["token cache"]), WORD_RULES] + ["ids alone"] * (
        not annotator.boundaries
    )
    key, reading = [corpus.identity(), rules], reading_options(corpus, annotator)
    return built(corpus, key, root, lambda: Tokenising(corpus, annotator, corpus.groups()), reading)


def text_rules(corpus: Corpus, annotator: Annotator, version: int) -> list[Any]:
    rules: list[Any] = [annotator.tokenizer.fingerprint, annotator.sentences, annotator.segmenter, version]
    if annotator.segmenter and not isinstance(annotator.segmenter, WordList):
        # A function's dictionary may be out of sight, so its work on the start of the corpus counts as well.
        start = "\n".join(piece.text for piece in itertools.islice(corpus.pieces(), 64))
        rules += [source_hash(annotator.segmenter), annotator.word_numbers(start)]
    return rules


def reading_options(corpus: Corpus, annotator: Annotator) -> dict[str, Any]:
    """The settings that are fixed once the text is tokenised, as plain JSON."""
    table = {name: list(value) if name == "columns" else value for name, value in table_options(corpus.table).items()}
    text = {"documents": corpus.documents, "text": corpus.column, "encoding": corpus.encoding, "limit": corpus.limit}
    segmenter = annotator.segmenter and digest(annotator.segmenter)
    return {**text, **table, "sentences": annotator.sentences, "segmenter": segmenter}


def built(corpus: Corpus, key: Any, root: Path, job: Callable[[], Job], reading: dict[str, Any] | None) -> TokenCache:
    with team_for(root / "tokens", key, [corpus]) as team:
        if not team.exchange(team.place == 0 and is_built(team.folder))[0]:
            _build(job(), team, reading)
    stopping.stop_if_asked()
    return TokenCache(team.folder)


def is_built(folder: Path) -> bool:
    """A damaged manifest is written again from the receipts."""
    with suppress(UsageError):
        return (folder / layout.MANIFEST).exists() and bool(read_json(folder / layout.MANIFEST))
    return False


def _deleted(folder: Path) -> UsageError:
    return UsageError(f"The token cache {folder} was deleted while it was being built; run the same command again.")


def _build(job: Job, team: Team, reading: dict[str, Any] | None) -> None:
    folder, unfinished = team.folder, []
    if team.place == 0:
        remove_partial_files(folder)
        if not has_vocabulary(folder):
            replace_vocabulary(folder, job.tokenizer)
        unfinished = [(group, each.shards) for group, each in enumerate(_receipts(job, folder)) if not each.is_finished]
    unfinished = sorted(team.exchange(unfinished)[0], key=lambda each: -job.sizes[each[0]])  # so that all end together
    refresh(folder)
    if not _write_groups(job, team, unfinished) or team.place:
        return
    refresh(folder)
    receipts = _receipts(job, folder)
    if not (all(each.is_finished for each in receipts) and has_vocabulary(folder)):
        raise _deleted(folder)
    shards = [shard for each in receipts for shard in each.shards]
    require(sum(shard["tokens"] for shard in shards), f"{job.corpus.name} holds no text; give files with some.")
    manifest = {
        "source": job.corpus.name,
        "reading": reading,
        "files": job.corpus.file_marks(),
        "id_bytes": job.dtype["id"].itemsize,
        "boundaries": layout.has_flags(job.dtype),
        "end": job.tokenizer.special("end"),
        "block_bytes": layout.BLOCK_BYTES,
        "fingerprint": digest([{name: shard[name] for name in ("tokens", "documents", "sha256")} for shard in shards]),
        "groups": [len(each.shards) for each in receipts],
        "shards": shards,
    }
    write_versioned(folder / layout.MANIFEST, "token cache", manifest)


def _receipts(job: Job, folder: Path) -> list[Receipt]:
    folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted
    present = sizes_in(folder)
    return list(map_ahead(lambda group: read_receipt(folder, group, job.dtype, present), range(len(job.sizes)), 16))


def _write_groups(job: Job, team: Team, unfinished: list[Any]) -> bool:
    """Each host takes its share. Returns False if one of them is asked to stop first."""
    own = [(group, Receipt(shards)) for group, shards in unfinished[team.place :: team.size]]
    total = job.corpus.expected_characters()
    before = sum(job.sizes) - sum(job.sizes[group] for group, _ in unfinished)
    with working_on(job, team.folder, own) as work, progress("Tokenising", total, transient=True) as show:
        waiting = set(work.futures)
        while True:
            ended, waiting = concurrent.futures.wait(waiting, _SECONDS_BETWEEN_REPORTS, "FIRST_EXCEPTION")
            for each in ended:
                if each.exception() and not has_vocabulary(team.folder):
                    raise _deleted(team.folder) from each.exception()
                each.result()
            reports = team.exchange([stopping.asked(), len(waiting), int(work.read.sum())])
            stopped, left, read = map(sum, zip(*reports, strict=True))
            if stopped or not left:
                return not stopped
            finished = f"{len(job.sizes) - left:,} of {len(job.sizes):,} groups of files finished"
            show(before + read, f"{read / 1e6:,.0f} MB read" + f", {finished}" * (len(job.sizes) > 1))
