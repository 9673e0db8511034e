"""What a process keeps for later: compiled programs, and a CPU step's working memory."""

import ctypes
import functools
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from gptbert.devices import hosts
from gptbert.store.files import PathLike, as_path, cache_root, is_read_only, is_remote

_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# mallopt's parameter: its value for a run, and the most that glibc would have raised it to by itself.
_ALLOCATOR = {
    -1: (-1, 2**26),  # M_TRIM_THRESHOLD
    -2: (2**27, 2**17),  # M_TOP_PAD
    -3: (2**25, 2**25),  # M_MMAP_THRESHOLD
    -4: (0, 2**16),  # M_MMAP_MAX
}
_SECONDS_BETWEEN_TRIMS = 5.0

_shared: set[str] = set()  # folders that all the hosts were found to see


def prepare_compiling(cache: PathLike | None = None, *, on_all_hosts: bool = False) -> None:
    """Without `cache`, a folder that is already in use, such as JAX_COMPILATION_CACHE_DIR, stays in force.

    Only host 0 writes the cache. If it alone found a program there, the other hosts' GPUs would wait for ever for its
    share of the autotuning. So several hosts use only a folder that they share, which they can test `on_all_hosts`.
    """
    current: str | None = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    folder = current if current and cache is None else str(cache_root(cache) / "compiled")
    read_only = "://" not in folder and is_read_only(as_path(folder))  # JAX would warn at each program
    if on_all_hosts and hosts.count() > 1 and hosts.share(as_path(folder)):
        _shared.add(folder)
    wanted = folder if (hosts.count() == 1 and not read_only) or folder in _shared or is_remote(folder) else None
    if wanted != current:
        compilation_cache.reset_cache()
        jax.config.update("jax_compilation_cache_dir", wanted)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if "://" in folder:  # JAX would hand it to XLA for its own caches, and XLA opens only local files
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    _make_room_for_programs()


@functools.cache
def step_options(platform_name: str) -> dict[str, Any] | None:
    """Without this analysis a CPU copies both of Adam's moments at every step, before it updates them in place."""
    options: dict[str, Any] = {"xla_cpu_copy_insertion_use_region_analysis": True}
    if platform_name == "cpu":
        with suppress(jax.errors.JaxRuntimeError):  # XLA's options come and go
            jax.jit(lambda x: x).lower(0).compile(options)
            return options
    return None


def _make_room_for_programs() -> None:
    """A CPU program takes hundreds of Linux's 65,530 memory mappings, and at the last one XLA crashes the process."""
    if _MOST_MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > int(_MOST_MAPPINGS.read_text()) / 2:
        jax.clear_caches()


def release_free_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, such as a file's tensors among the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """XLA frees it after each step, glibc hands it back to the kernel, and the next step faults on every page.

    glibc then also keeps all that checkpoints and other shapes of batch have used. So a thread returns the free memory
    now and then. That seldom includes the step's own, which is free only between steps.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, finished = ctypes.CDLL(None), threading.Event()

    def keep_trimming() -> None:
        while not finished.wait(_SECONDS_BETWEEN_TRIMS):
            release_free_memory()

    for parameter, (during, _) in _ALLOCATOR.items():
        libc.mallopt(parameter, during)
    threading.Thread(target=keep_trimming, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        for parameter, (_, after) in _ALLOCATOR.items():
            libc.mallopt(parameter, after)
        release_free_memory()
