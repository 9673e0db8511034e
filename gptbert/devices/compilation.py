"""Keeping compiled programs between processes, and not too many within one."""

from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from gptbert.store.files import PathLike, cache_root

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def use_compilation_cache(cache: PathLike | None = None) -> None:
    """Without `cache`, a folder that is already in use, such as JAX_COMPILATION_CACHE_DIR, stays in force."""
    folder, current = str(cache_root(cache) / "compiled"), jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if current is None or (cache is not None and current != folder):
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def make_room_for_programs() -> None:
    """A CPU program takes hundreds of Linux's 65,530 memory mappings, and at the last one XLA crashes the process."""
    if _MOST_MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > int(_MOST_MAPPINGS.read_text()) / 2:
        jax.clear_caches()
