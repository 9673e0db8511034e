"""Training a vocabulary on a bounded sample of a corpus, without the text that will be held out."""

import random
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gptbert.console import note
from gptbert.data.io.prefetch import map_ahead
from gptbert.data.tokens import holdout
from gptbert.data.tokens.corpus import Corpus, Portion
from gptbert.data.tokens.team import team_for
from gptbert.errors import UsageError
from gptbert.store.files import write_whole
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_saved_tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary

SAMPLE_CHARACTERS = 2**25
_PLACES = 64  # at which a corpus of many files is sampled
# Part of the name in the cache, to be changed with the rules.
_WORDPIECE_RULES = "wordpiece rules 2"


def vocabulary_for(
    corpora: list[tuple[Corpus, float]], kind: VocabularyKind, size: int, lowercase: bool, root: Path, share: float = 0
) -> Tokenizer:
    """Trained once. Each corpus has at most its weight's part of the sample, and `share` of it will be held out."""
    key: list[Any] = [[(corpus.identity(), weight) for corpus, weight in corpora], kind, size, lowercase]
    key += [_WORDPIECE_RULES] * (kind == "wordpiece") + [share] * bool(share)
    with team_for(root / "vocabularies", key, [corpus for corpus, _ in corpora]) as (folder, place, _):
        if place == 0 and not has_vocabulary(folder):
            note(f"Training a {kind} vocabulary of up to {size:,} tokens.")
            texts = [text for each, weight in corpora for text in sample(each, int(SAMPLE_CHARACTERS * weight), share)]
            tokenizer = train_vocabulary(texts, kind, size, lowercase)
            note(f"It has {len(tokenizer):,} tokens, from a sample of {sum(map(len, texts)):,} characters.")
            replace_vocabulary(folder, tokenizer)
    return read_saved_tokenizer(folder)


def has_vocabulary(folder: Path) -> bool:
    """A damaged one does not count, because the cache can make it again."""
    with suppress(UsageError):
        return (folder / DESCRIPTION).exists() and bool(read_saved_tokenizer(folder))
    return False


def replace_vocabulary(folder: Path, tokenizer: Tokenizer) -> None:
    """`save` would refuse a folder in which a kill, or another run, has left a vocabulary half written."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save(scratch)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == DESCRIPTION):
            write_whole(folder / file.name, file.read_bytes())


class _Drawn(NamedTuple):
    draw: float
    text: str
    document: int
    start: int  # in the document


def sample(corpus: Corpus, characters: int, share: float = 0) -> list[str]:
    """An even sample of at most about that many characters, always the same."""
    groups = corpus.groups()
    if (edges := holdout.stretches(len(groups))) is not None:
        return _starts_of_stretches(corpus, groups, edges, characters, share)
    draws, chance, size, documents, start = random.Random(0), 1.0, 0, 0, 0
    kept: list[_Drawn] = []
    lengths = []  # of the documents, while they are few enough for their tails to be held out
    for piece in corpus.pieces():
        if (draw := draws.random()) < chance:
            kept.append(_Drawn(draw, piece.text, documents, start))
            size += len(piece.text)
        start += len(piece.text)
        if piece.last:
            lengths += [start] * (documents <= holdout.MOST_TAILS)
            documents, start = documents + 1, 0
        while size > characters and len(kept) > 1:
            chance *= 0.8
            kept = [each for each in kept if each.draw < chance] or kept[:1]
            size = sum(len(each.text) for each in kept)
    return _not_held_out(kept, documents, np.array(lengths), share) if share else [each.text for each in kept]


def _not_held_out(kept: list[_Drawn], documents: int, lengths: np.ndarray, share: float) -> list[str]:
    """Follows `hold_out`, which counts tokens. They do not exist yet, so its limits are taken with a margin."""
    by_document = documents >= holdout.MANY_DOCUMENTS
    by_tail = not by_document
    if by_document:
        edges, firsts = holdout.held_documents(documents, share)
        if documents <= holdout.MOST_TAILS:
            before = np.cumsum([0, *lengths])
            excess = (before[edges[1:]] - before[firsts]).sum() / (share * before[-1])
            by_document, by_tail = excess < 3, excess > 1.5  # `hold_out` changes its rule at 2
    if by_document:
        numbers = np.array([each.document for each in kept])
        is_held = numbers >= firsts[np.searchsorted(edges, numbers, "right") - 1]
        kept = [each for each, held in zip(kept, is_held, strict=True) if not held]
    if not by_tail:
        return [each.text for each in kept]
    cuts = (max(0, int(lengths[each.document] * (1 - _with_margin(share))) + 1 - each.start) for each in kept)
    # The margin is training text, and may have the only full stops, so punctuation is kept.
    return [each.text[:cut] + re.sub(r"\w", "", each.text[cut:]) for each, cut in zip(kept, cuts, strict=True)]


def _with_margin(share: float) -> float:
    return min(2 * share, share + 0.1)


def _starts_of_stretches(
    corpus: Corpus, groups: list[list[Portion]], edges: np.ndarray, characters: int, share: float
) -> list[str]:
    """Reads little more than it keeps. Each stretch has a part of the sample in proportion to its size."""
    bytes_before = np.cumsum([0, *(sum(portion.size for portion in group) for group in groups)])[edges]
    places = (np.arange(_PLACES) + 0.5) / _PLACES * bytes_before[-1]
    stretches, counts = np.unique(np.searchsorted(bytes_before, places, "right") - 1, return_counts=True)

    def start_of(index: int) -> list[str]:
        texts, size = [], 0
        for piece in corpus.pieces(groups[edges[stretches[index]]]):
            texts.append(piece.text)
            if (size := size + len(piece.text)) >= characters * counts[index] / _PLACES:
                break
        room = size * (1 - _with_margin(share)) - np.cumsum([0, *map(len, texts)])  # the stretch may end right here
        return [text[: int(left)] for text, left in zip(texts, room, strict=False) if left >= 1]

    return [text for texts in map_ahead(start_of, range(len(stretches)), 8) for text in texts]
