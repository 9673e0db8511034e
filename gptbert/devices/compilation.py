"""Keeping compiled programs between processes."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from gptbert.store.files import PathLike, cache_root


def use_compilation_cache(cache: PathLike | None = None) -> None:
    """Without `cache`, a folder that is already in use, such as JAX_COMPILATION_CACHE_DIR, stays in force."""
    folder, current = str(cache_root(cache) / "compiled"), jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if current is None or (cache is not None and current != folder):
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
