"""Fetching files of the Hugging Face layout, from a folder or from the hub."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from gptbert.errors import UsageError, require
from gptbert.store.files import NO_ROOM, READ_ONLY, PathLike, as_path

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?")


class Source(NamedTuple):
    """Where on the hub a model's files came from."""

    name: str
    commit: str


def at_revision(name: PathLike, revision: str | None) -> PathLike:
    """A hub name with a branch, tag or commit is written NAME@REVISION."""
    if revision is None:
        return name
    require(not as_path(name).exists(), f"{name} is a folder, and only a model on the hub has revisions; leave it out.")
    require("@" not in str(name), f"{name} already names a revision; leave revision out.")
    return f"{name}@{revision}"


def source_of(name: PathLike, folder: Path) -> Source | None:
    """`folder` is where `locate` found it. The hub's cache names such a folder after its commit."""
    return None if as_path(name).exists() else Source(str(name).partition("@")[0], folder.name)


def more_files(folder: Path, name: PathLike, patterns: list[str]) -> None:
    """Adds files to the folder that `locate` gave, which must all be of one commit."""
    require(locate(name, ["config.json", *patterns]) == folder, f"{name} changed while it was fetched; load it again.")


def locate(name: PathLike, patterns: list[str]) -> Path:
    """`name` itself if it is on disk; otherwise a folder holding the hub model's files that match `patterns`."""
    path = as_path(name)
    if path.exists():
        return path
    require(
        isinstance(name, str) and _HUB_NAME.fullmatch(name),
        f"{name} does not exist; give a folder, or a hub name such as openai-community/gpt2.",
    )
    try:
        repository, _, revision = str(name).partition("@")
        return _download(repository, revision or None, patterns)
    except Exception as error:  # the hub's client raises many unrelated types
        raise UsageError(f"{name} is not on disk, and {_cause_and_remedy(error)}.") from error


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    class PatientBar(utils.tqdm):
        """Shows only for a real download, and not for files that are already there."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=PatientBar))
    except errors.LocalEntryNotFoundError as error:
        if not (isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404):
            raise
        # A mirror may serve the main branch file by file, as transformers asks for it, but not by its commit.
        listed = [each.rfilename for each in hub.model_info(name, revision=revision).siblings or ()]
        wanted = utils.filter_repo_objects(listed, allow_patterns=patterns)
        folders = {Path(hub.hf_hub_download(name, file, revision=revision)).parents[file.count("/")] for file in wanted}
        if len(folders) != 1:  # no file, or files of two commits
            raise
        return folders.pop()


def _cause_and_remedy(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return (
            f"HF_HUB_OFFLINE forbids fetching what the cache in {constants.HF_HUB_CACHE} lacks of it; "
            "run once with HF_HUB_OFFLINE=0, or give a folder"
        )
    if isinstance(error, errors.GatedRepoError):
        return "the hub serves it only to approved users; ask for access on its page, and sign in with `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "that model has no such branch, tag or commit; check the spelling"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no public model of that name; check the spelling, or sign in with `hf auth login`"
    if isinstance(error, OSError) and error.errno in NO_ROOM + READ_ONLY:
        return (
            f"it cannot be stored in {constants.HF_HUB_CACHE} ({error.strerror}); "
            "set HF_HUB_CACHE to a folder with room that you may write in"
        )
    return f"the hub did not serve it ({type(error.__cause__ or error).__name__}); check the network and the spelling"
