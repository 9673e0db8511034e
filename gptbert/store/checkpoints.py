"""Orbax checkpoints: saved in the background, whole or absent, and readable on any devices."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from gptbert.errors import UsageError
from gptbert.store.files import NO_ROOM
from gptbert.store.records import digest
from gptbert.store.weights import Params

Exchange = Callable[[Any, int], list[Any]]  # from one host's message and the seconds to wait, to every host's

_FAILED_ELSEWHERE = "could not write its part of a checkpoint"


@dataclasses.dataclass
class _Retention:
    """Which checkpoints stay. Orbax deletes the others only after a newer one is committed."""

    last: int
    kept: Collection[int | None] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (*steps[-self.last :], *self.kept) for step in steps]


@dataclasses.dataclass
class _Barrier:
    """In Orbax a host whose write has failed skips to the save's last barrier, and the others wait 20 minutes for it.

    Here all of a save's barriers are one, at which each host says where it is.
    """

    exchange: Exchange

    def __call__(self, *, key: str, timeout_ms: int) -> None:
        keys = self.exchange(key, timeout_ms // 1000)
        if elsewhere := [host for host, theirs in enumerate(keys) if theirs != key]:
            if "set_value_start" not in key:  # should Orbax rename that barrier, all raise and nothing is committed
                raise OSError(f"Host {elsewhere[0]} {_FAILED_ELSEWHERE}; its own message says why.")
            self.exchange(key, timeout_ms // 1000)  # the others now fail too, and catch up


def orbax_path(folder: Path) -> epath.Path:
    """Orbax reaches a bucket by its own client."""
    return epath.Path(folder)


def saved_steps(folder: Path) -> list[int]:
    return sorted(ocp.utils.checkpoint_steps(orbax_path(folder))) if folder.exists() else []


class Checkpoints:
    def __init__(self, folder: Path, keep_last: int, exchange: Exchange) -> None:
        for logger in ("absl", "asyncio"):
            logging.getLogger(logger).addFilter(_is_news)
        self._retention = _Retention(keep_last)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(barrier_sync_fn=_Barrier(exchange)),
        )
        self._folder, self._manager = folder, ocp.CheckpointManager(orbax_path(folder), options=options)

    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, trees: dict[str, Any], progress: dict[str, Any], kept: Collection[int | None]) -> None:
        """Returns once the arrays are copied off the devices. Raises if the previous save failed."""
        self._retention.kept = kept
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items() if tree}
        items["progress"] = ocp.args.JsonSave(progress)
        with _writable():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def is_saving(self) -> bool:
        return self._manager.is_saving_in_progress()

    def wait(self) -> None:
        """Raises if the last save has failed."""
        with _writable():
            # Not check_for_errors, which clears the error: Orbax would then prune as if the save had succeeded.
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the last save, and raises if it failed."""
        with _writable():
            self._manager.close()


def read_tree(folder: Path, step: int, name: str, shardings_of: Callable[[Params], Params]) -> Params:
    """`params`, `optimizer` or `hooks`. Each device reads its own part, whatever devices saved them."""
    with _readable(folder, step):
        path, handler = orbax_path(folder / str(step) / name), ocp.PyTreeCheckpointHandler()
        if name != "params" and not (folder / str(step) / name).exists():
            return {}
        shardings = shardings_of(handler.metadata(path).tree)
        wanted = jax.tree.map(lambda sharding: ocp.ArrayRestoreArgs(sharding=sharding), shardings)
        return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))


def read_progress(folder: Path, step: int) -> dict[str, Any]:
    with _readable(folder, step):
        return json.loads((folder / str(step) / "progress" / "metadata").read_bytes())


def fingerprint(folder: Path, step: int) -> str:
    """Tells a checkpoint from another run's of the same step, without reading its weights."""
    progress = read_progress(folder, step)
    return digest([progress["tokens"], progress["loss"]])


def by_path(tree: Any) -> dict[str, Any]:
    """Plain names, so that a checkpoint does not depend on Optax's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _lack_of_room(message: str) -> int | None:
    return next((code for code in NO_ROOM if os.strerror(code) in message), None)


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads and tasks logs a failed write, which would bury the one message to the caller."""
    if record.levelno < logging.WARNING:
        return True
    text = f"{record.getMessage()} {record.exc_info}"
    abandoned = text.startswith("Task was destroyed") and "orbax" in text
    return not (_lack_of_room(text) or _FAILED_ELSEWHERE in text or abandoned)


@contextmanager
def _writable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorStore gives the system's error only as text
        if code := _lack_of_room(str(error)):
            raise OSError(code, os.strerror(code)) from error
        raise


@contextmanager
def _readable(folder: Path, step: int) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Orbax and TensorStore raise plain exceptions
        raise UsageError(
            f"The checkpoint {folder / str(step)} is damaged ({str(error)[:160]}). "
            "Restore it from a copy, or delete it to fall back on the one before."
        ) from error
