"""Scores of generated text against references."""

import dataclasses
import re
import types
from collections.abc import Sequence
from typing import Literal

from gptbert.metrics import answers
from gptbert.metrics.scores import Scores, means, of_sums
from gptbert.text.words import UNSPACED, word_slices

TextMetric = Literal["exact_match", "bleu", "rouge"]


def score_texts(metric: str, texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """`metric` is a TextMetric, or `squad` for exact match by that benchmark's rules and no other."""
    scorer = {"exact_match": _exact_match, "squad": _squad, "bleu": _bleu, "rouge": _rouge}[metric]
    scores, empty = scorer(texts, references), sum(not text.strip() for text in texts)
    return dataclasses.replace(scores, protocol=scores.protocol + f"; {empty:,} answer(s) are empty" * bool(empty))


def _squad(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    exact, f1 = zip(*map(answers.squad, texts, references), strict=True)
    return means({"exact_match": exact, "f1": f1}, "answers compared by SQuAD's rules")


def _exact_match(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Those rules would erase an answer such as "A" or "-", and take a minus sign or a decimal point for nothing."""
    chinese = answers.is_chinese([accepted[0] for accepted in references])
    rule, pairs, literal = answers.cmrc if chinese else answers.squad, [], 0
    for text, accepted in zip(texts, references, strict=True):
        erased = all(rule("", [gold])[0] for gold in accepted)
        signed = any(re.fullmatch(r"-[\d.]*\d|\d*\.\d+", each.strip().rstrip(".")) for each in (text, *accepted))
        same = float(text.strip().rstrip(".").casefold() in [gold.strip().rstrip(".").casefold() for gold in accepted])
        pairs.append((same, same) if erased or signed else rule(text, accepted))
        literal += erased or signed
    exact, f1 = zip(*pairs, strict=True)
    protocol = f"answers compared by {'CMRC' if chinese else 'SQuAD'}'s rules"
    protocol += f", but {literal:,} letter for letter (signs, decimals, or nothing left)" * bool(literal)
    return means({"exact_match": exact, "f1": f1}, protocol)


def _bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    from sacrebleu.metrics import BLEU

    splitter = "zh" if answers.is_chinese([accepted[0] for accepted in references]) else "13a"
    counter = BLEU(tokenize=splitter, effective_order=True)  # only its counts are used
    each = map(counter.sentence_score, texts, references)

    def bleu(found: float, wanted: float, *ngrams: float) -> dict[str, float]:
        right, total = list(map(int, ngrams[:4])), list(map(int, ngrams[4:]))
        return {"bleu": min(1.0, BLEU.compute_bleu(right, total, int(found), int(wanted), "exp").score / 100)}

    counts = [[one.sys_len, one.ref_len, *one.counts, *one.totals] for one in each]
    return of_sums(counts, bleu, f"sacreBLEU's cased corpus BLEU with tokenizer {splitter}, as a fraction")


def uncased_words(text: str) -> list[str]:
    return [text[start:end].lower() for start, end in word_slices(text)]


def uncased_bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    """Spaces round signs, which WordPiece does not keep, make no difference."""
    spaced = [[" ".join(uncased_words(text)) for text in each] for each in (texts, *references)]
    protocol = "corpus BLEU in lower case, with every sign a word of its own, as a fraction"
    return dataclasses.replace(_bleu(spaced[0], spaced[1:]), protocol=protocol)


def _rouge(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    from rouge_score import rouge_scorer, tokenizers

    # The usual tokenizer deletes every letter but a to z.
    letters = "".join(filter(str.isalpha, "".join(accepted[0][:200] for accepted in references[:200])))
    english = sum(map(str.isascii, letters)) >= 0.99 * len(letters)
    word = re.compile(rf"{UNSPACED.pattern.removesuffix('+')}|(?:(?!{UNSPACED.pattern})\w)+")
    any_script = types.SimpleNamespace(tokenize=lambda text: word.findall(text.casefold()))
    kinds = {"rouge1": "rouge1", "rouge2": "rouge2", "rougeL": "rougeLsum"}
    scorer = rouge_scorer.RougeScorer(
        list(kinds.values()), tokenizer=tokenizers.DefaultTokenizer(True) if english else any_script
    )
    each = [
        scorer.score_multi(["\n".join(sentences_of(gold)) for gold in accepted], "\n".join(sentences_of(text)))
        for text, accepted in zip(texts, references, strict=True)
    ]
    units = "stemmed words" if english else "words, or characters in scripts without spaces"
    return means(
        {name: [one[kind].fmeasure for one in each] for name, kind in kinds.items()},
        f"ROUGE F1 on {units}, rougeL at summary level",
    )


def sentences_of(text: str) -> list[str]:
    ends = r"\n|(?<=[。！？])|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St)\.)(?<!\bMrs\.) +(?=[\"“'‘]?[A-Z])"
    return [sentence.strip() for sentence in re.split(ends, text) if sentence.strip()]
