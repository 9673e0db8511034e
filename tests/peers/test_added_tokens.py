"""Added tokens divide text as they do in transformers."""

import pytest
import transformers

import gptbert as gb

MARKERS = ["<e1>", "</e1>", "[E2]", "@user", "C++"]
TEXTS = ["The <e1>dog</e1> barked", "a[E2]b [E2], <e1></e1>x", "hi@users, C++17", "<E1>北京</e1> <e1"]


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2"])
def test_markers_are_found_where_transformers_finds_them(name):
    peer = transformers.AutoTokenizer.from_pretrained(name)
    peer.add_tokens(MARKERS)
    ours = gb.load_tokenizer(name).with_tokens(MARKERS)
    assert list(map(ours.encode, TEXTS)) == peer(TEXTS, add_special_tokens=False)["input_ids"]


def test_a_vocabulary_with_a_file_of_added_tokens(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ns\n##s\n")
    (tmp_path / "added_tokens.json").write_text('{"<e1>": 8, "dog": 9}')
    text, peer = "The <e1>dogs", transformers.BertTokenizer.from_pretrained(tmp_path)
    assert gb.load_tokenizer(tmp_path).encode(text) == peer.encode(text, add_special_tokens=False) == [5, 8, 9, 6]
