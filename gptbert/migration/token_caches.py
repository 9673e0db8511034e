"""Steps from each format of a token cache's manifest to the next."""

from collections.abc import Callable

from gptbert.store.records import Json


def _in_groups(stored: Json) -> Json:
    """Format 1 has one group of shards, always with flags, and one checksum for a whole shard."""
    count = len(stored["shards"])
    layout = {"groups": [count], "names": [f"{number:06d}" for number in range(count)], "block_bytes": 2**62}
    return stored | layout | {"files": [], "boundaries": True, "reading": {}, "end": None}


STEPS: dict[int, Callable[[Json], Json]] = {1: _in_groups}
