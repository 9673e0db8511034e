"""Opening a vocabulary: one of ours, one in the Hugging Face layout, or a lone file."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, models, normalizers

from gptbert.errors import UsageError, require
from gptbert.store.files import PathLike, as_described, read_json
from gptbert.store.released import locate
from gptbert.text.backends import Backend, Tokenizers
from gptbert.text.tokenizer import DESCRIPTION, Tokenizer, read_backend, read_saved_tokenizer
from gptbert.text.training import byte_level, bytes_tokenizer, wordpiece

_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.model", "tokenizer.model"]
_OPTIONS = ["special_tokens_map.json", "tokenizer_config.json"]
TOKENIZER_FILES = [*_VOCABULARIES, *_OPTIONS, "merges.txt", "added_tokens.json"]

_CLASSES = r"(Bert|DistilBert|Electra|GPT2|Roberta|PreTrained)Tokenizer(Fast)?"
_RULES = {"do_basic_tokenize": True, "never_split": [], "add_prefix_space": False, "word_tokenizer_type": "basic"}
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")

# For each role: the options that may name its token, then the spellings in common use.
_ROLES = {
    "pad": (["pad_token"], ["[PAD]", "<pad>"]),
    "unk": (["unk_token"], ["[UNK]", "<unk>"]),
    "cls": (["cls_token"], ["[CLS]", "<s>"]),
    "end": (["sep_token", "eos_token"], ["[SEP]", "</s>", "<|endoftext|>"]),
    "mask": (["mask_token"], ["[MASK]", "<mask>"]),
}


def load_tokenizer(name: PathLike) -> Tokenizer:
    """Loads a tokenizer. `name` is `bytes`, a file, a folder (also a run's or a model's) or a Hub name."""
    if name == "bytes":
        return bytes_tokenizer()
    with as_described(path := locate(name, TOKENIZER_FILES)):
        return _read(path)


def _read(path: Path) -> Tokenizer:
    folder = path if path.is_dir() else path.parent
    for ours in (folder, folder / "model"):
        if (ours / DESCRIPTION).exists() and (path.is_dir() or path.name in _VOCABULARIES):
            return read_saved_tokenizer(ours)
    if path.is_dir():
        found = [path / name for name in _VOCABULARIES if (path / name).exists()]
        require(found, f"{path} holds no vocabulary; it needs one of {', '.join(_VOCABULARIES)}.")
        path = found[0]
    options: dict[str, Any] = {}
    for name in _OPTIONS:
        options |= read_json(folder / name) if (folder / name).exists() else {}
    if path.name != "tokenizer.json":  # only that file says in full how text is divided
        _refuse_other_rules(path, options)
    backend = _read_backend(path, options)
    specials = {}
    for role, (keys, usual) in _ROLES.items():
        named = [
            options[key]["content"] if isinstance(options[key], dict) else options[key]
            for key in keys
            if options.get(key)
        ]
        if spellings := [token for token in named + usual if backend.find(token) is not None]:
            specials[role] = spellings[0]
    if specials.get("unk") == specials.get("end"):  # GPT-2 names its end token as unknown, though no text is
        specials.pop("unk", None)
    return Tokenizer(backend, specials)


def _refuse_other_rules(path: Path, options: dict[str, Any]) -> None:
    config = read_json(path.with_name("config.json")) if path.with_name("config.json").exists() else {}
    kind = options.get("tokenizer_class") or config.get("tokenizer_class") or "BertTokenizer"
    unknown = [f"tokenizer_class {kind}"] * (path.suffix != ".model" and not re.fullmatch(_CLASSES, str(kind)))
    unknown += [f"{name} {options[name]}" for name, usual in _RULES.items() if options.get(name) not in (None, usual)]
    require(not unknown, f"{path.parent} sets {', '.join(unknown)}, which is not supported; add its tokenizer.json.")


def _read_backend(path: Path, options: dict[str, Any]) -> Backend:
    if path.suffix != ".txt" and path.name != "vocab.json":
        return read_backend(path)
    try:
        backend = _read_wordpiece(path, options) if path.suffix == ".txt" else _read_bpe(path)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise UsageError(f"{path} is not a readable vocabulary: {error}") from error
    if (path.parent / "added_tokens.json").exists():
        added = read_json(path.parent / "added_tokens.json")
        backend = backend.with_released_tokens(
            [_added_token(token, added[token], options) for token in sorted(added, key=added.get)]
        )
    return backend


def _added_token(token: str, token_id: int, options: dict[str, Any]) -> AddedToken:
    """It is found where transformers finds it: anywhere, unless the options say otherwise."""
    rules = options.get("added_tokens_decoder", {}).get(str(token_id), {})
    return AddedToken(token, **{name: rules[name] for name in _MATCHING if name in rules})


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
