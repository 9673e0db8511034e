"""Opening a model in the Hugging Face layout."""

from pathlib import Path

from gptbert.console import note
from gptbert.errors import UsageError, require
from gptbert.hub.layouts import read_config, read_params
from gptbert.store.files import read_json
from gptbert.store.weights import read_tensors
from gptbert.tasks.parts import ModelParts
from gptbert.text.loading import TOKENIZER_FILES, load_tokenizer

MODEL_FILES = ["config.json", "model.safetensors", *TOKENIZER_FILES]


def import_model(folder: Path, name: str) -> ModelParts:
    require((folder / "config.json").exists(), f"{name} is not a run, a saved model or a folder with a config.json.")
    try:
        config = read_config(read_json(folder / "config.json"), name)
    except KeyError as error:
        raise UsageError(f"The config.json of {name} lacks {error}; add it.") from error
    require(
        (folder / "model.safetensors").exists(),
        f"{name} has no model.safetensors, and pickles are never opened; convert it with save_pretrained.",
    )
    params, unused = read_params(read_tensors(folder / "model.safetensors"), config)
    if unused:
        note(f"These tensors of {name} are not used: {', '.join(sorted(unused))}.")
    return ModelParts(config, params, load_tokenizer(folder))
