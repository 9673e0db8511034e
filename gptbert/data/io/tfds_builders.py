"""Finding the prepared copy of a TFDS data set; or preparing one, if it is small and all that it needs is here."""

import ast
import importlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from etils import epath

from gptbert.console import note, note_once
from gptbert.errors import require

_LARGE = 2 * 10**9  # bytes, downloaded and prepared
# TFDS knows the builders in these packages only once they are imported.
_OLDER_BUILDERS = ("text", "summarization", "translate", "question_answering", "text_simplification", "structured")
_PIP_NAMES = {"bs4": "beautifulsoup4"}


def prepared_builder(tfds: Any, name: str) -> Any:
    """`name` is TFDS's own: `c4/en:3.0.1`."""
    parsed, options = tfds.core.naming.parse_builder_name_kwargs(name)
    kind = _builder_class(tfds, str(parsed))
    config = options.get("config") or getattr(kind and kind.default_builder_config, "name", "")
    if builder := _prepared_copy(tfds, name, kind, config, "version" in options):
        return builder
    root = epath.Path(tfds.core.constants.DATA_DIR).expanduser()
    versions = sorted(path.parent.name for path in (root / str(parsed) / config).glob("*/dataset_info.json"))
    with suppress(AssertionError):  # TFDS's answer to a version that the builder does not know
        # Before TFDS 4 a copy did not describe its features. It then needs its builder, as it does for arguments.
        if kind and versions and (builder := tfds.builder(name)).data_path.exists():
            return builder
    absent = f"{name} is not prepared in {root}"
    absent += f" (the versions there are {', '.join(versions)})" * bool(versions)
    elsewhere = "set TFDS_DATA_DIR to the folder or bucket of a prepared copy"
    require(kind, f"{absent}, and TFDS has no builder of that name; check the spelling, or {elsewhere}.")
    large = (
        f"{absent}, and is too large to build unasked. Build it with `tfds build {shlex.quote(name.split(':')[0])}`, "
        f"which needs TensorFlow and perhaps Apache Beam, or {elsewhere}."
    )
    require(not issubclass(kind, tfds.core.BeamBasedBuilder) or not _is_tfds_own(kind), large)
    builder = tfds.builder(name)
    require(_expected_bytes(builder) <= _LARGE, large)
    needed = " ".join(_missing_packages(tfds, builder))
    require(not needed, f"{absent}, and preparing it needs more packages. Run `pip install {needed}`, or {elsewhere}.")
    manual = epath.Path(builder.data_dir_root) / "downloads" / "manual"
    instructions = " ".join((kind.MANUAL_DOWNLOAD_INSTRUCTIONS or "").split())
    require(
        not instructions or (manual.exists() and any(manual.iterdir())),
        f"{absent}, and TFDS cannot download it. Put its files in {manual}, or {elsewhere}. TFDS says: {instructions}",
    )
    note(f"Preparing {builder.info.full_name} in {builder.data_dir_root}.")
    with _unpacking_without_tensorflow():
        builder.download_and_prepare(file_format="array_record")
    return builder


def _builder_class(tfds: Any, name: str) -> Any:
    for package in ("core", *_OLDER_BUILDERS):
        importlib.import_module(f"tensorflow_datasets.{package}")
        with suppress(tfds.core.registered.DatasetNotFoundError):
            return tfds.core.registered.imported_builder_cls(name)
    return None


def _is_tfds_own(kind: type) -> bool:
    return kind.__module__.startswith("tensorflow_datasets.")


def _prepared_copy(tfds: Any, name: str, kind: Any, config: str, has_version: bool) -> Any:
    """It is read from its own description, so neither its builder nor what that imports is needed.

    Without a version, the builder's current one is preferred. A user who raises the version of their own builder
    wants it built, but TFDS raises its versions under copies that took days to prepare.
    """

    def from_files(**version: str) -> Any:
        missing = tfds.core.registered.DatasetNotFoundError
        with suppress(missing), tfds.core.utils.error_utils.reraise_with_context(missing):
            return tfds.core.read_only_builder.builder_from_files(name, **version)
        return None

    if kind is None or has_version:
        return from_files()
    current = str(getattr(kind.builder_configs.get(config), "version", None) or kind.VERSION)
    if (builder := from_files(version=current)) or not _is_tfds_own(kind):
        return builder
    if builder := from_files():
        note_once(f"Reading {builder.info.full_name}, which is prepared. TFDS's current version of it is {current}.")
    return builder


def _missing_packages(tfds: Any, builder: Any) -> list[str]:
    """TFDS imports them only as it reaches them, after the download, so they are looked for in the builder's code."""
    modules = {base.__module__ for base in type(builder).__mro__ if _is_tfds_own(base)}
    code = [
        ast.parse(inspect.getsource(sys.modules[name])) for name in modules if not name.endswith(".dataset_builder")
    ]
    used = {ast.unparse(node) for tree in code for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    packages = {match[1] for name in used if (match := re.search(r"\blazy_imports\.([a-z0-9]+)$", name))}
    tensors = tfds.core.utils.flatten_nest_dict(builder.info.features.get_serialized_info()).values()
    if any(name.startswith("tf.io.") for name in used) or any(each.sequence_rank > 1 for each in tensors):
        packages.add("tensorflow")  # to read files, or to write lists of lists
    packages |= {"lxml"} if "bs4" in packages else set()
    return sorted(_PIP_NAMES.get(name, name) for name in packages if not importlib.util.find_spec(name))


def _expected_bytes(builder: Any) -> int:
    """TFDS fetches the sizes if it can. Otherwise its list of downloads gives an estimate."""
    listed = sum(each.size for each in (builder.url_infos or {}).values())
    return int(builder.info.download_size) + int(builder.info.dataset_size) or 3 * listed


@contextmanager
def _unpacking_without_tensorflow() -> Iterator[None]:
    """TFDS unpacks archives through TensorFlow, of which it needs only the opening of binary files."""
    extractor = importlib.import_module("tensorflow_datasets.core.download.extractor")
    files = SimpleNamespace(GFile=lambda path, mode: epath.Path(path).open(mode))
    usual = vars(extractor).get("tf")
    vars(extractor)["tf"] = SimpleNamespace(
        io=SimpleNamespace(gfile=files), compat=SimpleNamespace(as_text=os.fsdecode)
    )
    try:
        yield
    finally:
        vars(extractor)["tf"] = usual
