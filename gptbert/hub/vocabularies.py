"""Writing a tokenizer in the format of transformers."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, processors

from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.text.tokenizer import Tokenizer, serialized

_PROBE = "The  naïve café-owner's 3 dogs\tbarked!\n\n北京是中国的首都。🙂 ﬁne Ａ don't "


def tokenizer_files(tokenizer: Tokenizer, config: Config, length: int) -> dict[str, bytes]:
    file, content = serialized(tokenizer)
    inner = tokenizers.Tokenizer.from_buffer(content) if file.endswith(".json") else _from_sentencepiece(content)
    spelt = {role: tokenizer.tokens([token_id])[0] for role, token_id in tokenizer.specials.items()}
    inner.add_special_tokens(
        [token for token in spelt.values() if token not in map(str, inner.get_added_tokens_decoder().values())]
    )
    ordinary = tokenizer.decode(tokenizer.ordinary_ids[-200:])
    require(
        all(inner.encode(text, add_special_tokens=False).ids == tokenizer.encode(text) for text in (_PROBE, ordinary)),
        "transformers would split text into other tokens than this SentencePiece vocabulary does; use Model.save.",
    )
    options: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the named classes would rebuild the rules in their own way
        "model_max_length": length,
        "model_input_names": ["input_ids", *["token_type_ids"] * (config.segments > 1), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": spelt[role] for role in ("unk", "pad", "cls", "mask") if role in spelt},
        **({"eos_token": spelt["end"]} if "end" in spelt else {}),
    }
    if config.family == "bert":
        options |= {"sep_token": spelt["end"], "pad_token": spelt.get("pad", spelt["end"])}
        inner.post_processor = _bert_format(tokenizer, config)
    else:
        inner.post_processor = processors.Sequence([])  # GPT's text goes in as it is
    return {"tokenizer.json": inner.to_str().encode(), "tokenizer_config.json": json.dumps(options, indent=1).encode()}


def _bert_format(tokenizer: Tokenizer, config: Config) -> processors.PostProcessor:
    ids, second = {role: tokenizer.special(role) for role in ("cls", "end")}, int(config.segments > 1)
    return processors.TemplateProcessing(
        single="cls $A end",
        pair=f"cls $A {'end ' * config.pair_separators}$B:{second} end:{second}",
        special_tokens=[{"id": role, "ids": [i], "tokens": tokenizer.tokens([i])} for role, i in ids.items()],
    )


def _from_sentencepiece(content: bytes) -> tokenizers.Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto, kinds = ModelProto.FromString(content), ModelProto.SentencePiece
    training, rules = proto.trainer_spec, proto.normalizer_spec
    require(training.model_type == training.UNIGRAM, "Only SentencePiece's unigram vocabularies can be exported.")
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    inner = tokenizers.Tokenizer(models.Unigram(pieces, training.unk_id, training.byte_fallback))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" +"), " ")]
    steps += [normalizers.Prepend(" ")] * rules.add_dummy_prefix + [normalizers.Replace(" ", "▁")]
    inner.normalizer = normalizers.Sequence(steps)
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1)] * rules.add_dummy_prefix)
    inner.add_special_tokens([piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)])
    return inner
