"""Groups of files are tokenised in processes, because about a fifth of that work holds Python's interpreter lock."""

import functools
import io
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import loky
import numpy as np

from gptbert.data.tokens.corpus import InMemory
from gptbert.data.tokens.shards import Job, Receipt, write_group
from gptbert.store import remote
from gptbert.text.tokenizer import Tokenizer, read_saved_tokenizer

_MOST_THREADS = 8  # in one process; more only wait for the lock


class Workers(NamedTuple):
    start: Callable[[int, Receipt], Future[None]]
    read: np.ndarray  # how much of each group they have read


class _Worker(NamedTuple):
    job: Job
    folder: Path
    threads: int
    shared: np.ndarray  # how much has been read of each group; the last entry asks for a stop

    def write(self, group: int, receipt: Receipt) -> None:
        def report(read: int) -> None:
            if self.shared[-1]:
                raise CancelledError
            self.shared[group] = read

        write_group(self.job, group, receipt, self.folder, self.threads, report)


@contextmanager
def working_on(job: Job, folder: Path, groups: int) -> Iterator[Workers]:
    """For that many groups, on all of this host's cores. Whatever is not finished is abandoned on leaving."""
    cores = loky.cpu_count()
    count = min(groups, cores)
    packed = _packed(job, folder) if count > 1 and not multiprocessing.current_process().daemon else None
    if packed is None:
        worker = _Worker(job, folder, min(cores, _MOST_THREADS), np.zeros(len(job.sizes) + 1, np.int64))
        with ThreadPoolExecutor(1) as thread:
            try:
                yield Workers(lambda *task: thread.submit(worker.write, *task), worker.shared[:-1])
            finally:
                worker.shared[-1] = 1
                thread.shutdown(cancel_futures=True)
        return
    threads, clients = -(-cores // count), remote.clients_for([folder, *job.corpus.parts])
    with tempfile.NamedTemporaryFile(prefix="gptbert-progress-") as file:
        shared = np.memmap(file.name, np.int64, "w+", shape=len(job.sizes) + 1)
        # Unlike multiprocessing, loky does not run the user's script again in each process.
        pool = loky.ProcessPoolExecutor(
            count,
            initializer=_begin,
            initargs=(os.getpid(), clients, packed, min(threads, _MOST_THREADS), file.name),
            env={"RAYON_NUM_THREADS": str(threads), "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"},
        )
        try:
            yield Workers(lambda *task: pool.submit(_write, *task), shared[:-1])
        except BrokenExecutor as error:
            raise OSError(
                "A process that was tokenising has died, perhaps for lack of memory. Run the same command again; "
                "LOKY_MAX_CPU_COUNT sets the number of processes."
            ) from error
        finally:
            pool.shutdown(kill_workers=True)


def _packed(job: Job, folder: Path) -> bytes | None:
    """None if the job cannot go to another process, as with records in memory or a segmenter that holds a lock."""

    class Packer(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, InMemory):
                raise pickle.PicklingError
            # A pickled tokenizer would forget that text which spells a special token stays text.
            return (
                (read_saved_tokenizer, (folder,)) if isinstance(value, Tokenizer) else super().reducer_override(value)
            )

    with suppress(pickle.PicklingError, TypeError):
        Packer(packed := io.BytesIO()).dump((job, folder))
        return packed.getvalue()
    return None


_this_process: list[Callable[[], _Worker]] = []


def _begin(parent: int, clients: dict[str, Any], packed: bytes, threads: int, progress: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent owns them
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    remote.use_clients(clients)

    @functools.cache
    def worker() -> _Worker:
        """Made with the first group, so that an error reaches the parent as itself."""
        job, folder = pickle.loads(packed)
        return _Worker(job, folder, threads, np.memmap(progress, np.int64, "r+"))

    _this_process.append(worker)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _write(group: int, receipt: Receipt) -> None:
    _this_process[0]().write(group, receipt)
