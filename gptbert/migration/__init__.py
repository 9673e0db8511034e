"""The rules of earlier formats. Nothing else knows that they existed.

A file is brought to today's format in memory, each time that it is read, by steps from JSON to JSON.
"""

from typing import Any

from gptbert.migration import fields, models, runs, sweeps, token_caches

_STEPS = {"run": runs.STEPS, "model": models.STEPS, "sweep": sweeps.STEPS, "token cache": token_caches.STEPS}


def migrated(kind: str, version: int, stored: dict[str, Any]) -> dict[str, Any]:
    for applies_to, step in sorted(_STEPS.get(kind, {}).items()):
        if version <= applies_to:
            stored = step(stored)
    return fields.with_added(stored) if kind in ("run", "model") else stored
