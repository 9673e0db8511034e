"""Opening a model in the Hugging Face layout."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import numpy as np
from flax import traverse_util

from gptbert.console import note
from gptbert.errors import UsageError, require
from gptbert.hub.configs import read_config
from gptbert.hub.heads import PARTS, read_ending, read_task
from gptbert.hub.tensors import Naming
from gptbert.nn.config import Config
from gptbert.nn.network import parameter_shapes
from gptbert.store.files import PathLike, read_json
from gptbert.store.released import locate
from gptbert.store.weights import Params, read_tensors
from gptbert.tasks.parts import ModelParts
from gptbert.tasks.supervised.span import Span
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.text.loading import TOKENIZER_FILES, load_tokenizer

MODEL_FILES = ["config.json", "model.safetensors*", "model-*.safetensors", *TOKENIZER_FILES]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "flax_model.msgpack", "flax_model.msgpack.index.json"]


def import_model(folder: Path, name: PathLike, ignore: Collection[str] = ()) -> ModelParts:
    require((folder / "config.json").exists(), f"{name} is not a run, a saved model or a folder with a config.json.")
    source = read_json(folder / "config.json")
    require(isinstance(source, dict), f"The config.json of {name} is not a JSON object; restore it from a copy.")
    config, ending = read_config(source, str(name), ignore), read_ending(source, str(name))
    if not any((folder / file).exists() for file in _WEIGHTS):
        folder = locate(name, [*MODEL_FILES, "flax_model*"])  # fetched only now, since many models have both
    tensors, task = _read_weights(folder, str(name)), read_task(source, ending, str(name))
    config, params = read_params(tensors, config, Naming(source["model_type"], ending), PARTS[ending], task, str(name))
    types = {str(tensor.dtype) for name, tensor in tensors.items() if name.endswith("weight")}
    seq_len = source.get("gptbert", {}).get("seq_len") or (min(config.context, 384) if isinstance(task, Span) else None)
    return ModelParts(
        config, params, load_tokenizer(folder), task, seq_len, types.pop() if len(types) == 1 else "float32"
    )


def read_params(
    tensors: dict[str, np.ndarray],
    config: Config,
    naming: Naming,
    parts: set[str],
    task: TaskWithHead | None,
    name: str,
) -> tuple[Config, Params]:
    """An output table that differs from the embeddings is untied, whatever the configuration said."""
    tensors, table, embeddings = (
        dict(tensors),
        naming.find(tensors, "lm/table"),
        naming.find(tensors, "tokens/embedding"),
    )
    if config.tied_output and table and embeddings:
        if np.array_equal(tensors[table], tensors[embeddings]):
            del tensors[table]
        else:
            config = dataclasses.replace(config, tied_output=False)
    elif config.tied_output and table:  # of two tied tensors, a file may hold either
        tensors[naming.place("tokens/embedding").names[0]] = tensors.pop(table)  # type: ignore[union-attr]
    shapes = dict(parameter_shapes(config))
    if task:
        sizes = {"kernel": (config.width, task.width), "bias": (task.width,)}
        shapes["head"] = {"linear": {leaf: jax.ShapeDtypeStruct(size, np.float32) for leaf, size in sizes.items()}}
    params, unused = naming.read(tensors, shapes, {"tokens", "backbone", *parts}, name)
    if unused:
        note(f"These tensors of {name} are not used: {', '.join(unused)}.")
    return config, params


def _read_weights(folder: Path, name: str) -> dict[str, np.ndarray]:
    path = next((folder / file for file in _WEIGHTS if (folder / file).exists()), None)
    if path is None:
        raise UsageError(
            f"{name} has no model.safetensors or flax_model.msgpack. A pickle such as pytorch_model.bin can run code, "
            "so it is never opened. If you trust it, convert it with transformers: "
            "AutoModelForPreTraining.from_pretrained(OLD).save_pretrained(NEW), with the class for its head, "
            "and the same with AutoTokenizer."
        )
    files = [path.name]
    if path.suffix == ".json":
        index = read_json(path)
        shards = index.get("weight_map") if isinstance(index, dict) else None
        require(isinstance(shards, dict), f"{path} has no weight_map; restore it from a copy.")
        files = sorted(set(map(str, shards.values())))  # type: ignore[union-attr]
        require(all(Path(file).name == file for file in files), f"{path} names a file outside its folder.")
    read = read_tensors if path.name.startswith("model") else _read_flax
    tensors = {key: tensor for file in files for key, tensor in read(folder / file).items()}
    rounded = [key for key, tensor in tensors.items() if key.endswith("weight") and tensor.dtype.itemsize < 2]
    require(not rounded, f"{name} is quantised ({rounded[:1]}); give weights of 16 or 32 bits.")
    return tensors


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
