"""What a user has allowed when a released model is loaded: pickle files, and unknown options to ignore."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_pickles = ContextVar("pickles", default=False)
_options: ContextVar[tuple[str, ...]] = ContextVar("options", default=())


@contextmanager
def trusting(pickles: bool, options: Collection[str]) -> Iterator[None]:
    before = _pickles.set(pickles), _options.set(tuple(options))
    try:
        yield
    finally:
        _pickles.reset(before[0])
        _options.reset(before[1])


def allows_pickles() -> bool:
    return _pickles.get() or os.environ.get("GPTBERT_ALLOW_PICKLE") == "1"


def ignored_options() -> tuple[str, ...]:
    return _options.get()
