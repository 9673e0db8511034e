"""The one owner of SIGTERM and Ctrl-C during a run."""

import dataclasses
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gptbert.console import note
from gptbert.devices import hosts
from gptbert.errors import Interrupted

_EARLY = "Stopped before training began; the same command goes on from there."


@dataclasses.dataclass
class _Signals:
    received: bool = False
    deferred: bool = False


_signals = _Signals()


def _receive(number: int, frame: Any) -> None:
    if _signals.received and number == signal.SIGINT:
        raise KeyboardInterrupt
    # An exception inside JAX leaves XLA compiling in another thread, and the process then crashes as it exits.
    inside_jax = frame is not None and frame.f_globals.get("__name__", "").startswith("jax.")
    if not _signals.deferred and hosts.count() == 1 and not inside_jax:
        raise Interrupted(_EARLY)
    _signals.received = True
    os.write(
        2, b"\nStopping at the next step that can be saved. Ctrl-C now stops at once.\n"
    )  # a handler takes no lock


@contextmanager
def listening() -> Iterator[None]:
    """Until `defer`, a single host outside JAX raises `Interrupted` at once. Other signals wait to be `asked` for."""
    owned = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is not _receive
    numbers = (signal.SIGINT, signal.SIGTERM) if owned else ()
    previous = {number: signal.signal(number, _receive) for number in numbers}
    try:
        yield
        stop_if_asked("Stopped as the work ended; it is complete, and the same command gives its result.")
    except Interrupted as stop:
        if owned:
            note(str(stop))
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if owned:
            _signals.received = _signals.deferred = False


def defer() -> None:
    """From here on there is something to lose."""
    _signals.deferred = True


def asked() -> bool:
    """On this host."""
    return _signals.received


def stop_if_asked(message: str = _EARLY) -> None:
    """On any host."""
    if any(hosts.exchange(asked())):
        raise Interrupted(message)
