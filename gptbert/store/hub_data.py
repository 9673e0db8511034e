"""Data sets on the Hugging Face Hub: the commit that a name stands for, and requests that outlast a rate limit."""

import re
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from gptbert.console import note
from gptbert.errors import UsageError

T = TypeVar("T")

_URL = re.compile(
    r"hf://datasets/(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?P<path>/.*)?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WAITS = (1, 4, 15, 60, 120, 180)  # seconds. The Hub counts requests over five minutes.

_scopes: list[dict[str, str]] = []


def is_on_hub(path: object) -> bool:
    return str(path).startswith("hf://")


@contextmanager
def pinning(commits: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Inside, each data set stays at one commit: the given one, or else the one that it has when it is first used."""
    _scopes.append(_scopes[-1] if _scopes else {})
    _scopes[-1].update(commits)
    try:
        yield _scopes[-1]
    finally:
        _scopes.pop()


def pinned(url: str) -> str:
    """The same address, with a commit in place of a branch or a tag."""
    if not (parts := _URL.fullmatch(url)):
        raise UsageError(f"{url} names no data set; give hf://datasets/OWNER/NAME/FILES, where FILES may be a glob.")
    name, revision, commits = parts["name"], parts["revision"], _scopes[-1] if _scopes else {}
    if not (revision and _COMMIT.fullmatch(revision)):
        key = f"{name}@{revision}" if revision else name
        revision = commits[key] = commits.get(key) or _commit_of(name, revision and urllib.parse.unquote(revision))
    return f"hf://datasets/{name}@{revision}{parts['path'] or ''}"


def without_commit(path: object) -> str:
    """A commit that leaves a file as it was must not look like a change to it."""
    parts = is_on_hub(path) and _URL.fullmatch(str(path))
    return f"hf://datasets/{parts['name']}{parts['path'] or ''}" if parts else str(path)


def _commit_of(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi, errors

    try:
        found = patiently(lambda: HfApi().dataset_info(name, revision=revision, expand=["sha"]), _WAITS[:3])
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"The data set {name} has no branch, tag or commit {revision}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"The Hub has no data set {name} that you may read; check the spelling, or sign in with `hf auth login`."
        ) from error
    return str(found.sha)


def patiently(request: Callable[[], T], waits_without_answer: tuple[int, ...] = _WAITS) -> T:
    """The Hub's own client repeats only some of its requests, and for less time than a rate limit lasts."""
    from huggingface_hub import errors

    tries = 0
    while True:
        try:
            return request()
        except errors.GatedRepoError as error:
            raise UsageError(
                "The Hub serves this data set only to approved users; ask for access on its page, and sign in with "
                "`hf auth login`."
            ) from error
        except errors.OfflineModeIsEnabled as error:
            raise UsageError("HF_HUB_OFFLINE forbids reading a data set from the Hub; set it to 0.") from error
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            dropped = status is None and type(error).__module__.startswith("httpx")
            if not (dropped or status in (408, 429, 500, 502, 503, 504)):
                raise
            cause = f"status {status}" if status else type(error).__name__
            if tries >= len(waits := waits_without_answer if dropped else _WAITS):
                raise ConnectionError(
                    f"The Hub does not answer ({cause}); check the network, and run the same command again."
                ) from error
        note(f"The Hub did not answer ({cause}); asking again in {waits[tries]} s.")
        time.sleep(waits[tries])
        tries += 1
