"""Where sentences begin, in English or Chinese prose."""

import re
from typing import Literal

SentenceRule = Literal["prose", "line"]

_CLOSERS = "[\"'”’)\\]」』）]*+"
_BOUNDARY = re.compile(
    rf"""(?=[.!?。！？\n])
    (?: (?<![.!?]) [.!?]++ {_CLOSERS} (?P<gap>\s++)
      | [。！？]++ (?:[”’」』）]++)? \s*+
      | (?<=[\u4e00-\u9fff]) [!?]++
      | \n [^\S\n]*+ \n \s*+ )""",
    re.VERBOSE,
)
_ABBREVIATION = re.compile(
    r"\b(?:Mrs?|Ms|Messrs|Mme|Mlle|Dr|Prof|Rev|St|Mt|Jr|Sr|Capt|Col|Gen|Lt|Sgt|Hon|Fig|Vol|vs|cf|e\.g|i\.e|[A-HJ-Z])\Z"
)


def sentence_starts(text: str, rule: SentenceRule = "prose") -> list[int]:
    """The index of the first character of each sentence but the first."""
    if rule == "line":
        return [match.end() for match in re.finditer(r"\n\s*", text)]
    return [match.end() for match in _BOUNDARY.finditer(text) if match["gap"] is None or _ends_sentence(text, match)]


def _ends_sentence(text: str, stop: re.Match[str]) -> bool:
    start, gap = stop.start(), stop["gap"]
    if gap.count("\n") > 1 or text[start - 1 : start] == " ":  # a paragraph's end, or text tokenised beforehand
        return True
    if text[start] == "." and _ABBREVIATION.search(text, max(0, start - 6), start):
        return False
    # "Who?" she asked. In text that is all lower case, a full stop at the end of a line still counts.
    return not text[stop.end() : stop.end() + 1].islower() or (text[start] == "." and "\n" in gap)
