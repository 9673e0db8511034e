"""Steps from each format of a sweep's files to the next. They serve both sweep.json and the record of a cell."""

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def _without_fingerprints(stored: Json) -> Json:
    """Up to format 3 a cell kept a result for each fingerprint of its trial, and sweep.json named the present one.

    That name is now only the result's key. A cell that sweep.json does not list has the result that it wrote last.
    """
    if "cells" in stored:
        return stored
    results = {key: _result(key, each) for key, each in stored["results"].items()}
    failure = stored["failure"]
    has_failed = failure and (not results or failure["identity"] in results)
    return {
        "start": stored["start"],
        "results": results | {"": list(results.values())[-1]} if results else {},
        "failure": failure["error"].partition(":")[0] if has_failed else None,  # the message may quote the data
        "outdated": False,
    }


def _result(fingerprint: str, stored: Json) -> Json:
    """Results with one fingerprint and one gptbert are of one computation, as if one call had made them."""
    later: Json = {"standard_errors": {}, "baselines": {}, "costs": {}, "overlaps": {}, "library": None}
    result = later | {name: value for name, value in stored.items() if name not in ("files", "sources")}
    return result | {
        "calls": [f"0 {fingerprint} {result['library']}"],  # sorts before any date
        "revision": 0,
        "settings": None,
        "defaults": {},
        "needed": [],
        "outlives_runs": True,  # finished cells were never called again, so their runs and checkpoints may be gone
    }


# Formats 2 and 3 only added fields.
STEPS: dict[int, Callable[[Json], Json]] = {1: dict, 2: dict, 3: _without_fingerprints}
