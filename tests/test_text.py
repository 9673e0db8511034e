"""Tokenizers, words and sentences."""

import functools
import json
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import texts
import tiny
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import gptbert as gb
from gptbert.cli.main import main
from gptbert.inference.generating import _Continuation
from gptbert.text.backends import Tokenizers
from gptbert.text.characters import character_slices
from gptbert.text.sentences import sentence_starts
from gptbert.text.training import train_vocabulary
from gptbert.text.words import WordList, word_numbers, word_slices

KINDS = ["wordpiece", "bpe", "sentencepiece", "bytes"]
TEXTS = [texts.document(index, 100) for index in range(4)] + ["北京是中国的首都。我们喜欢自然语言处理！"]


@functools.cache
def trained(kind):
    if kind == "bytes":
        return gb.load_tokenizer("bytes")
    return train_vocabulary(TEXTS, kind, 130 if kind == "wordpiece" else 330, lowercase=kind == "wordpiece")


def words_of(tokenizer, text, segmenter=None):
    found = tokenizer.encode_words(text, segmenter)
    edges = [*found.offsets[found.word_starts, 0], len(text)]
    return [text[start:stop].strip() for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@pytest.mark.parametrize("kind", KINDS[1:])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))  # SentencePiece's own spelling of a space
def test_gpt_tokenizers_round_trip(kind, text):
    text = f"  a\t\tb\n\n{text} 🙂 北京  "
    assert trained(kind).decode(trained(kind).encode(text)) == text


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_has_the_ids_that_come_with_offsets(kind):
    tokenizer, batch = trained(kind).with_tokens(["<x>"]), ["", "The lázy<x> [MASK]", " ", "北京 🙂"] * 1100
    ids, _, counts = tokenizer.encode_flat(batch)
    found = tokenizer.encode_batch(batch)
    assert list(map(len, found)) == counts.tolist() and np.array_equal(np.concatenate(found), ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_is_read_in_windows_and_gives_the_same_tokens(kind, monkeypatch):
    tokenizer, batch = trained(kind), ["a dog", TEXTS[0] + "🙂\n\n  " + TEXTS[-1] * 20, "", TEXTS[1], "a fox"]
    whole, sizes, encode = tokenizer.encode_flat(batch), [], type(tokenizer._backend).encode
    monkeypatch.setattr("gptbert.text.tokenizer._WINDOW", 101)
    monkeypatch.setattr("gptbert.text.tokenizer._MARGIN", 40)
    monkeypatch.setattr(
        type(tokenizer._backend), "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts)
    )
    tiny.assert_trees_equal(tokenizer.encode_flat(batch), whole)
    assert np.array_equal(np.concatenate(tokenizer.encode_batch(batch)), whole[0]) and max(sizes) == 181


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_a_long_text_takes_little_memory():
    script = """
import re, gptbert as gb
from gptbert.text.training import train_vocabulary
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
text, before = "an owl and a moth " * 120_000, peak()
assert len(train_vocabulary([text], "wordpiece", 50, True).encode_batch([text])[0]) == 600_000
print(peak() - before)
"""
    assert (
        int(subprocess.check_output([sys.executable, "-c", script])) < 180_000
    )  # KiB; read whole, it takes twice that


def test_bytes_are_their_own_ids():
    assert trained("bytes").encode("a\0 é\n中\x7f\xad") == list("a\0 é\n中\x7f\xad".encode())


def test_a_lossy_tokenizer_gives_offsets_into_the_original():
    text = "  THE\tLázy   dog."
    found = trained("wordpiece").encode_words(text)
    assert "".join(text[start:stop] for start, stop in found.offsets) == "THELázydog."
    assert trained("wordpiece").decode(found.ids) == "the lazy dog."


@pytest.mark.parametrize("kind", KINDS)
def test_every_tokenizer_finds_the_same_words(kind):
    assert words_of(trained(kind), "The unbelievably  lazy,\ndog") == ["The", "unbelievably", "lazy", ",", "dog"]
    assert words_of(trained(kind), "北京是中国的首都。ok") == ["北京", "是", "中国", "的", "首都", "。", "ok"]


WORDS = {
    "Hindi": "दिल्ली| में| बारिश|।",
    "Thai, by character": "น้ำ|ดี|ที่|สุ|ด",
    "Japanese": unicodedata.normalize("NFD", "時々|パン|が|東京|で"),
    "Persian": "کتاب\u200cها| را| نمی\u200cخوانم|.",
    "decomposed Latin": unicodedata.normalize("NFD", "Tiếng| Việt|,| Ångström"),
    "invisible": "Rot\xadter\u2060dam| 北\xad京| ok",
    "emoji": "❤️|you| 👩🏽\u200d🔬|!",
}


@pytest.mark.parametrize("script", WORDS)
def test_a_word_is_a_word_in_every_script(script):
    text, words = WORDS[script].replace("|", ""), [word.strip() for word in WORDS[script].split("|")]
    assert [text[start:end] for start, end in word_slices(text)] == words
    assert words_of(trained("bytes"), text) == words


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    text=st.text("aé ,\u0301ก้カガ北कि", max_size=12), place=st.integers(0, 12), sign=st.sampled_from("\xad\u200c\u200e")
)
def test_words_do_not_depend_on_composition_or_on_invisible_characters(text, place, sign):
    def units(text, slices):
        return [unicodedata.normalize("NFC", text[start:end].replace(sign, "")) for start, end in slices(text)]

    other = unicodedata.normalize("NFD", text)
    other = other[:place] + sign + other[place:]
    assert units(other, word_slices) == units(text, word_slices)
    assert units(other, character_slices) == units(text, character_slices)
    numbers = word_numbers(other)
    assert [set(numbers[start:end]) for start, end in word_slices(other)] == [{n} for n in range(1, numbers[-1])]


def test_a_segmenter_cannot_cut_a_character_and_a_zero_width_space_divides_thai():
    assert word_slices("น้ำดี", WordList(frozenset({"น้", "ด"}))) == [(0, 3), (3, 5)]
    assert word_slices("แมว\u200bกิน", lambda run: [run]) == [(0, 3), (4, 7)]


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("pair", ["パン ハン", "ป่า ปา", "सुर सर", "má ma", "мой мои", "عَلم علم"])
def test_a_trained_vocabulary_tells_words_apart_by_their_marks(pair, lowercase):
    tokenizer = train_vocabulary([unicodedata.normalize("NFD", pair)], "wordpiece", 100, lowercase)
    assert tokenizer.decode(tokenizer.encode(pair)) == pair
    assert tokenizer.encode(unicodedata.normalize("NFD", pair)) == tokenizer.encode(pair)


def test_a_long_thai_sentence_is_not_one_unknown_token():
    tokenizer = train_vocabulary([text := "ฉันชอบแมวที่บ้าน" * 20], "wordpiece", 60, True)
    assert tokenizer.decode(tokenizer.encode(text)).replace(" ", "") == text


def test_a_released_vocabulary_keeps_its_rules_and_words_keep_their_marks(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\nzoe\nran\n")
    found = gb.load_tokenizer(tmp_path).encode_words("Zoe\u0308 ran")
    assert found.ids.tolist() == [1, 2] and found.offsets.tolist() == [[0, 4], [5, 8]]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_empty_texts_are_named_as_the_cause(kind):
    with pytest.raises(gb.UsageError, match="Every training text is empty"):
        train_vocabulary(["", " \ufeff"], kind, 400, True)


@pytest.mark.parametrize("kind", KINDS)
def test_an_added_marker_is_found_beside_a_word(kind):
    base = trained(kind)
    tokenizer, first = base.with_tokens(["<a>", "</a>", "#x"]), len(base)
    wanted = [*base.encode("the"), first, *base.encode("dog"), first + 1, first + 2, *base.encode("s")]
    assert tokenizer.encode("the<a>dog</a>#xs") == wanted


def test_an_added_word_is_not_cut_out_of_another_unless_a_released_vocabulary_does_so(tmp_path):
    assert len(trained("bytes").with_tokens(["cat"]).encode("cat, scatter")) == 1 + len(", scatter")
    (tmp_path / "vocab.txt").write_text("[UNK]\ns\n")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"cat": 2, "dog": 3}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {3: {"single_word": True}}}))
    assert gb.load_tokenizer(tmp_path).encode("cats dogs dog") == [2, 1, 0, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("text", "cause"), [("a \ud83e b", "U.D83E, half of"), ("na\udcefve", "0xEF, which is not")])
def test_invalid_unicode_is_refused_by_name(kind, text, cause):
    tokenizer = trained(kind)
    for call in (tokenizer.encode, tokenizer.encode_words, lambda text: tokenizer.with_specials(start=text)):
        with pytest.raises(gb.UsageError, match=cause):
            call(text)
    for call in (tokenizer.encode_batch, tokenizer.with_tokens, lambda texts: train_vocabulary(texts, kind, 400, True)):
        with pytest.raises(gb.UsageError, match=cause):
            call(["fine", text])


@pytest.mark.parametrize(
    "entry",
    [
        lambda text: tiny.random_model("gpt").generate([text]),
        lambda text: tiny.random_model("gpt").generate(["a"], stop=text),
        lambda text: tiny.random_model("gpt").score(["a"], text),
        lambda text: tiny.random_model("bert").fill_mask([text + "[MASK]"]),
        lambda text: tiny.random_model("bert").embed([text]),
        lambda text: gb.Classify(labels=("a", text)),
        lambda text: gb.prompting.Prompt(choices=("a", text)),
    ],
)
def test_every_entry_refuses_invalid_unicode(entry):
    with pytest.raises(gb.UsageError, match="not valid Unicode"):
        entry("so \ud83e nice")


def test_a_latin_1_argument_ends_with_one_message(tmp_path, capfd):
    tiny.random_model("gpt").save(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["score", "--model", str(tmp_path), b"na\xefve".decode(errors="surrogateescape")])
    assert "the byte 0xEF, which is not UTF-8" in capfd.readouterr().err


def test_a_word_list_or_a_function_replaces_jieba(tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeff北京是 3 n\r\n\r\n中国\r\n中国的首\r\n".encode())
    listed = WordList.read(tmp_path / "words.txt")
    assert words_of(trained("wordpiece"), "北京是中国的首都", listed) == ["北京是", "中国的首", "都"]
    assert words_of(trained("wordpiece"), "a北京是", lambda run: [run[:1], run[1:]]) == ["a", "北", "京是"]
    with pytest.raises(gb.UsageError, match="must join"):
        word_numbers("北京", lambda run: ["北"])


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_control_token_stays_text(kind):
    tokenizer = trained(kind).with_specials(start="[START]")
    spellings = " ".join(tokenizer.tokens(np.flatnonzero(tokenizer.is_control)))
    assert "[MASK]" in spellings and "[START]" in spellings
    ids = tokenizer.encode(spellings)
    assert not tokenizer.is_control[ids].any()
    assert kind == "wordpiece" or tokenizer.decode(ids) == spellings


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_and_casing_survive_saving(kind, tmp_path):
    base = trained(kind)
    extended = base.with_tokens(["Qzebra", "处理"])
    extended.save(tmp_path)
    loaded = gb.load_tokenizer(tmp_path)
    assert loaded.encode("Qzebra") == [len(base)] and len(loaded.encode("处理")) == 1
    assert loaded.encode("The lazy dog") == base.encode("The lazy dog")
    assert (loaded.fingerprint, loaded.specials) == (extended.fingerprint, base.specials)
    assert loaded.lowercase == (kind == "wordpiece")
    with pytest.raises(gb.UsageError, match="cased"):
        gb.inspect(gb.Pretrain(arch="gpt-tiny", data=tmp_path, tokenizer=loaded, lowercase=not loaded.lowercase))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_casing_can_be_chosen_for_every_kind(kind):
    assert train_vocabulary(TEXTS, kind, 330, lowercase=kind != "wordpiece").lowercase == (kind != "wordpiece")


def test_vocabularies_are_the_same_in_another_process():
    script = f"import test_text as t; print(*(t.trained(kind).fingerprint for kind in {KINDS}))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True)
    assert printed.split() == [trained(kind).fingerprint for kind in KINDS]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_corpus_of_one_long_line_trains_and_reports_its_counts(kind, tmp_path, capsys):
    (tmp_path / "long.txt").write_text(text := texts.document(0, 2000))
    tokenizer = gb.train_tokenizer(tmp_path / "long.txt", kind, 400)
    assert len(tokenizer) <= 400 and len(tokenizer.encode(" unbelievable")) <= 3
    assert f"from a sample of {len(text):,} characters" in capsys.readouterr().err


def test_a_plain_word_list_loads_with_its_specials_anywhere(tmp_path):
    (tmp_path / "vocab.txt").write_bytes(b"the\r\nla\r\n[SEP]\r\n##zy\r\n[UNK]\r\n[CLS]\r\n")
    tokenizer = gb.load_tokenizer(tmp_path / "vocab.txt")
    assert tokenizer.encode("The lazy cat") == [0, 1, 3, 4] and tokenizer.specials == {"end": 2, "unk": 4, "cls": 5}


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "Mr. Smith met Dr. J. Watson. ",
            "It cost 3.50 pounds, i.e. Nothing! ",
            '"Who?" she asked. ',
            "So did I. ",
            "Yes",
        ],
        ['He said, "Stop." ', "“Why?” ", "A line\nwraps here.\n\n", "CHAPTER II\n \n", "the end"],
        ["it was good . ", "she left.\n", "we stayed"],
        ["北京很大。", "他说：“你好！”", "真的吗？ ", "是的!", "好"],
    ],
)
def test_sentences_in_prose(sentences):
    assert sentence_starts("".join(sentences)) == np.cumsum([len(s) for s in sentences[:-1]]).tolist()


def test_sentences_by_line():
    assert sentence_starts("One. Two\nthree\n\n four", "line") == [9, 17]


def test_accented_tokens_can_be_added_to_bytes_unless_they_spell_a_byte():
    extended = trained("bpe").with_tokens(["café", "Müller"])
    assert extended.decode(ids := extended.encode("café, Müller")) == "café, Müller" and ids[0] == len(trained("bpe"))
    with pytest.raises(gb.UsageError, match="other text"):
        extended.with_tokens(["é"])


def test_generated_bytes_are_not_joined_to_half_a_character_of_the_prompt():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = gb.Tokenizer(Tokenizers(inner.to_str().encode()), {})
    assert _Continuation(tokenizer, tuple("తెలుగు".encode()), ["\n"]).read(tuple("భాష\nx".encode())) == ("భాష", True)
