"""The files in which sentence-transformers describes how it pools hidden states into one embedding."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gptbert.errors import require
from gptbert.hub.trust import allows_pickles
from gptbert.hub.weight_files import read_pickle
from gptbert.store.files import PathLike, as_described, as_path, parse_json
from gptbert.store.released import more_files

_READING, _GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
_FILES = ["modules.json", _READING, _GENERAL]
_MODULE_FILES = ["[1-9]*_*/config.json", "[1-9]*_*/model.safetensors"]
_PICKLES = "[1-9]*_*/pytorch_model.bin"


def read_sentence_files(folder: Path, name: PathLike, length: int) -> dict[str, bytes]:
    """By their relative paths. `length` is the tokenizer's, where newer releases store the maximum length."""
    more_files(folder, name, [*_FILES, *_MODULE_FILES, *[_PICKLES] * allows_pickles()])
    if not (folder / "modules.json").exists():
        return {}
    paths = [path for pattern in (*_FILES, *_MODULE_FILES) for path in folder.glob(pattern)]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    for pickle in folder.glob(_PICKLES) if allows_pickles() else ():
        if (place := f"{pickle.parent.name}/model.safetensors") not in files:
            tensors = {key: np.ascontiguousarray(each) for key, each in read_pickle(pickle).items()}
            files[place] = safetensors.numpy.save(tensors)
    with as_described(folder / _READING):
        reading = parse_json(files.get(_READING, "{}"))
        reading["max_seq_length"] = int(reading.get("max_seq_length") or length)
    return files | {_READING: json.dumps(reading, indent=1).encode()}


def cross_encoder_options(files: dict[str, bytes], name: PathLike) -> dict[str, Any]:
    """Empty unless the files describe a cross-encoder, which has a head and no pooling of its own."""
    with as_described(as_path(name) / _GENERAL):
        general = parse_json(files.get(_GENERAL, "{}"))
        if general.get("model_type") != "CrossEncoder":
            return {}
        require(
            len(parse_json(files["modules.json"])) == 1 and not general.get("default_prompt_name"),
            f"{name} is a cross-encoder with a default prompt or further modules, which gptbert does not compute. "
            "To load its Transformer alone, remove modules.json from a copy.",
        )
    return general
