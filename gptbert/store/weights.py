"""Parameter trees on disk, as safetensors files, and checks of one tree against another."""

import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util
from jax.experimental import multihost_utils

from gptbert.errors import UsageError, require
from gptbert.store.files import is_remote

Params = dict[str, Any]

_FILE_BYTES = 2**30  # the most that is gathered on the host at once
_CHECKSUM = "gptbert.crc32"


def flatten(params: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")


def unflatten(flat: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(flat, sep="/")


def on_host(tree: Any) -> Any:
    """As NumPy arrays. Every host must ask for an array that several hold."""

    def whole(leaf: Any) -> np.ndarray:
        divided = isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True) if divided else leaf)

    return jax.tree.map(whole, tree)


def checksums(params: Params) -> dict[str, int]:
    return {name: zlib.crc32(np.ascontiguousarray(on_host(leaf)).data) for name, leaf in flatten(params).items()}


def weight_files(params: Params, folder: Path) -> Iterator[tuple[Path, bytes]]:
    """One at a time, so that no host holds a large model whole."""
    groups: list[dict[str, Any]] = [{}]
    for name, leaf in sorted(flatten(params).items()):
        if sum(held.nbytes for held in groups[-1].values()) >= _FILE_BYTES:
            groups.append({})
        groups[-1][name] = leaf
    for index, group in enumerate(groups):
        arrays = {name: np.array(on_host(leaf), order="C") for name, leaf in group.items()}
        yield _file(folder, index), safetensors.numpy.save(arrays, {_CHECKSUM: _checksum(arrays)})


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def load_weights(folder: Path, files: int, place: Callable[[Params], Params]) -> Params:
    """Each file's tensors are placed before the next file is read."""
    parts = (place(read_tensors(_file(folder, index))) for index in range(files))
    return unflatten({name: leaf for part in parts for name, leaf in part.items()})


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Refuses a file whose tensors do not match the checksum in its header, if it has one."""
    try:
        content = path.read_bytes() if is_remote(path) else None
        arrays = safetensors.numpy.load_file(path) if content is None else safetensors.numpy.load(content)
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:  # or a type NumPy lacks
        raise UsageError(f"Cannot read the weights in {path} ({error}); restore the file from a copy.") from error
    stored = (header.get("__metadata__") or {}).get(_CHECKSUM)
    require(
        stored is None or stored == _checksum(arrays),
        f"The weights in {path} are damaged: they do not match their checksum. Restore the file from a copy.",
    )
    return arrays


def _file(folder: Path, index: int) -> Path:
    return folder / f"weights-{index:05d}.safetensors"


def check_shapes(found: Params, expected: Params, source: str) -> None:
    """Refuses missing, extra and reshaped tensors, by name."""
    have, want = ({name: tuple(leaf.shape) for name, leaf in flatten(tree).items()} for tree in (found, expected))
    faults = [f"{name} is missing" for name in want if name not in have]
    faults += [f"{name} is not expected" for name in have if name not in want]
    faults += [f"{name} is {have[name]}, not {shape}" for name, shape in want.items() if have.get(name, shape) != shape]
    more = f" and {len(faults) - 8} more" if len(faults) > 8 else ""
    require(not faults, f"The weights of {source} do not fit the configuration: {'; '.join(faults[:8])}{more}.")
