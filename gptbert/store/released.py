"""Fetching files of the Hugging Face layout, from a folder or from the hub."""

import re
from pathlib import Path
from typing import Any

from gptbert.errors import UsageError, require
from gptbert.store.files import NO_ROOM, READ_ONLY, PathLike, as_path


def locate(name: PathLike, patterns: list[str]) -> Path:
    """`name` itself if it is on disk; otherwise a folder holding the hub model's files that match `patterns`."""
    path = as_path(name)
    if path.exists():
        return path
    require(
        isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name),
        f"{name} does not exist; give a folder, or a hub name such as openai-community/gpt2.",
    )
    try:
        return _download(str(name), patterns)
    except Exception as error:  # the hub's client raises many unrelated types
        raise UsageError(f"{name} is not on disk, and {_cause_and_remedy(error)}.") from error


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    class PatientBar(utils.tqdm):
        """Shows only for a real download, and not for files that are already there."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=PatientBar))
    except errors.LocalEntryNotFoundError as error:
        if not (isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404):
            raise
        # A mirror may serve the main branch file by file, as transformers asks for it, but not by its commit.
        listed = [each.rfilename for each in hub.model_info(name).siblings or ()]
        wanted = utils.filter_repo_objects(listed, allow_patterns=patterns)
        folders = {Path(hub.hf_hub_download(name, file)).parents[file.count("/")] for file in wanted}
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
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no public model of that name; check the spelling, or sign in with `hf auth login`"
    if isinstance(error, OSError) and error.errno in NO_ROOM + READ_ONLY:
        return (
            f"it cannot be stored in {constants.HF_HUB_CACHE} ({error.strerror}); "
            "set HF_HUB_CACHE to a folder with room that you may write in"
        )
    return f"the hub did not serve it ({type(error.__cause__ or error).__name__}); check the network and the spelling"
