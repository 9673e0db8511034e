"""Processes that run one program side by side, and what they tell each other. No device takes part in that."""

import atexit
import itertools
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import jax

from gptbert.errors import DivergedError, UsageError
from gptbert.store.files import refresh, write_whole

T = TypeVar("T")

_LONGEST_WAIT = 7 * 24 * 3600  # one host may be tokenising; one that has died is noticed by its heartbeat
_WAIT_TO_REPORT = 45
_ERRORS = (UsageError, DivergedError, OSError, RuntimeError)


def _joined() -> Any:
    """JAX has no public way to its key-value store; Orbax does the same. A single host never comes here."""
    from jax._src.distributed import global_state

    return global_state


def count() -> int:
    return _joined().num_processes if jax.distributed.is_initialized() else 1


def index() -> int:
    return _joined().process_id if jax.distributed.is_initialized() else 0


def is_leader() -> bool:
    return index() == 0


class Channel:
    """Rounds in which each host tells all the others something. One thread at a time may use a channel."""

    def __init__(self, name: str) -> None:
        self._name, self._rounds = name, itertools.count()

    def exchange(self, message: Any, seconds: int) -> list[Any]:
        if count() == 1:
            return [message]
        client, number = _joined().client, next(self._rounds)
        client.key_value_set(f"{self._name}/{number}/{index():06d}", json.dumps(message))
        client.wait_at_barrier(self._name, 1000 * seconds)
        if number and is_leader():  # everyone has read the round before
            client.key_value_delete(f"{self._name}/{number - 1}/")
        return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"{self._name}/{number}/"))]


_main = Channel("gptbert")


def new_channel() -> Channel:
    """For threads in the background. Every host must call this at the same point."""
    return Channel(f"gptbert-{exchange(uuid.uuid4().hex)[0]}")


def exchange(value: Any = None) -> list[Any]:
    """Each host's value, which is plain JSON. Every host must call this at the same point, or fail `together`."""
    if count() == 1:
        return [value]
    messages = _main.exchange({"value": value}, _LONGEST_WAIT)
    for host, message in enumerate(messages):
        if "error" in message:
            raise _known_to_all(_ERRORS[message["kind"]](f"On host {host}: {message['error']}"))
    return [message["value"] for message in messages]


def by_leader(work: Callable[..., T], *args: Any) -> T:
    """One host does the work; all wait for it, and get its result or its error."""
    with _reporting():
        return exchange(work(*args) if is_leader() else None)[0]


def share(folder: Path) -> bool:
    """Whether all the hosts see one and the same folder under that name."""
    if count() == 1:
        return True
    probe = folder / f".probe-{exchange(uuid.uuid4().hex)[0]}"
    by_leader(write_whole, probe, b"")
    refresh(folder)
    seen = exchange(probe.exists())
    by_leader(probe.unlink)
    return all(seen)


@contextmanager
def together() -> Iterator[None]:
    """An error on any host is raised on all, where they would otherwise wait for that host."""
    with _reporting():
        yield
    exchange()


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if count() > 1 and not hasattr(error, "known_to_all"):
            _known_to_all(error)
            kind = next((number for number, cls in enumerate(_ERRORS) if isinstance(error, cls)), -1)
            try:
                _main.exchange({"error": str(error) if kind >= 0 else repr(error), "kind": kind}, _WAIT_TO_REPORT)
            except jax.errors.JaxRuntimeError:  # the others are inside a step; only this host's death frees them
                leave_at_exit(1)
                error.stranded = True  # type: ignore[union-attr]
        raise


def is_stranded(error: BaseException) -> bool:
    """Whether the other hosts could not be told of it, so that nothing more can be done together."""
    return hasattr(error, "stranded")


def _known_to_all(error: BaseException) -> BaseException:
    error.known_to_all = True  # type: ignore[attr-defined]
    return error


def leave_at_exit(status: int) -> None:
    """Skips JAX's own shutdown, which waits minutes for absent hosts, and crashes after an abandoned compilation."""
    atexit.register(lambda: (sys.stdout.flush(), sys.stderr.flush(), os._exit(status)))
