"""A finished token cache that is given in place of its text."""

from pathlib import Path

from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.corpus import Corpus, Prepared
from gptbert.data.tokens.token_files import holds_ids
from gptbert.errors import UsageError, require
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_saved_tokenizer


def prepared_folder(corpus: Corpus) -> Path | None:
    folders = [part.folder for part in corpus.parts if isinstance(part, Prepared)]
    require(
        not folders or len(corpus.parts) == 1,
        f"A token cache cannot be joined to other data, as in {corpus.name}; give the sources --weights.",
    )
    return folders[0] if folders else None


def is_tokenised(corpus: Corpus) -> bool:
    """Whether it is a token cache or token files, and not text."""
    return bool(prepared_folder(corpus)) or holds_ids(corpus)


def vocabulary_of(folder: Path) -> Tokenizer | None:
    return read_saved_tokenizer(folder) if (folder / DESCRIPTION).exists() else None


def open_prepared(folder: Path, tokenizer: Tokenizer) -> TokenCache:
    cache, own = TokenCache(folder), vocabulary_of(folder)
    if own is None:
        raise UsageError(
            f"The token cache {folder} does not say what vocabulary made it. So it serves only the runs that began on "
            "it; give the text."
        )
    if difference := _difference(own, tokenizer):
        raise UsageError(
            f"The token cache {folder} was made with another vocabulary: {difference}. Use its own, by leaving "
            "tokenizer and model out, or give the text."
        )
    return cache


def _difference(own: Tokenizer, given: Tokenizer) -> str | None:
    """Not by their fingerprints, which also differ between an exported vocabulary and its original."""
    if len(own) > len(given) or not given.is_control[len(own) :].all():  # added special tokens change no text
        return f"it has {len(own):,} tokens, not {len(given):,}"
    for index, (one, other) in enumerate(zip(own.tokens(range(len(own))), given.tokens(range(len(own))), strict=True)):
        if one != other:
            return f"its token {index:,} is {one!r}, not {other!r}"
    if own.lowercase != given.lowercase:
        return f"it is {'un' * own.lowercase}cased"
    return None if own.special("end") == given.special("end") else "it ends a document with another token"
