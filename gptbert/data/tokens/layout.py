"""The files of a token cache: immutable shards, and a manifest that is written last.

A corpus is divided into groups of files, and each group into shards. `G-N.tokens` is an array of records, and
`G-N.ends` holds, as little-endian int64, the position in the shard after each document's end token. Neither has a
header, so any part can be read by byte range.
"""

import zlib
from typing import Any

import numpy as np

MANIFEST = "manifest.json"
BLOCK_BYTES = 2**21  # of a shard's tokens. A block is fetched and checked whole.

# Flags: the token begins a word; it begins a sentence; it is the end token that follows every document.
WORD, SENTENCE, END = 1, 2, 4


def token_dtype(id_bytes: int, boundaries: bool) -> np.dtype:
    return np.dtype([("id", f"<u{id_bytes}"), *[("flags", "u1")] * boundaries])


def has_flags(dtype: np.dtype) -> bool:
    return "flags" in (dtype.names or ())


def id_bytes_for(vocabulary_size: int) -> int:
    return 2 if vocabulary_size <= 2**16 else 4


def shard_name(group: int, number: int) -> str:
    return f"{group:06d}-{number:04d}"


def file_sizes(name: str, shard: dict[str, Any], dtype: np.dtype) -> dict[str, int]:
    return {f"{name}.tokens": shard["tokens"] * dtype.itemsize, f"{name}.ends": shard["documents"] * 8}


def crc(content: Any) -> str:
    return f"{zlib.crc32(content):08x}"
