"""A spreadsheet's row of totals, which would pass for an example."""

import math
import re
from collections.abc import Sequence
from typing import Any

from gptbert.errors import UsageError

_NAME = re.compile(
    r"(?:(?:grand |sub-? ?)?totals?|sum|average|avg|mean|count|overall|summe|gesamt|somme|suma|totale|totaal"
    r"|итого|всего|合计|总计|合計|總計|平均|합계)(?: ?\(\w+\))?\s*[:.：]?",
    re.IGNORECASE,
)
_LAST_ROWS = 3  # a total, a mean and a count may follow each other


def refuse_totals(rows: Sequence[tuple[Sequence[str], Any, str]]) -> None:
    """From each row's texts, label and place. "Total" may be a real text, so the row's other cells must agree."""
    for index, (texts, label, where) in enumerate(rows):
        named, lacks_text = any(map(_NAME.fullmatch, texts)), not all(texts)
        is_total = named and lacks_text
        if not is_total and (named or lacks_text) and index >= max(2, len(rows) - _LAST_ROWS):
            is_total = _sums_up(_number(label), [_number(above[1]) for above in rows[:index]], named)
        if is_total:
            raise UsageError(f"{where} looks like a row of totals, with {label!s:.40} as its label; remove it.")


def _sums_up(value: float, above: list[float], named: bool) -> bool:
    if math.isnan(value):
        return False
    if any(map(math.isnan, above)):  # under labels that are words, a total can only count them
        return value == len(above) and all(map(math.isnan, above))
    total = math.fsum(above)
    is_sum, is_mean = (math.isclose(value, each, abs_tol=0.0051) for each in (total, total / len(above)))
    if value in above:  # a class, or an ordinary score
        return named and is_sum and len(set(above)) > 1
    # Spreadsheets round what they export, and leave filtered rows out of a total.
    return is_sum or is_mean or (named and (value > 2 * max(above) > 0 or value == len(above)))


def _number(label: Any) -> float:
    try:
        number = float(str(label).replace(",", "" if "." in str(label) else "."))
    except ValueError:
        return math.nan
    return number if abs(number) < 1e100 else math.nan
