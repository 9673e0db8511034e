"""Orbax checkpoints: saved in the background, whole or absent, and readable on any devices."""

import dataclasses
import errno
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
from gptbert.store.weights import Params, check_shapes

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclasses.dataclass
class _Retention:
    """Which checkpoints stay. Orbax deletes the others only after a newer one is committed."""

    last: int
    kept: Collection[int | None] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (*steps[-self.last :], *self.kept) for step in steps]


def orbax_path(folder: Path) -> epath.Path:
    """Orbax reaches a bucket by its own client."""
    return epath.Path(folder)


def saved_steps(folder: Path) -> list[int]:
    return sorted(ocp.utils.checkpoint_steps(orbax_path(folder))) if folder.exists() else []


class Checkpoints:
    def __init__(self, folder: Path, keep_last: int) -> None:
        logging.getLogger("absl").addFilter(_is_news)
        self._retention = _Retention(keep_last)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._retention, cleanup_tmp_directories=True)
        self._folder, self._manager = folder, ocp.CheckpointManager(orbax_path(folder), options=options)

    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(
        self, step: int, params: Params, optimizer: Any, progress: dict[str, Any], kept: Collection[int | None]
    ) -> None:
        """Returns once the arrays are copied off the devices. Raises if the previous save failed."""
        self._retention.kept = kept
        items = {"params": ocp.args.StandardSave(params), "progress": ocp.args.JsonSave(progress)}
        if moments := _by_path(optimizer):
            items["optimizer"] = ocp.args.StandardSave(moments)
        with _writable():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def check(self) -> None:
        """Raises if the save in the background has failed. It does not wait."""
        with _writable():
            # Not check_for_errors, which clears the error: Orbax would then prune as if the save had succeeded.
            if not self._manager.is_saving_in_progress():
                self._manager.wait_until_finished()

    def restore(self, step: int, params: Params, optimizer: Any) -> tuple[Params, Any, dict[str, Any]]:
        """`params` and `optimizer` give the shapes and shardings wanted."""
        trees = {"params": params, "optimizer": _by_path(optimizer)}
        with _readable(self._folder, step):
            for name, tree in trees.items():
                check_shapes(_shapes(self._folder / str(step) / name), tree, f"checkpoint {step}")
            items = {name: ocp.args.StandardRestore(tree) for name, tree in trees.items() if tree}
            found = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore(), **items))
        moments = [found["optimizer"][path] for path in trees["optimizer"]]
        return found["params"], jax.tree.unflatten(jax.tree.structure(optimizer), moments), found["progress"]

    def close(self) -> None:
        """Waits for the last save, and raises if it failed."""
        with _writable():
            self._manager.close()


def read_params(folder: Path, step: int, shardings_of: Callable[[Params], Params]) -> Params:
    """Each device reads its own part, whatever devices saved them."""
    with _readable(folder, step):
        path = folder / str(step) / "params"
        wanted = jax.tree.map(lambda sharding: ocp.ArrayRestoreArgs(sharding=sharding), shardings_of(_shapes(path)))
        return ocp.PyTreeCheckpointHandler().restore(orbax_path(path), args=ocp.args.PyTreeRestore(restore_args=wanted))


def _by_path(tree: Any) -> dict[str, Any]:
    """Plain names, so that a checkpoint does not depend on Optax's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _shapes(path: Path) -> Params:
    return ocp.PyTreeCheckpointHandler().metadata(orbax_path(path)).tree if path.exists() else {}


def _lack_of_room(message: str) -> int | None:
    return next((code for code in NO_ROOM if os.strerror(code) in message), None)


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a full disk with a traceback, before the caller is told of it once."""
    return record.levelno < logging.WARNING or not _lack_of_room(f"{record.getMessage()} {record.exc_info}")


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
