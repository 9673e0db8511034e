"""Keeping compiled programs between processes."""

import jax

from gptbert.store.files import PathLike, cache_root


def use_compilation_cache(cache: PathLike | None = None) -> None:
    """A folder that the user has given JAX stays in force."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root(cache) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
