"""Groups of files are tokenised in processes, because about a fifth of that work holds Python's interpreter lock."""

import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import loky
import numpy as np

from gptbert.data.tokens.shards import Job, Receipt, write_group
from gptbert.store import remote

_MOST_THREADS = 8  # in one process; more only wait for the lock

Task = tuple[int, Receipt]  # a group, and what it has so far


class Work(NamedTuple):
    futures: list[Future[None]]
    read: np.ndarray  # how much of each group has been read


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


def working_on(job: Job, folder: Path, tasks: list[Task]) -> AbstractContextManager[Work]:
    """On all of this host's cores. Whatever is not finished is abandoned on leaving."""
    cores = loky.cpu_count()
    if min(len(tasks), cores) > 1 and job.can_be_sent and not multiprocessing.current_process().daemon:
        return _in_processes(job, folder, tasks, cores)
    return _in_threads(_Worker(job, folder, min(cores, _MOST_THREADS), np.zeros(len(job.sizes) + 1, np.int64)), tasks)


@contextmanager
def _in_threads(worker: _Worker, tasks: list[Task]) -> Iterator[Work]:
    futures: list[Future[None]] = [Future() for _ in tasks]

    def write_all() -> None:
        for future, task in zip(futures, tasks, strict=True):
            try:
                worker.write(*task)
            except BaseException as error:
                future.set_exception(error)
                return
            future.set_result(None)

    (thread := threading.Thread(target=write_all, daemon=True)).start()
    try:
        yield Work(futures, worker.shared[:-1])
    finally:
        worker.shared[-1] = 1
        thread.join(5)  # it may be waiting minutes for a server


@contextmanager
def _in_processes(job: Job, folder: Path, tasks: list[Task], cores: int) -> Iterator[Work]:
    count = min(len(tasks), cores)
    threads = -(-cores // count)
    with tempfile.TemporaryDirectory(prefix="gptbert-workers-") as scratch:
        # In a file, because a pipe would make each process wait until the one before has read all of it.
        with open(f"{scratch}/job", "wb") as file:
            pickle.dump(remote.clients_for([folder, *job.corpus.parts]), file)
            pickle.dump((job, folder, min(threads, _MOST_THREADS)), file)
        shared = np.memmap(f"{scratch}/progress", np.int64, "w+", shape=len(job.sizes) + 1)
        # Unlike multiprocessing, loky does not run the user's script again in each process.
        environment = {"RAYON_NUM_THREADS": str(threads), "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
        pool = loky.ProcessPoolExecutor(count, initializer=_begin, initargs=(os.getpid(), scratch), env=environment)
        try:
            yield Work([pool.submit(_write, scratch, *task) for task in tasks], shared[:-1])
        except BrokenExecutor as error:
            raise OSError(
                "A process that was tokenising has died, perhaps for lack of memory. Run the same command again; "
                "LOKY_MAX_CPU_COUNT sets the number of processes."
            ) from error
        finally:
            pool.shutdown(kill_workers=True)


def _begin(parent: int, scratch: str) -> None:
    def end_with_the_work() -> None:
        while os.getppid() == parent and os.path.exists(scratch):
            time.sleep(0.2)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):  # the parent owns them
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_the_work, daemon=True).start()


@functools.cache
def _worker(scratch: str) -> _Worker:
    with open(f"{scratch}/job", "rb") as file:
        remote.use_clients(pickle.load(file))
        job, folder, threads = pickle.load(file)
    return _Worker(job, folder, threads, np.memmap(f"{scratch}/progress", np.int64, "r+"))


def _write(scratch: str, group: int, receipt: Receipt) -> None:
    _worker(scratch).write(group, receipt)
