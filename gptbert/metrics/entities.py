"""Entities from tags, by conlleval's lenient rule, which reads IOB1, IOB2, BIOES, BILOU and BMES alike."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gptbert.metrics.scores import Scores, of_sums

SCHEME_TAG = re.compile(r"O|([BIMELSU])(?:[-_](.+))?", re.IGNORECASE)


class Entity(NamedTuple):
    kind: str
    first: int  # words
    stop: int


def entities_in(tags: Sequence[str]) -> list[Entity]:
    found: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        role, kind = SCHEME_TAG.fullmatch(tag).groups("")  # type: ignore[union-attr]
        if role.upper() in ("I", "M", "E", "L") and is_open and found[-1].kind.casefold() == kind.casefold():
            found[-1] = found[-1]._replace(stop=index + 1)
        elif role:
            found.append(Entity(kind, index, index + 1))
        is_open = role.upper() in ("B", "I", "M")
    return found


def score_entities(predicted: Sequence[Sequence[str]], gold: Sequence[Sequence[str]]) -> Scores:
    pairs = [
        [{entity._replace(kind=entity.kind.casefold()) for entity in entities_in(tags)} for tags in pair]
        for pair in zip(predicted, gold, strict=True)
    ]
    counts = [(len(found & wanted), len(found), len(wanted)) for found, wanted in pairs]
    scores = of_sums(counts, _f1, "micro-averaged over entities, whose type and both ends must match")
    by_type: dict[str, list[int]] = {}
    for found, wanted in pairs:
        for column, entities in enumerate((found & wanted, found, wanted)):
            for entity in entities:
                by_type.setdefault(entity.kind, [0, 0, 0])[column] += 1
    scores.details["types"] = {kind: _f1(*sums) | {"count": sums[2]} for kind, sums in sorted(by_type.items())}
    return scores


def _f1(right: float, found: float, wanted: float) -> dict[str, float]:
    return {
        "f1": 2 * right / max(found + wanted, 1),
        "precision": right / max(found, 1),
        "recall": right / max(wanted, 1),
    }
