"""A released model's tensors, under PyTorch's names, from whichever files it has."""

from pathlib import Path
from typing import Any

import flax.serialization
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from gptbert.errors import UsageError, require
from gptbert.hub.trust import allows_pickles
from gptbert.store.files import PathLike, read_json
from gptbert.store.released import more_files
from gptbert.store.weights import read_tensors

_SAFETENSORS = ["model.safetensors*", "model-*.safetensors"]


def read_weights(folder: Path, name: PathLike) -> dict[str, np.ndarray]:
    """Each format is fetched only if those before it are missing, since many models have all."""
    formats = [("model.safetensors", read_tensors, _SAFETENSORS), ("flax_model.msgpack", _read_flax, ["flax_model*"])]
    formats += [("pytorch_model.bin", read_pickle, ["pytorch_model*"])] * allows_pickles()
    for file, read, patterns in formats:
        more_files(folder, name, patterns)
        if files := _shards(folder / file):
            tensors = {key: tensor for each in files for key, tensor in read(each).items()}
            rounded = [key for key, tensor in tensors.items() if key.endswith("weight") and tensor.dtype.itemsize < 2]
            require(not rounded, f"{name} is quantised ({rounded[:1]}); give weights of 16 or 32 bits.")
            return tensors
    require(not allows_pickles(), f"{name} has no model.safetensors, flax_model.msgpack or pytorch_model.bin.")
    raise UsageError(
        f"{name} has no model.safetensors or flax_model.msgpack. A pickle such as pytorch_model.bin can run code, "
        "so it is never opened by default. With --allow-pickle (in Python, GPTBERT_ALLOW_PICKLE=1 in the environment) "
        "PyTorch reads only its tensors. Or convert it with transformers' from_pretrained and save_pretrained."
    )


def _shards(whole: Path) -> list[Path]:
    index = whole.with_name(f"{whole.name}.index.json")
    if whole.exists() or not index.exists():
        return [whole] * whole.exists()
    content = read_json(index)
    shards = content.get("weight_map") if isinstance(content, dict) else None
    require(isinstance(shards, dict), f"{index} has no weight_map; restore it from a copy.")
    files = sorted(set(map(str, shards.values())))  # type: ignore[union-attr]
    require(all(Path(file).name == file for file in files), f"{index} names a file outside its folder.")
    return [whole.parent / file for file in files]


def _read_flax(path: Path) -> dict[str, np.ndarray]:
    """Under PyTorch's names, and in its layout."""
    try:
        tree: Any = flax.serialization.msgpack_restore(path.read_bytes())
        flat = {key: np.asarray(leaf) for key, leaf in traverse_util.flatten_dict(tree.get("params", tree)).items()}
    except Exception as error:  # msgpack and Flax raise many unrelated types
        raise UsageError(f"Cannot read the weights in {path} ({error}); restore the file from a copy.") from error
    return {
        ".".join([*module, "bias" if leaf == "bias" else "weight"]): tensor.T if leaf == "kernel" else tensor
        for (*module, leaf), tensor in flat.items()
    }


def read_pickle(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"Reading {path} needs PyTorch; run `pip install torch`.") from error
    require(  # before that version a file could run code in spite of weights_only
        torch.__version__ >= "2.6", f"Reading {path} safely needs PyTorch 2.6 or later; run `pip install -U torch`."
    )
    try:
        with path.open("rb") as file:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        return {
            name: tensor.detach().float().numpy().astype(jnp.bfloat16)  # PyTorch gives NumPy no bfloat16
            if tensor.dtype == torch.bfloat16
            else tensor.detach().numpy()
            for name, tensor in tensors.items()
        }
    except Exception as error:  # PyTorch's own message advises turning weights_only off
        raise UsageError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__}); get another copy."
        ) from error
