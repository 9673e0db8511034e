"""The demo's labels, and what it holds out."""

import random

import pytest

import gptbert as gb
from gptbert.demo import snippets

ENGLISH = [f"{first}{second}" for first in "bcdfg" for second in ("at", "et", "it", "ot")]
CHINESE = ["我们", "北京", "今天", "学习", "喜欢", "朋友", "电影", "工作", "问题", "时间"]


@pytest.mark.parametrize(("words", "space"), [(ENGLISH, " "), (CHINESE, "")])
def test_backward_snippets_reverse_the_words_and_dev_passages_are_held_out(words, space):
    rng = random.Random(0)
    passages = [space.join(rng.choices(words, k=12)) for _ in range(200)]
    train, dev, held_out = snippets.split(passages + passages[:50])
    assert len(dev) == len(held_out) == 50 and len(train) > 100

    def original(example):
        letters, size = example["text"].replace(" ", ""), len(words[0])
        found = [letters[start : start + size] for start in range(0, len(letters), size)]
        return space.join(found if example["label"] == "forward" else found[::-1])

    for examples, is_held_out in [(dev, True), (train, False)]:
        assert abs(sum(each["label"] == "forward" for each in examples) - len(examples) / 2) <= 0.5
        for example in examples:
            sources = [passage for passage in passages if original(example) in passage]
            assert len(sources) == 1 and (sources[0] in held_out) == is_held_out


def test_too_little_text_is_refused():
    with pytest.raises(gb.UsageError, match="too little text"):
        snippets.split(["one two three four five six seven eight nine ten"] * 100)
