"""What the files of a released tokenizer say about its use, read as transformers reads them."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from gptbert.errors import UsageError
from gptbert.store.files import read_json
from gptbert.text.backends import Backend, Tokenizers
from gptbert.text.tokenizer import Tokenizer, with_usage
from gptbert.text.usage import Frame, Usage

OPTION_FILES = ["special_tokens_map.json", "tokenizer_config.json", "config.json", "generation_config.json"]

# transformers' own classes build their rules from the options. Only its general class takes tokenizer.json as it is.
_GENERAL = "pretrained|tokenizersbackend|"
_BERT, _ROBERTA = "bert|distilbert|electra", "roberta|xlmroberta|camembert"
_USUAL_OPTIONS = {
    "gpt2": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "gptneox": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>") | {"pad_token": "<|padding|>"},
    _ROBERTA: {"bos_token": "<s>", "eos_token": "</s>"},
}
_CASING = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
_CASING |= {"tokenize_chinese_chars": "handle_chinese_chars"}
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized", "special")
_KEPT = ("model_max_length", "padding_side", "chat_template")
# A role whose token is not named in the options takes the first of these that the vocabulary has.
_SPELLINGS = {
    "pad": ["[PAD]", "<pad>"],
    "unk": ["[UNK]", "<unk>"],
    "cls": ["[CLS]", "<s>"],
    "end": [],
    "mask": ["[MASK]", "<mask>"],
}


class Declared:
    """The options beside a vocabulary's file."""

    def __init__(self, file: Path) -> None:
        self._file, folder = file, file.parent
        self._is_complete = file.name == Tokenizers.file  # it has rules and a post-processor of its own
        found: list[dict[str, Any]] = [
            read_json(folder / name) if (folder / name).exists() else {} for name in OPTION_FILES
        ]
        roles, options, config, generation = found
        self._config = config | generation
        self.class_name = options.get("tokenizer_class") or self._config.get("tokenizer_class")
        self._class = re.sub(r"Tokenizer(Fast)?$|-", "", self.class_name or self._config.get("model_type") or "")
        usual = next((each for kinds, each in _USUAL_OPTIONS.items() if self._is(kinds)), {})
        stated = roles | options if "added_tokens_decoder" in options else options | roles  # the newer layout first
        self.options: dict[str, Any] = usual | stated

    def _is(self, kinds: str) -> bool:
        return bool(re.fullmatch(kinds, self._class, re.IGNORECASE))

    def tokenizer(self, backend: Backend, decoder: bool | None) -> Tokenizer:
        """`decoder` is what the model is, if that is known."""
        side = self.options.get("truncation_side") or backend.truncation_side
        if isinstance(backend, Tokenizers):
            backend = self._with_rules(backend).with_released_tokens(self._added_tokens(backend))
        named = {
            option: token
            for option, value in self.options.items()
            if option.endswith("_token") and isinstance(token := _content(value), str) and _first(backend, token)
        }
        if decoder is None:
            masks = backend.is_wordpiece or self._is(_ROBERTA) or {"cls_token", "mask_token"} <= named.keys()
            decoder = not masks or bool(re.search("LMHead|CausalLM|GPT", str(self._config.get("architectures"))))
        specials = self._roles(backend, named, decoder)
        lists = (self.options.get(f"{kind}_special_tokens") or () for kind in ("additional", "extra"))
        others = [_content(token) for each in lists for token in (each.values() if isinstance(each, dict) else each)]
        unmarked = [each for each in (*named.values(), *others) if backend.find(each) not in {None, *backend.controls}]
        tokenizer = Tokenizer(backend.extended(unmarked, control=True) if unmarked else backend, specials)
        end, bos = tokenizer.specials.get("end"), _first(backend, named.get("bos_token"), *self._tokens(backend, "bos"))
        usage = Usage(
            truncation_side=side,
            mask_keeps_space=_mask_keeps_space(backend, specials.get("mask", "")),
            frame=self._frame(backend, tokenizer.specials, named, decoder),
            bos=backend.find(bos) if decoder and bos and backend.find(bos) != end else None,
            stops=tuple(each for each in self._ids(backend, "eos") if decoder and each != end),
            options=named | {name: self.options[name] for name in _KEPT if name in self.options},
        )
        return with_usage(tokenizer, usage)

    def _with_rules(self, backend: Tokenizers) -> Tokenizers:
        """Where an option disagrees with tokenizer.json, it is the option that the model was trained with."""
        if self._is(_GENERAL) and self._is_complete:
            return backend
        casing = {rule: self.options[option] for option, rule in _CASING.items() if option in self.options}
        return backend.with_rules(casing if self._is(_BERT) else {}, self.options.get("add_prefix_space"))

    def _added_tokens(self, backend: Tokenizers) -> list[AddedToken]:
        """Those that the vocabulary's file lacks, or that the options match in another way, in the order of ids."""
        described = {int(i): each for i, each in self.options.get("added_tokens_decoder", {}).items()}
        if (listed := self._file.with_name("added_tokens.json")).exists():
            for token, i in read_json(listed).items():
                if token not in backend.added:
                    described[i] = {"content": token} | described.get(i, {})
        for each in [each for name, each in self.options.items() if name.endswith("_token") and isinstance(each, dict)]:
            if each["content"] not in backend.added and (i := backend.find(each["content"])) is not None:
                described.setdefault(i, each | {"special": True})
        tokens = (
            AddedToken(each["content"], **{name: each[name] for name in _MATCHING if name in each})
            for _, each in sorted(described.items())
        )
        return [token for token in tokens if repr(token) != repr(backend.added.get(token.content))]

    def _roles(self, backend: Backend, named: dict[str, str], decoder: bool) -> dict[str, str]:
        """An encoder's end token is its separator. A decoder's separator is a token within a text."""
        separators, ends = [named.get("sep_token"), "[SEP]"], [named.get("eos_token")]
        ends += [*self._tokens(backend, "eos") * decoder, "</s>", "<|endoftext|>"]
        options = {role: [named.get(f"{role}_token"), *usual] for role, usual in _SPELLINGS.items()}
        options["end"] = ends + separators if decoder else separators + ends
        specials = {role: token for role, tokens in options.items() if (token := _first(backend, *tokens))}
        if specials.get("unk") == specials.get("end"):  # GPT-2 names its end token as unknown, though no text is
            specials.pop("unk", None)
        return specials

    def _ids(self, backend: Backend, role: str) -> list[int]:
        """From the model's options. These often hold the default of their class, which may be no id at all."""
        ids = self._config.get(f"{role}_token_id")
        return [i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int) and 0 <= i < backend.size]

    def _tokens(self, backend: Backend, role: str) -> list[str]:
        return [backend.token(i) for i in self._ids(backend, role) if i in backend.controls]

    def _frame(self, backend: Backend, ids: dict[str, int], named: dict[str, str], decoder: bool) -> Frame | None:
        separator = backend.find(_first(backend, named.get("sep_token"), "[SEP]", "</s>") or "")
        if self._is(f"{_BERT}|{_ROBERTA}") and "cls" in ids and separator is not None:
            is_bert = self._is(_BERT)
            frame = Frame((ids["cls"],), (separator,) * (2 - is_bert), (separator,), int(is_bert))
        elif isinstance(backend, Tokenizers) and self._is_complete:
            if (found := backend.frame()) is None:
                raise UsageError(
                    f"The post_processor of {self._file} is not supported: a pair must begin and end "
                    "with the same special tokens as a single text. Correct it in a copy."
                )
            frame = found
        elif decoder and (self.options.get("add_bos_token") or self.options.get("add_eos_token")):
            opening, closing = (
                (backend.find(named[key]) or 0,) if self.options.get(f"add_{key}") and key in named else ()
                for key in ("bos_token", "eos_token")
            )
            frame = Frame(opening, closing + opening, closing)
        else:
            return None
        # Since version 5, which writes `backend`, the general class gives no segments unless it is asked for them.
        usual = [] if self._is(_GENERAL) and "backend" in self.options else ["token_type_ids"]
        has_segments = decoder or "token_type_ids" in self.options.get("model_input_names", usual)
        return frame if has_segments else frame._replace(second_segment=0)


def _mask_keeps_space(backend: Backend, mask: str) -> bool:
    if not isinstance(backend, Tokenizers) or mask not in backend.added:
        return False
    plain, spaced = backend.encode_ids(["a", "a "])
    is_earlier_export = b'"SpecialToken":{"id":"cls"' in backend.serialize()  # which left lstrip out
    return plain != spaced and not (backend.added[mask].lstrip or is_earlier_export)


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _first(backend: Backend, *tokens: str | None) -> str | None:
    return next((token for token in tokens if token and backend.find(token) is not None), None)
