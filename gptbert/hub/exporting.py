"""Writing a model in the Hugging Face layout."""

import dataclasses
import json
from contextlib import ExitStack
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from gptbert.console import note
from gptbert.devices import hosts
from gptbert.errors import require
from gptbert.hub.card import model_card
from gptbert.hub.configs import has_other_output_layer, read_config, write_config
from gptbert.hub.families import FAMILIES
from gptbert.hub.family import Family, Options
from gptbert.hub.heads import pretraining_ending, write_task
from gptbert.hub.run_records import RunRecord
from gptbert.hub.tensors import Naming
from gptbert.hub.vocabularies import declared_length, padding_id, tokenizer_files
from gptbert.nn.config import Config
from gptbert.nn.network import parameter_shapes
from gptbert.store.files import PathLike, as_folder, is_partial, remove_partial_files, require_writable, whole_file
from gptbert.store.weights import Params, flatten, on_host, unflatten
from gptbert.tasks.parts import ModelParts, require_task_layers, without_spare_rows, without_task
from gptbert.tasks.supervised.tag import Tag

DTYPES = ("float32", "bfloat16", "float16")


def export_model(
    model: ModelParts, folder: PathLike, head: bool, dtype: str | None, run: RunRecord | None = None
) -> None:
    """`run` is the run that trained these weights. It gives the model card its recipe, data and scores."""
    path, dtype, tokenizer = as_folder(folder), dtype or model.stored_as, model.tokenizer
    require(dtype in DTYPES, f"dtype is {dtype!r}; it must be one of {', '.join(DTYPES)}.")
    hosts.by_leader(require_writable, path)
    if head:
        require_task_layers(
            model, " On the command line, use --code FILE. Or leave the head out (--no-head, or head=False)."
        )
    model = without_spare_rows(dataclasses.replace(model, params=on_host(_exported_params(model, head))))
    config, tuned = model.config, "head" in model.params
    written = write_config(config)
    require(
        written.get("pad_token_id", tokenizer.specials.get("pad")) == tokenizer.specials.get("pad"),
        "RoBERTa's positions begin after its padding id, and this model's do not; use Model.save instead.",
    )
    family, theirs = FAMILIES[written["model_type"]], read_config(written, "The model")
    model = dataclasses.replace(model, params=_with_biases(model.params, config) if theirs.bias else model.params)
    ending, of_head, params = (
        write_task(model, family, theirs) if tuned else (pretraining_ending(model, family), {}, model.params)
    )
    if _shifts_masks(config):  # untied, so that no class finds an output layer in the embeddings
        ending, written["tie_word_embeddings"] = ending if tuned else "Model", False
    tensors, left_out = Naming(family, ending, config.heads).write(params, config.tied_output)
    if left_out:
        note(f"The class in transformers has no {' and '.join(left_out)} layers, so they are left out.")
    written |= {"architectures": [family.name + ending], "dtype": dtype, **_token_ids(model, family), **of_head}
    # So that more pretraining on the same corpus reads on, and evaluation keeps to the trained positions.
    history = {"corpus_positions": dict(model.corpus_positions), "trained_length": model.trained_length}
    if known := {name: value for name, value in history.items() if value}:
        written["gptbert"] = written.get("gptbert", {}) | known
    stored = {name: np.ascontiguousarray(tensor, jnp.dtype(dtype)) for name, tensor in tensors.items()}
    require(all(np.isfinite(each).all() for each in stored.values()), f"Some weights are not finite in {dtype}.")
    length = model.seq_len if of_head and model.seq_len else declared_length(tokenizer, config.context)
    tags_words = bool(of_head) and isinstance(model.task, Tag) and model.task.unit != "character"
    files = tokenizer_files(tokenizer, config, length, tags_words, bool(of_head))
    files["model.safetensors"] = safetensors.numpy.save(stored, {"format": "pt"})
    files |= model.sentence_files
    files["README.md"] = model_card(model, written["architectures"][0], dtype, run)
    hosts.by_leader(_write, path, {"config.json": json.dumps(written, indent=1).encode()} | files)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Files get their final names only after all are written, and config.json last, so a partial export never loads.

    Files from an interrupted export of the same model are written again. No other file is ever replaced.
    """
    require(_is_left_by_export(folder, "", files), f"{folder} is not empty; give an empty or a new folder.")
    for each in {(folder / name).parent for name in files}:
        remove_partial_files(each)
    with ExitStack() as unnamed:
        for name, content in files.items():
            file = unnamed.enter_context(whole_file(folder / name))
            file.write(content)
            file.flush()


def _is_left_by_export(path: Path, name: str, files: dict[str, bytes]) -> bool:
    if not path.is_file():
        is_ours = any(each.startswith(name) for each in files)
        return is_ours and all(
            _is_left_by_export(each, f"{name}/{each.name}".lstrip("/"), files) for each in path.glob("[!.]*")
        )
    return is_partial(path) or (name in files.keys() - {"config.json"} and path.read_bytes() == files[name])


def _token_ids(model: ModelParts, family: Family) -> Options:
    specials, usage = model.tokenizer.specials, model.tokenizer.usage
    end = specials.get("end")
    start = end if usage.bos is None else usage.bos
    return {
        "pad_token_id": padding_id(model.tokenizer, model.config, "head" in model.params),
        "eos_token_id": [each for each in (end, *usage.stops) if each is not None] if usage.stops else end,
        "bos_token_id": specials.get("cls") if model.config.family == "bert" else start,
    } | {option: specials.get(role, end) for option, role in family.token_ids.items()}


def _shifts_masks(config: Config) -> bool:
    return config.masks_from_previous and config.attention == "bidirectional"


def _exported_params(model: ModelParts, head: bool) -> Params:
    """After fine-tuning, the pretraining heads no longer match the backbone."""
    tuned = head and "head" in model.params
    require(
        tuned or not head or not _shifts_masks(model.config),
        "This model predicts a mask from the position before it, and transformers' masked LMs would read the mask's "
        "own. Leave the head out (--no-head, or head=False) to export the backbone, or export it after fine-tuning.",
    )
    dropped = {"lm", "order"} if tuned else {"head", *["transform", "lm", "order"] * _shifts_masks(model.config)}
    dropped |= model.params.keys() - without_task(model.params).keys() - {"head"}  # auxiliary models
    if has_other_output_layer(model.config) and "lm" in model.params.keys() - dropped:
        note("transformers' RoBERTa has no language-model head with ReLU, so that head is left out.")
        dropped.add("lm")
    return {part: tree for part, tree in model.params.items() if part not in dropped}


def _with_biases(params: Params, config: Config) -> Params:
    """Missing biases are written as zeros."""
    biased = parameter_shapes(dataclasses.replace(config, bias=True))
    wanted = flatten({part: tree for part, tree in biased.items() if part in params})
    zeros = {name: np.zeros(leaf.shape, np.float32) for name, leaf in wanted.items() if name.endswith("/bias")}
    return unflatten(zeros | flatten(params))
