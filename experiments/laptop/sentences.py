"""The text and the tagged sentences of the laptop protocol, which protocol.py describes."""

import collections
import json
import random
import re
from pathlib import Path
from typing import Any, NamedTuple

Sentence = dict[str, list[str]]  # `tokens` and `tags`

NEEDED = {
    "English": ("english_novels", "ud_english_ewt/en_ewt-ud-dev.conllu", "ud_english_ewt/en_ewt-ud-test.conllu"),
    "Chinese": ("chnsenticorp/train.tsv", "cmrc2018/cmrc2018_*.json", "peoples_daily_ner/example.*"),
}


class Tagged(NamedTuple):
    pool: list[Sentence]  # each seed draws its training sentences from these
    dev: list[Sentence]  # chooses the learning rate
    test: list[Sentence]

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(sorted({tag for part in self for sentence in part for tag in sentence["tags"]}))

    def train(self, count: int, seed: int) -> list[Sentence]:
        return random.Random(seed).sample(self.pool, count)


def corpus(data: str, language: str) -> Any:
    """Chinese has hotel, book and laptop reviews, Wikipedia paragraphs, and the news of the training pool."""
    if language == "English":
        return f"{data}/english_novels"
    reviews = [line.split("\t", 1)[1] for line in _text(data, "chnsenticorp/train.tsv").splitlines()[1:]]
    articles = [json.loads(_text(data, f"cmrc2018/cmrc2018_{part}.json"))["data"] for part in ("dev", "trial")]
    paragraphs = [each["context"] for part in articles for article in part for each in article["paragraphs"]]
    news = ["".join(sentence["tokens"]) for sentence in _read(data, "peoples_daily_ner/example.test", 0, 1)]
    texts = list(dict.fromkeys([*reviews, *paragraphs, *news]))
    random.Random(0).shuffle(texts)
    return [{"text": text} for text in texts]


def tagged(data: str, language: str) -> Tagged:
    """Parts of speech in English, and named entities in Chinese. Short sentences keep fine-tuning quick."""
    if language == "English":
        parts, longest = [_read(data, f"ud_english_ewt/en_ewt-ud-{each}.conllu", 1, 3) for each in ("dev", "test")], 35
    else:
        parts, longest = [_read(data, f"peoples_daily_ner/example.{each}", 0, 1) for each in ("test", "dev")], 62
    pool, others = ({tuple(each["tokens"]): each for each in part if len(each["tokens"]) <= longest} for part in parts)
    held_out = [sentence for words, sentence in others.items() if words not in pool]  # web text repeats itself
    return Tagged(list(pool.values()), held_out[::4], [each for number, each in enumerate(held_out) if number % 4])


def commonest_tag_accuracy(train: list[Sentence], test: list[Sentence]) -> float:
    """Each word gets its commonest tag in training, and an unseen word gets the commonest tag of all."""
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for word, tag in _words(train):
        counts[word][tag] += 1
    overall, words = collections.Counter(tag for _, tag in _words(train)), _words(test)
    return sum(counts.get(word, overall).most_common(1)[0][0] == tag for word, tag in words) / len(words)


def _words(sentences: list[Sentence]) -> list[tuple[str, str]]:
    return [pair for sentence in sentences for pair in zip(sentence["tokens"], sentence["tags"], strict=True)]


def _text(data: str, name: str) -> str:
    return Path(data, name).read_text("utf-8")


def _read(data: str, name: str, word: int, tag: int) -> list[Sentence]:
    """`word` and `tag` are columns. CoNLL-U's comments, multiword ranges and empty nodes are not words."""
    sentences = []
    for block in _text(data, name).strip().split("\n\n"):
        lines = block.split("\n")
        if name.endswith(".conllu"):
            rows = [line.split("\t") for line in lines if re.match(r"\d+\t", line)]
        else:
            rows = [line.split(" ") for line in lines]
        sentences.append({"tokens": [row[word] for row in rows], "tags": [row[tag] for row in rows]})
    return sentences
