"""A finished token cache that is given in place of its text."""

from pathlib import Path

from gptbert.data.tokens.cache import TokenCache
from gptbert.data.tokens.corpus import Corpus, Prepared
from gptbert.errors import require
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_saved_tokenizer


def prepared_folder(corpus: Corpus) -> Path | None:
    folders = [part.folder for part in corpus.parts if isinstance(part, Prepared)]
    require(
        not folders or len(corpus.parts) == 1,
        f"A token cache cannot be joined to other data, as in {corpus.name}; give the sources --weights.",
    )
    return folders[0] if folders else None


def vocabulary_of(folder: Path) -> Tokenizer | None:
    """Format 1 stored none."""
    return read_saved_tokenizer(folder) if (folder / DESCRIPTION).exists() else None


def open_prepared(folder: Path, tokenizer: Tokenizer) -> TokenCache:
    cache, own = TokenCache(folder), vocabulary_of(folder)
    require(
        own or not cache.has_vocabulary,
        f"The token cache is damaged: {folder / DESCRIPTION} is missing. Restore it from a copy.",
    )
    require(
        _meaning(own) == _meaning(tokenizer) if own else cache.last_id() == tokenizer.special("end"),
        f"The token cache {folder} was made with another vocabulary{f', {own!r}' * bool(own)}, than {tokenizer!r}. "
        "Use its own, by leaving tokenizer and model out, or give the text.",
    )
    return cache


def _meaning(tokenizer: Tokenizer) -> tuple[object, ...]:
    """Not its fingerprint, which also differs between an exported vocabulary and its original."""
    return tokenizer.tokens(range(len(tokenizer))), tokenizer.special("end"), tokenizer.lowercase
