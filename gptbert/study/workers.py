"""Processes that do a sweep's tasks side by side, each on its own chips and cores. The parent alone prints."""

import dataclasses
import io
import linecache
import marshal
import os
import pickle
import signal
import sys
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import loky.backend

from gptbert import console
from gptbert.devices import stopping
from gptbert.devices.shares import Share
from gptbert.errors import Interrupted, UsageError
from gptbert.model import Model
from gptbert.nn.config import Execution
from gptbert.store import remote
from gptbert.store.code import is_plain
from gptbert.store.weights import on_host

_SECONDS_BETWEEN_LOOKS = 0.2


class Death(NamedTuple):
    """The outcome of a task whose process ended without an answer."""

    status: int | None


class _Packer(cloudpickle.Pickler):
    """Functions and classes of the script are sent by value, so the script is not run again."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # with its file's name, for tracebacks and for its source text
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, Model):
            return super().reducer_override(value)
        # A mesh belongs to one process.
        fields = vars(value) | {"params": on_host(value.params), "execution": Execution()}
        return _model_here, (fields, str(value.execution.dtype))


def _model_here(fields: dict[str, Any], precision: Any) -> Model:
    return Model(**fields).on(precision=precision)


def _packed(function: Callable[..., Any], folder: Path) -> tuple[Any, ...]:
    """With JAX's options, the folder's client, and a notebook's cells, by whose text a run knows a user's code."""
    try:
        _Packer(file := io.BytesIO()).dump(function)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"The trial cannot be sent to a worker ({error}). Make that object inside the trial, or leave workers out."
        ) from error
    options = {name: value for name, value in jax.config.values.items() if is_plain(value)}
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    return options, remote.clients_for([folder]), cells, file.getvalue()


def _serve(pipe: Connection, share: Share, parent: int) -> None:
    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    def send(kind: str, content: Any) -> None:
        with sending:
            pipe.send((kind, content))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes a stop on
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    sending = threading.Lock()
    console.divert(send)
    try:
        options, clients, cells, packed = pipe.recv()
        remote.use_clients(clients)
        linecache.cache.update(cells)
        for name, value in options.items():
            if jax.config.values.get(name, value) != value:
                jax.config.update(name, value)
        share.take()
        function = pickle.loads(packed)
        while True:
            outcome = function(*pipe.recv())
            sys.stdout.flush()  # the process is killed when no task is left
            send("outcome", outcome)
    except (UsageError, OSError) as error:
        send("error", error)


@dataclasses.dataclass
class _Process:
    process: Any
    pipe: Connection
    task: tuple[Any, ...] | None = None
    title: str = ""
    status: str = ""


class Pool:
    """`function(*task)` is called for each task that is added. A process that has died is replaced."""

    def __init__(self, function: Callable[..., Any], shares: Sequence[Share], folder: Path) -> None:
        self._packed, self._shares = _packed(function, folder), shares
        self._processes: dict[int, _Process] = {}
        self._waiting: deque[tuple[str, Callable[[], tuple[Any, ...]]]] = deque()

    def add(self, title: str, task: Callable[[], tuple[Any, ...]]) -> None:
        """`task()` gives the arguments, at the moment when a process is free."""
        self._waiting.append((title, task))

    def status(self) -> str:
        return "; ".join(f"{each.title}: {each.status}" for each in self._busy if each.status)

    @property
    def _busy(self) -> list[_Process]:
        return [each for each in self._processes.values() if each.task]

    def outcomes(self, show: Callable[[], None]) -> Iterator[tuple[Any, Any]]:
        """Each task with its outcome, as they end. After SIGTERM or Ctrl-C, every process first saves its run."""
        is_stopping = False
        while self._busy or (self._waiting and not stopping.asked()):
            if not stopping.asked():
                self._hand_out()
            elif not is_stopping:
                is_stopping = True
                for each in self._processes.values():
                    each.process.terminate()
            ready = wait([each.pipe for each in self._busy], _SECONDS_BETWEEN_LOOKS)
            for number, each in list(self._processes.items()):
                if each.pipe in ready and (outcome := self._receive(number)) is not None:
                    task, each.task = each.task, None
                    if not (stopping.asked() and isinstance(outcome, Death)):
                        yield task, outcome
            show()
        if stopping.asked():
            raise Interrupted("Stopped; the same sweep resumes every cell from its saved step.")

    def _hand_out(self) -> None:
        context = loky.backend.get_context("loky")
        fresh: list[Connection] = []
        for number, share in enumerate(self._shares):
            if number not in self._processes and len(fresh) < len(self._waiting):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, share, os.getpid()), env=share.environment)
                process.start()
                theirs.close()
                self._processes[number] = _Process(process, ours)
                fresh.append(ours)
        for each in self._processes.values():
            with suppress(ConnectionError):  # its death shows when its pipe is read
                if each.pipe in fresh:
                    each.pipe.send(self._packed)
            if self._waiting and not each.task:
                each.title, task = self._waiting.popleft()
                each.task, each.status = task(), ""
                with suppress(ConnectionError):
                    each.pipe.send(each.task)

    def _receive(self, number: int) -> Any:
        each = self._processes[number]
        try:
            kind, content = each.pipe.recv()
        except (EOFError, OSError):
            self._processes.pop(number).process.join()
            return Death(each.process.exitcode)
        if kind == "error":
            raise content
        if kind == "status":
            each.status = content
        elif kind == "note":
            console.note(f"[{each.title}] {content}")
        return content if kind == "outcome" else None

    def kill(self) -> None:
        for each in self._processes.values():
            if each.process.is_alive():
                os.kill(each.process.pid, signal.SIGKILL)
            each.process.join()


@contextmanager
def pool_of(function: Callable[..., Any], shares: Sequence[Share], folder: Path) -> Iterator[Pool]:
    pool = Pool(function, shares, folder)
    with stopping.listening():
        stopping.defer()
        try:
            yield pool
        finally:
            pool.kill()
