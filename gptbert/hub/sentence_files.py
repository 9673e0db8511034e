"""The files in which sentence-transformers describes how it pools hidden states into one embedding."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gptbert.console import note
from gptbert.errors import UsageError
from gptbert.hub.trust import allows_pickles
from gptbert.hub.weight_files import read_pickle
from gptbert.store.files import PathLike, as_described, read_json
from gptbert.store.released import locate

_READING = "sentence_bert_config.json"
_FILES = ["modules.json", _READING, "config_sentence_transformers.json"]
_MODULE_FILES = ["[1-9]*_*/config.json", "[1-9]*_*/model.safetensors"]
_PICKLES = "[1-9]*_*/pytorch_model.bin"


def read_sentence_files(name: PathLike, context: int) -> dict[str, bytes]:
    """By their relative paths. They are parsed only when used, so that they never prevent a model from loading."""
    try:
        folder = locate(name, ["config.json", *_FILES, *_MODULE_FILES, *[_PICKLES] * allows_pickles()])
    except UsageError as error:  # offline, with only the model's other files in the cache
        note(f"The modules of sentence-transformers are left out. {error}")
        return {}
    if not (folder / "modules.json").exists():
        return {}
    paths = [path for pattern in (*_FILES, *_MODULE_FILES) for path in folder.glob(pattern)]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    for pickle in folder.glob(_PICKLES) if allows_pickles() else ():
        if (place := f"{pickle.parent.name}/model.safetensors") not in files:
            tensors = {key: np.ascontiguousarray(each) for key, each in read_pickle(pickle).items()}
            files[place] = safetensors.numpy.save(tensors)
    return files | {_READING: _with_length(folder, context)}


def _with_length(folder: Path, context: int) -> bytes:
    """Newer releases store the maximum sequence length with the tokenizer, whose options gptbert does not keep."""
    paths = folder / _READING, folder / "tokenizer_config.json"
    found: list[Any] = [read_json(path) if path.exists() else {} for path in paths]
    reading, options = found
    with as_described(folder / _READING):
        length = reading.get("max_seq_length") or options.get("model_max_length") or context
        return json.dumps(reading | {"max_seq_length": int(min(length, context))}, indent=1).encode()
