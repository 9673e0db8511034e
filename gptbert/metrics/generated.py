"""Scores of generated text against references."""

import dataclasses
import itertools
import re
import types
from collections.abc import Sequence
from typing import Literal

from gptbert.metrics import answers
from gptbert.metrics.own_answers import exact_match
from gptbert.metrics.scores import Scores, means, of_sums
from gptbert.text.characters import comparable
from gptbert.text.sentences import sentence_starts
from gptbert.text.words import KANA, SOUTHEAST_ASIAN, UNSPACED, word_slices

TextMetric = Literal["exact_match", "bleu", "rouge"]

_TIBETAN = "\u0f00-\u0fff"  # its syllables are divided by a sign, and not by spaces
_UNDIVIDED = re.compile(f"[{SOUTHEAST_ASIAN}{KANA}{_TIBETAN}]+")
# Abbreviations of the news, and German ordinals, as in "am 3. Oktober".
_NO_END = re.compile(
    r"\b(?:Sen|Gov|Rep|Pres|Sra?|bzw|ca|vgl|(?i:[ai]m|vom|zu[mr]|de[mnrs]|die|das|bis|und|seit|ab) \d\d?)\.\s+\Z"
)


def score_texts(metric: str, texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """`metric` is a TextMetric, or `squad` for exact match by that benchmark's rules and no other."""
    scorer = {"exact_match": exact_match, "squad": _squad, "bleu": _bleu, "rouge": _rouge}[metric]
    scores, empty = scorer(texts, references), sum(not text.strip() for text in texts)
    return dataclasses.replace(scores, protocol=scores.protocol + f"; {empty:,} answer(s) are empty" * bool(empty))


def _squad(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    exact, f1 = zip(*map(answers.squad, texts, references), strict=True)
    return means({"exact_match": exact, "f1": f1}, "answers compared by SQuAD's rules")


def _characters_and_words(text: str) -> list[str]:
    """Words and signs. A script without spaces gives its characters, so that no score depends on a dictionary."""
    text = comparable(text)
    return [text[start:end] for start, end in word_slices(text, list)]


def _share(pattern: re.Pattern[str], text: str) -> float:
    return sum(map(len, pattern.findall(text))) / max(1, len(text))


def _is_unspaced(text: str) -> bool:
    return max(_share(UNSPACED, text), _share(_UNDIVIDED, text)) > 0.2


def _bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    from sacrebleu.metrics import BLEU

    firsts = [accepted[0] for accepted in references]
    splitter = "zh" if answers.is_chinese(firsts) and _share(_UNDIVIDED, "".join(firsts)) < 0.01 else "13a"
    # sacreBLEU's own tokenizers divide Chinese characters, but no other script without spaces.
    throughout = _is_unspaced("".join(firsts))
    divided = [number for number, gold in enumerate(firsts) if splitter != "zh" and (throughout or _is_unspaced(gold))]
    texts, references = list(texts), list(references)
    for number in divided:
        pair = (texts[number], *references[number])
        texts[number], *references[number] = (" ".join(_characters_and_words(text)) for text in pair)
    units = f"with tokenizer {splitter}"
    units += f", after dividing scripts without spaces into characters in {len(divided):,} answer(s)" * bool(divided)
    counter = BLEU(tokenize=splitter, effective_order=True)  # only its counts are used
    each = map(counter.sentence_score, texts, references)

    def bleu(found: float, wanted: float, *ngrams: float) -> dict[str, float]:
        right, total = list(map(int, ngrams[:4])), list(map(int, ngrams[4:]))
        return {"bleu": min(1.0, BLEU.compute_bleu(right, total, int(found), int(wanted), "exp").score / 100)}

    counts = [[one.sys_len, one.ref_len, *one.counts, *one.totals] for one in each]
    return of_sums(counts, bleu, f"sacreBLEU's cased corpus BLEU {units}, as a fraction")


def uncased_words(text: str) -> list[str]:
    text = comparable(text)
    return [text[start:end].lower() for start, end in word_slices(text)]


def uncased_bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Spaces round signs, which WordPiece does not keep, make no difference."""
    spaced = [[" ".join(uncased_words(text)) for text in each] for each in (texts, *references)]
    protocol = "corpus BLEU in lower case, with every sign a word of its own, as a fraction"
    return dataclasses.replace(_bleu(spaced[0], spaced[1:]), protocol=protocol)


def _rouge(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    from rouge_score import rouge_scorer, tokenizers

    kinds = {"rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeLsum"}
    stemmed, any_script = (
        rouge_scorer.RougeScorer(list(kinds.values()), tokenizer=tokenizer)
        for tokenizer in (tokenizers.DefaultTokenizer(True), types.SimpleNamespace(tokenize=_rouge_words))
    )
    # The usual tokenizer deletes every letter but a to z, so it serves only English, and only the pairs that are.
    pairs = [[comparable(each) for each in (text, *golds)] for text, golds in zip(texts, references, strict=True)]
    english = _share_of_ascii("".join(pair[1] for pair in pairs)) >= 0.99
    scorers = [stemmed if english and min(map(_share_of_ascii, pair)) >= 0.9 else any_script for pair in pairs]
    lines = (["\n".join(sentences_of(each)) for each in pair] for pair in pairs)
    each = [scorer.score_multi(golds, text) for scorer, (text, *golds) in zip(scorers, lines, strict=True)]
    units = "stemmed words" if english else "words, or characters in scripts without spaces"
    if english and (others := scorers.count(any_script)):
        units += f" (unstemmed in {others:,} answer(s) with other letters than a to z)"
    return means(
        {name: [one[kind].fmeasure for one in each] for name, kind in kinds.items()},
        f"ROUGE F1 on {units}, rougeL at summary level",
    )


def _share_of_ascii(text: str) -> float:
    """Among its letters."""
    letters = "" if text.isascii() else "".join(filter(str.isalpha, text))
    return len(letters.encode("ascii", "ignore")) / len(letters) if letters else 1.0


def _rouge_words(text: str) -> list[str]:
    return [word for word in _characters_and_words(text.casefold()) if word[0].isalnum()]


def sentences_of(text: str) -> list[str]:
    """A false end costs a correct answer its remainder, so this is more careful than the splitting of a corpus."""
    sentences = []
    for line in re.split(r"\n|(?<=[।؟])", text):
        starts = [at for at in sentence_starts(line) if not _goes_on(line[max(0, at - 16) : at], line[at : at + 1])]
        sentences += [line[start:stop].strip() for start, stop in itertools.pairwise([0, *starts, len(line)])]
    return list(filter(None, sentences))


def _goes_on(before: str, after: str) -> bool:
    is_after_full_stop = before.rstrip().endswith(".")
    return bool(_NO_END.search(before)) or (is_after_full_stop and (after.isdigit() or after.islower()))
