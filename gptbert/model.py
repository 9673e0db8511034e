"""The public `Model`, and how one is saved and loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from gptbert.console import note
from gptbert.devices.compilation import use_compilation_cache
from gptbert.errors import require
from gptbert.hub.importing import MODEL_FILES, import_model
from gptbert.inference import filling, generating, predicting
from gptbert.nn.config import Config
from gptbert.nn.network import parameter_shapes
from gptbert.store.files import PathLike, as_folder, read_versioned, write_versioned
from gptbert.store.records import describe, differences
from gptbert.store.released import locate
from gptbert.store.weights import check_shapes, load_weights, save_weights
from gptbert.tasks.classify import Classify
from gptbert.tasks.parts import ModelParts
from gptbert.tasks.protocol import Task
from gptbert.text.tokenizer import read_saved_tokenizer

_DESCRIPTION = "model.json"
_TASKS = {describe(task)["code"]: task for task in (Classify,)}


class Model(ModelParts):
    """A configuration, its parameters and its tokenizer; after fine-tuning, its task too."""

    def generate(
        self, prompts: Sequence[str], max_new_tokens: int = 32, temperature: float = 1.0, seed: int = 0
    ) -> list[str]:
        """Each prompt's continuation, up to an end token. Temperature 0 is greedy."""
        return generating.generate(self, _listed(prompts), max_new_tokens, temperature, seed)

    def fill_mask(self, texts: Sequence[str], top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """For each text and each `[MASK]` in it, the likeliest tokens with their probabilities."""
        return filling.fill_mask(self, _listed(texts), top_k)

    def predict(self, texts: Sequence[str | Sequence[str]], batch_size: int = 32) -> list[Any]:
        """The fine-tuned task's prediction for each text or pair."""
        return predicting.predict(self, _listed(texts), batch_size)

    def logits(self, ids: Sequence[Sequence[int]] | np.ndarray) -> jax.Array:
        """Of shape [rows, positions, vocabulary], for rows of equal length, in full precision."""
        ids_BT = self.tokenizer.checked(np.asarray(ids))
        require(ids_BT.ndim == 2, "Give ids as rows of equal length.")
        self.require_output_layer()
        return self.network().run(self.params, lambda network: network.logits(network(ids_BT)))

    def add_tokens(self, tokens: Sequence[str], seed: int = 0) -> Self:
        """A copy in which each of `tokens` is one token. Continue training it to give them a meaning."""
        return self.with_vocabulary(self.tokenizer.with_tokens(tokens), seed)

    def save(self, folder: PathLike) -> None:
        path = as_folder(folder)
        require(
            (path / _DESCRIPTION).exists() or not any(path.glob("[!.]*")),
            f"{folder} holds something other than a model; give an empty or a new folder.",
        )
        save_description(self, path)  # until the weights are whole, the folder says that it has none
        save_description(self, path, save_weights(self.params, path))


def _listed(texts: Any) -> list[Any]:
    require(not isinstance(texts, str) and len(texts), "Give a list of one or more texts.")
    return list(texts)


def save_description(model: ModelParts, folder: Path, weight_files: int | None = None) -> None:
    config = {name: describe(value) for name, value in vars(model.config).items()}
    content = {"config": config, "task": describe(model.task), "seq_len": model.seq_len, "weight_files": weight_files}
    write_versioned(folder / _DESCRIPTION, "model", content)
    if weight_files is None:
        model.tokenizer.save(folder)


def load(
    name: PathLike,
    *,
    step: int | None = None,
    block: type | None = None,
    backbone: type | None = None,
    task: Task | None = None,
) -> Model:
    """Opens a run, a saved model, a folder in the Hugging Face layout or a hub name.

    `step` takes a run's checkpoint in place of its finished model. Code of your own that the model was trained with
    is never imported: pass it as `block`, `backbone` or `task`.
    """
    use_compilation_cache()
    path = locate(name, MODEL_FILES)
    is_run = (path / "run.json").exists()
    require(step is None or is_run, f"{name} is not a run, so it has no steps; leave step out.")
    folder = path / "model" if is_run else path
    if is_run or (folder / _DESCRIPTION).exists():
        parts = _read_saved(folder, step, {"block": block, "backbone": backbone, "task": task})
    else:
        require(not (block or backbone or task), f"{name} holds no code of yours; leave block, backbone and task out.")
        parts = import_model(folder, str(name))
    shapes = parameter_shapes(parts.config)
    present = [part for part in shapes if part in parts.params or part in ("tokens", "backbone")]
    body = {part: tree for part, tree in parts.params.items() if part != "head"}
    check_shapes(body, {part: shapes[part] for part in present}, str(name))
    require(
        len(parts.tokenizer) <= parts.config.vocab_size,
        f"The tokenizer of {name} has {len(parts.tokenizer)} tokens and its weights only {parts.config.vocab_size}.",
    )
    return Model(**vars(parts) | {"params": jax.device_put(parts.params)})


def _read_saved(folder: Path, step: int | None, own: dict[str, Any]) -> ModelParts:
    description = read_versioned(folder / _DESCRIPTION, "model")
    config, task = description["config"], description["task"]
    for role, recorded in {"block": config["block"], "backbone": config["backbone"], "task": task}.items():
        if role == "task" and recorded and recorded["code"] in _TASKS:
            own[role] = _TASKS[recorded["code"]](**{key: value for key, value in recorded.items() if key != "code"})
            continue
        wanted, given = (recorded or {}).get("code"), (describe(own[role]) or {}).get("code")
        require(
            wanted == given,
            f"The model in {folder} was trained with the {role} {wanted or 'that is built in'}; "
            + (f"pass it: gptbert.load(..., {role}=...)." if wanted else f"leave {role} out."),
        )
        if changes := differences(recorded, describe(own[role])):
            note(f"The {role} {wanted} has changed since the model was trained ({'; '.join(changes)}).")
    if step is None and description["weight_files"]:
        params = load_weights(folder, description["weight_files"])
    else:
        from gptbert.store.checkpoints import read_params, saved_steps

        steps = saved_steps(folder.parent / "checkpoints")
        problem = "is not finished; resume its run, or load" if step is None else f"has no step {step}; load"
        require(step in steps, f"{folder.parent} {problem} one of its checkpoints, {steps}, with step=.")
        params = read_params(folder.parent / "checkpoints", step)  # type: ignore[arg-type]
    config = Config(**config | {"block": own["block"], "backbone": own["backbone"]})
    return ModelParts(config, params, read_saved_tokenizer(folder), own["task"], description["seq_len"])
