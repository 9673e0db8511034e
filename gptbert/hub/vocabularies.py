"""Writing a tokenizer in the format of transformers."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.tasks.formats import frame_of
from gptbert.text.backends import Tokenizers
from gptbert.text.tokenizer import Tokenizer, mask_takes_space, needs_space, serialized
from gptbert.text.usage import Frame

_PROBE = "The  naïve café-owner's 3 dogs\tbarked!\n\n北京是中国的首都。🙂 ﬁne Ａ don't "


def tokenizer_files(
    tokenizer: Tokenizer, config: Config, length: int, tags_words: bool, has_head: bool
) -> dict[str, bytes]:
    """They give the ids that the model reads here, in transformers' general class."""
    inner, usage, is_encoder = _converted(tokenizer), tokenizer.usage, config.family == "bert"
    spelt = {role: tokenizer.tokens([token_id])[0] for role, token_id in tokenizer.specials.items()}
    named = {f"{role}_token": spelt[role] for role in ("unk", "pad", "cls", "mask") if role in spelt}
    named |= {"eos_token": spelt["end"]} if "end" in spelt else {}
    named |= {"sep_token": spelt["end"], "pad_token": spelt.get("pad", spelt["end"])} if is_encoder else {}
    if (pad := padding_id(tokenizer, config, has_head)) is not None:
        named["pad_token"] = tokenizer.tokens([pad])[0]
    added = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    if (mask := added.get(spelt.get("mask", ""))) and not mask.lstrip and mask_takes_space(tokenizer):
        matched = {"single_word": mask.single_word, "rstrip": mask.rstrip, "normalized": mask.normalized}
        inner.add_special_tokens([tokenizers.AddedToken(mask.content, lstrip=True, **matched)])

    frame = frame_of(tokenizer, config) if is_encoder or has_head else usage.frame or Frame()  # GPT-1's needs its head
    if Tokenizers(inner.to_str().encode()).frame() != frame or len(inner.encode("", "").ids) != sum(
        map(len, frame[:3])
    ):
        inner.post_processor = _post_processor(tokenizer, frame)
    if tags_words:
        _add_prefix_space(inner, tokenizer)

    options: dict[str, Any] = named | dict(usage.options)
    options |= {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the named classes would rebuild the rules in their own way
        "model_max_length": length,
        "truncation_side": usage.truncation_side,
        "add_prefix_space": getattr(inner.pre_tokenizer, "add_prefix_space", False),  # version 4 applies it
        "model_input_names": ["input_ids", *["token_type_ids"] * (config.segments > 1), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "additional_special_tokens": [
            token for token, rules in added.items() if rules.special and token not in options.values()
        ],
    }
    return {"tokenizer.json": inner.to_str().encode(), "tokenizer_config.json": json.dumps(options, indent=1).encode()}


def padding_id(tokenizer: Tokenizer, config: Config, has_head: bool) -> int | None:
    """A decoder's classifier finds its last token by this id, so it must have one that does not close a text."""
    end = tokenizer.specials.get("end")
    serves = has_head and config.family == "gpt" and end not in frame_of(tokenizer, config).closing
    return tokenizer.specials.get("pad", end if serves else None)


def declared_length(tokenizer: Tokenizer, context: int) -> int:
    """Where transformers truncates."""
    return int(min(context, tokenizer.usage.options.get("model_max_length") or context))


def _converted(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    file, content = serialized(tokenizer)
    if file.endswith(".json"):
        return tokenizers.Tokenizer.from_buffer(content)
    inner, ordinary = _from_sentencepiece(content), tokenizer.decode(tokenizer.ordinary_ids[-200:])
    require(
        all(inner.encode(text, add_special_tokens=False).ids == tokenizer.encode(text) for text in (_PROBE, ordinary)),
        "transformers would split text into other tokens than this SentencePiece vocabulary does; use Model.save.",
    )
    return inner


def _post_processor(tokenizer: Tokenizer, frame: Frame) -> processors.PostProcessor:
    opening, middle, closing = ([f"id{i}" for i in part] for part in frame[:3])
    return processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *middle, *(f"{each}:{frame.second_segment}" for each in ("$B", *closing))],
        special_tokens=[
            {"id": f"id{i}", "ids": [i], "tokens": tokenizer.tokens([i])}
            for i in sorted({*frame.opening, *frame.middle, *frame.closing})
        ],
    )


def _add_prefix_space(inner: tokenizers.Tokenizer, tokenizer: Tokenizer) -> None:
    """A tagger has read each word after a space, also the first of a text and those that are given one by one."""
    if not needs_space(tokenizer):
        return
    if isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel):
        inner.pre_tokenizer.add_prefix_space = True
    else:
        later = [inner.normalizer] if inner.normalizer else []
        inner.normalizer = normalizers.Sequence([normalizers.Strip(right=False), normalizers.Prepend(" "), *later])
    added = [each.content for each in inner.get_added_tokens_decoder().values() if each.single_word]
    for word in (*_PROBE.split(), *added):
        require(
            inner.encode(word, add_special_tokens=False).ids == tokenizer.encode(f" {word}"),
            f"transformers would give this tagger other tokens for the word {word!r} than it was trained on; "
            "use Model.save instead.",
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
