"""Working ahead on other threads."""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def map_ahead(function: Callable[[A], B], items: Iterable[A], threads: int) -> Generator[B, None, None]:
    """`map`, in order, with a bounded number of results waiting."""
    with ThreadPoolExecutor(threads) as pool:
        waiting: collections.deque[Future[B]] = collections.deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def one_ahead(items: Iterable[A]) -> Iterator[A]:
    """Hands over each item once the next is made. If making one starts work on a device, the device never waits."""
    waiting: list[A] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting
