"""The vectors that sentence-transformers gives: its way of reading a text, its pooling, and the modules after that."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from gptbert.errors import UsageError, require
from gptbert.store.files import parse_json

# Older releases have a switch for each mode, and join the vectors in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Any] = {"Identity": lambda x: x, "Tanh": np.tanh, "ReLU": lambda x: np.maximum(x, 0)}
_INSTEAD = "give --pooling mean or cls, or use that library"

Step = Callable[[np.ndarray], np.ndarray]

_POOLINGS: dict[str, Step] = {
    "cls": lambda states_TD: states_TD[0],
    "max": lambda states_TD: states_TD.max(axis=0),
    "mean": lambda states_TD: states_TD.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states_TD: states_TD.sum(axis=0) / len(states_TD) ** 0.5,
    "weightedmean": lambda states_TD: np.average(states_TD, 0, np.arange(1, len(states_TD) + 1, dtype=np.float32)),
    "lasttoken": lambda states_TD: states_TD[-1],
}


class SentenceModules(NamedTuple):
    longest: int  # in tokens; a longer text is cut
    lowercase: bool
    prompt: str  # put before every text
    modes: tuple[str, ...]
    steps: list[Step]

    def texts(self, given: Sequence[str]) -> list[str]:
        """One text or a pair, as the model reads it."""
        return [text.lower() if self.lowercase else text for text in (self.prompt + given[0], *given[1:])]

    def pooled(self, states_TD: np.ndarray) -> np.ndarray:
        return np.concatenate([_POOLINGS[mode](states_TD.astype(np.float32)) for mode in self.modes])

    def finish(self, pooled_ND: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda vectors, step: step(vectors), self.steps, pooled_ND)


def sentence_modules(files: Mapping[str, bytes]) -> SentenceModules:
    require(files, "This model came with no modules.json of sentence-transformers; pool by mean or cls.")
    try:
        return _interpreted(files)
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"This model's files of sentence-transformers are damaged or missing ({error!r}); get another copy."
        ) from error


def _interpreted(files: Mapping[str, bytes]) -> SentenceModules:
    modules = parse_json(files["modules.json"])
    # A module from another package keeps its whole name, and so is refused.
    kinds = [each["type"] for each in modules]
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in kinds]
    require(
        kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"},
        f"This model has the modules {', '.join(kinds)}. gptbert computes a Transformer, a Pooling, and then Dense "
        f"and Normalize; {_INSTEAD}.",
    )
    pooling, reading = (
        parse_json(files[name]) for name in (f"{modules[1]['path']}/config.json", "sentence_bert_config.json")
    )
    general = parse_json(files.get("config_sentence_transformers.json", "{}"))
    switched = [mode for switch, mode in _SWITCHES.items() if pooling.get(f"pooling_mode_{switch}")]
    chosen = pooling.get("pooling_mode") or switched or "mean"
    modes = (chosen,) if isinstance(chosen, str) else tuple(chosen)
    prompt = general["prompts"][general["default_prompt_name"]] if general.get("default_prompt_name") else ""
    _refuse(
        {
            f"the pooling mode {', '.join(modes)}": set(modes) - _POOLINGS.keys(),
            "a default prompt that pooling leaves out": prompt and not pooling.get("include_prompt", True),
            "processing_kwargs": reading.get("processing_kwargs"),
        }
    )
    steps = [
        _dense(files, each["path"]) if kind == "Dense" else _normalised
        for kind, each in zip(kinds[2:], modules[2:], strict=True)
    ]
    if width := general.get("truncate_dim"):
        steps.append(lambda vectors_ND: vectors_ND[:, :width])
    return SentenceModules(reading["max_seq_length"], bool(reading.get("do_lower_case")), prompt, modes, steps)


def _refuse(obstacles: dict[str, Any]) -> None:
    for obstacle, found in obstacles.items():
        require(not found, f"This model's modules use {obstacle}, which gptbert does not compute; {_INSTEAD}.")


def _dense(files: Mapping[str, bytes], folder: str) -> Step:
    options = parse_json(files[f"{folder}/config.json"])
    activation = options.get("activation_function", "Tanh").rpartition(".")[2]
    wiring = {options.get("module_input_name"), options.get("module_output_name")} - {None, "sentence_embedding"}
    _refuse(
        {
            f"the activation {activation}": activation not in _ACTIVATIONS,
            "a Dense with a residual connection or on other features": options.get("use_residual") or wiring,
        }
    )
    require(
        f"{folder}/model.safetensors" in files,
        f"This model's {folder} has no model.safetensors. To read a pytorch_model.bin, load the model with "
        "--allow-pickle (in Python, GPTBERT_ALLOW_PICKLE=1 in the environment).",
    )
    tensors = safetensors.numpy.load(files[f"{folder}/model.safetensors"])
    kernel_DF, bias_F = tensors["linear.weight"].T, tensors["linear.bias"] if options.get("bias", True) else 0
    return lambda vectors_ND: _ACTIVATIONS[activation](vectors_ND @ kernel_DF.astype(np.float32) + bias_F)


def _normalised(vectors_ND: np.ndarray) -> np.ndarray:
    return vectors_ND / np.maximum(np.linalg.norm(vectors_ND, axis=-1, keepdims=True), 1e-12)
