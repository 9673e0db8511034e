"""Exact match and F1 for a user's own task.

SQuAD's and CMRC's rules delete punctuation. They would erase an answer such as "A" or "-", and take 2.5 for 25.
"""

import re
import string
from collections.abc import Sequence

from gptbert.metrics import answers
from gptbert.metrics.scores import Scores, means
from gptbert.text.characters import character_slices, comparable
from gptbert.text.words import KANA, SOUTHEAST_ASIAN, UNSPACED

_ASCII_FORMS = str.maketrans("−–－．：／＜＞", "---.:/<>")
_GROUPED_DIGITS = re.compile(r"(?<![\d.,])(?!0)\d{1,3}(?:,\d{2,3})*,\d{3}(?!\d|,\d)")
_IN_NUMBER = re.compile(
    rf"""(?<=\d) [{re.escape(string.punctuation)}～]+ (?=\d)  # 2.5, 1/2, 3:15, 10^-3
    | (?: (?<![\w-]) | (?<=\d[eE]) | (?<={UNSPACED.pattern.removesuffix("+")}) ) - (?=[$€£¥₹]?\.?\d)  # not COVID-19
    | (?<![A-Za-z.]) \. (?=\d)
    | [<>]=? (?=\s?[-$€£¥₹.]*\d)""",
    re.VERBOSE,
)
_PRIVATE_USE = 0xF0000  # no rule deletes these characters
_WITHOUT_WORD_BREAKS = re.compile(f"[{SOUTHEAST_ASIAN}{KANA}]+")


def exact_match(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
    chinese = answers.is_chinese([accepted[0] for accepted in references])
    rule, exact, f1, literal = answers.cmrc if chinese else answers.squad, [], [], 0
    for given, golds in zip(texts, references, strict=True):
        text, *accepted = (_with_numbers_kept(comparable(each)) for each in (given, *golds))
        erased = all(rule("", [gold])[0] for gold in accepted)
        same = _literally(text) in map(_literally, accepted)
        matched, overlap = (float(same),) * 2 if same or erased else rule(text, accepted)
        if not (matched or erased) and any(map(_WITHOUT_WORD_BREAKS.search, accepted)):
            overlap = rule(_by_character(text), list(map(_by_character, accepted)))[1]
        exact.append(matched)
        f1.append(overlap)
        literal += erased
    protocol = f"answers compared by {'CMRC' if chinese else 'SQuAD'}'s rules, keeping the signs in numbers"
    protocol += f", but {literal:,} letter for letter (nothing would be left)" * bool(literal)
    return means({"exact_match": exact, "f1": f1}, protocol)


def _with_numbers_kept(text: str) -> str:
    """Punctuation that changes a number's value becomes characters that count as letters. 1,000 stays equal to 1000."""
    text = re.sub(r"(?<=\d)[，、](?=\d)", ",", text.translate(_ASCII_FORMS))
    text = _GROUPED_DIGITS.sub(lambda number: number[0].replace(",", ""), text)
    return _IN_NUMBER.sub(lambda signs: "".join(chr(_PRIVATE_USE + ord(sign)) for sign in signs[0]), text)


def _literally(text: str) -> str:
    return text.strip().rstrip(".").casefold()


def _by_character(text: str) -> str:
    return UNSPACED.sub(lambda run: "".join(f" {run[0][slice(*each)]} " for each in character_slices(run[0])), text)
