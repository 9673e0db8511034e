"""Opening a vocabulary: one of ours, one in the Hugging Face layout, or a lone file."""

import re
from pathlib import Path
from typing import Any

from tokenizers import models, normalizers

from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike, as_described, read_json
from gptbert.store.released import locate
from gptbert.text.backends import Backend, Tokenizers
from gptbert.text.declared import OPTION_FILES, Declared
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_backend, read_saved_tokenizer
from gptbert.text.training import byte_level, bytes_tokenizer, wordpiece

_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.model", "tokenizer.model"]
TOKENIZER_FILES = [*_VOCABULARIES, *OPTION_FILES, "merges.txt", "added_tokens.json"]

_CLASSES = r"(Bert|DistilBert|Electra|GPT2|Roberta|PreTrained)Tokenizer(Fast)?"
_RULES = {"do_basic_tokenize": True, "never_split": [], "word_tokenizer_type": "basic"}


def load_tokenizer(name: PathLike) -> Tokenizer:
    """Loads a tokenizer. `name` is `bytes`, a file, a folder (also a run's or a model's) or a Hub name."""
    if name == "bytes":
        return bytes_tokenizer()
    return read_tokenizer(locate(name, TOKENIZER_FILES))


def read_tokenizer(path: Path, decoder: bool | None = None) -> Tokenizer:
    """`decoder` is what its model is, if that is known."""
    with as_described(path):
        return _read(path, decoder)


def _read(path: Path, decoder: bool | None) -> Tokenizer:
    folder = path if path.is_dir() else path.parent
    for ours in (folder, folder / "model"):
        if (ours / DESCRIPTION).exists() and (path.is_dir() or path.name in _VOCABULARIES):
            return read_saved_tokenizer(ours)
    if path.is_dir():
        found = [path / name for name in _VOCABULARIES if (path / name).exists()]
        require(found, f"{path} holds no vocabulary; it needs one of {', '.join(_VOCABULARIES)}.")
        path = found[0]
    declared = Declared(path)
    if path.name != "tokenizer.json":  # only that file says in full how text is divided
        _refuse_other_rules(path, declared.class_name or "BertTokenizer", declared.options)
    return declared.tokenizer(_read_backend(path, declared.options), decoder)


def _refuse_other_rules(path: Path, kind: str, options: dict[str, Any]) -> None:
    rules = _RULES | ({"add_prefix_space": False} if path.suffix == ".model" else {})
    unknown = [f"tokenizer_class {kind}"] * (path.suffix != ".model" and not re.fullmatch(_CLASSES, kind))
    unknown += [f"{name} {options[name]}" for name, usual in rules.items() if options.get(name) not in (None, usual)]
    require(not unknown, f"{path.parent} sets {', '.join(unknown)}, which is not supported; add its tokenizer.json.")


def _read_backend(path: Path, options: dict[str, Any]) -> Backend:
    if path.suffix != ".txt" and path.name != "vocab.json":
        return read_backend(path)
    try:
        return _read_wordpiece(path, options) if path.suffix == ".txt" else _read_bpe(path)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise UsageError(f"{path} is not a readable vocabulary: {error}") from error


def _read_wordpiece(path: Path, options: dict[str, Any]) -> Tokenizers:
    tokens = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n").split("\n")
    unknown = next((token for token in (options.get("unk_token"), "[UNK]", "<unk>") if token in tokens), None)
    require(unknown, "a WordPiece vocabulary has a token on each line, [UNK] among them.")
    cased = any(re.fullmatch("[A-Z][a-z]+", token) for token in tokens)
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", not cased),
    )
    return wordpiece(tokens, str(unknown), normalizer)


def _read_bpe(path: Path) -> Tokenizers:
    lines = path.with_name("merges.txt").read_bytes().decode().splitlines()
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    inner = byte_level(models.BPE(read_json(path), merges))
    require(inner.token_to_id("Ġ") is not None, "it is not byte-level BPE; give its tokenizer.json.")
    return Tokenizers(inner.to_str().encode())
