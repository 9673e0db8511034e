"""Which results of an arm come from one computation, and so may be averaged.

A result lists the `calls` of the sweep that gave it, by their starting times. Its `revision` rises when a call gives
another result than the one before, which shows an edit to the trial even where gptbert sees none of its work.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

Result = Mapping[str, Any]


class Exclusion(NamedTuple):
    state: Literal["outdated", "different"]
    reason: str


def exclusions(results: Mapping[str, Result]) -> dict[str, Exclusion]:
    """For each of an arm's results that does not belong with the one that was confirmed last."""
    newest = max(results.values(), key=lambda each: max(each["calls"]))
    # What differs between the seeds of one call is meant to, such as each seed's sample of the data.
    together = [each for each in results.values() if max(newest["calls"]) in each["calls"]]
    by_seed = {name for each in together for name in _other_settings(each, newest)}
    excluded = {}
    for name, result in results.items():
        if found := dict.fromkeys(each for other in together for each in _differences(result, other, by_seed)):
            excluded[name] = Exclusion("outdated", f"{_listed(found)} changed since; sweep over it again to check it")
    # A run keeps the defaults that it began with, so one trial can give a new seed other settings.
    first, *others = (name for name in results if name not in excluded)
    for name in others:
        ours, theirs = results[name]["defaults"], results[first]["defaults"]
        if taken := [
            f"{key} {ours[key]} (not {theirs[key]})" for key in ours if theirs.get(key, ours[key]) != ours[key]
        ]:
            excluded[name] = Exclusion(
                "different", f"it took the default {_listed(taken)}; set that in the trial, or use a new folder"
            )
    return excluded


def _differences(one: Result, other: Result, by_seed: set[str]) -> list[str]:
    """None if one call gave both."""
    if not set(one["calls"]).isdisjoint(other["calls"]):
        return []
    found = [name for name in _other_settings(one, other) if name not in by_seed]
    found += ["gptbert"] * (one["library"] != other["library"])
    return found or ["the trial"] * (
        one["revision"] != other["revision"] or None in (one["settings"], other["settings"])
    )


def _other_settings(one: Result, other: Result) -> list[str]:
    """Of the stages that both have. A trial may remember a shared run, which only its first cell then sees."""
    ours, theirs = one["settings"] or {}, other["settings"] or {}
    return [
        f"{stage} {name}"
        for stage in ours
        if stage in theirs
        for name in ours[stage] | theirs[stage]
        if ours[stage].get(name) != theirs[stage].get(name)
    ]


def _listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
