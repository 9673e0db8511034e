"""Opening a model in the Hugging Face layout."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

from gptbert.console import note
from gptbert.errors import require
from gptbert.hub.configs import has_other_output_layer, model_type_of, read_config
from gptbert.hub.families import FAMILIES
from gptbert.hub.heads import PARTS, read_ending, read_task
from gptbert.hub.sentence_files import cross_encoder_options, read_sentence_files
from gptbert.hub.tensors import Naming
from gptbert.hub.trust import ignored_options
from gptbert.hub.vocabularies import declared_length
from gptbert.hub.weight_files import read_weights
from gptbert.nn.config import Config
from gptbert.nn.network import parameter_shapes
from gptbert.store.files import PathLike, read_json
from gptbert.store.weights import Params
from gptbert.tasks.parts import ModelParts
from gptbert.tasks.supervised.span import Span
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.text.loading import TOKENIZER_FILES, read_tokenizer

MODEL_FILES = TOKENIZER_FILES  # config.json is among them. The weights are fetched once it is accepted.
_OF_PRETRAINING = re.compile(r"(^|\.)(pooler|cls|lm_head|vocab_\w+)\.")


def import_model(folder: Path, name: PathLike, ignore: Collection[str] = ()) -> ModelParts:
    require((folder / "config.json").exists(), f"{name} is not a run, a saved model or a folder with a config.json.")
    source = read_json(folder / "config.json")
    require(isinstance(source, dict), f"The config.json of {name} is not a JSON object; restore it from a copy.")
    source["model_type"] = model_type_of(source, str(name))
    ignore = (*ignore, *ignored_options())
    family = FAMILIES[source["model_type"]]
    config, ending = read_config(source, str(name), ignore), read_ending(source, family, str(name))
    tokenizer = read_tokenizer(folder, config.family == "gpt")
    sentence_files = read_sentence_files(folder, name, declared_length(tokenizer, config.context))
    general = cross_encoder_options(sentence_files, name)
    if task := read_task(source, general, ending, str(name), ignore):
        config = dataclasses.replace(config, head_bias=ending not in family.unbiased)
    tensors, naming = read_weights(folder, name), Naming(family, ending, config.heads)
    config, params = read_params(tensors, config, naming, PARTS[ending], task, str(name), ignore)
    if has_other_output_layer(config) and params.pop("lm", None):
        note(f"The language-model head of {name} is left out, since its activation is not that of the blocks.")
    types = {str(tensor.dtype) for name, tensor in tensors.items() if name.endswith("weight")}
    seq_len = source.get("gptbert", {}).get("seq_len")
    if task and not seq_len:
        longest = min(declared_length(tokenizer, config.context), 384 if isinstance(task, Span) else config.context)
        seq_len = longest if longest < config.context or isinstance(task, Span) else None
    if task and not task.per_token and config.family == "gpt" and tokenizer.usage.frame:
        require(
            source.get("pad_token_id") not in tokenizer.usage.frame.closing[-1:],
            f"The tokenizer of {name} ends each text with the padding token, which its head then skips in "
            "transformers. That is not supported; remove the token from the post_processor in a copy.",
        )
    stored_as = types.pop() if len(types) == 1 else "float32"
    files, own = {} if general else sentence_files, source.get("gptbert", {})
    history = {name: own[name] for name in ("corpus_positions", "trained_length") if name in own}
    return ModelParts(config, params, tokenizer, task, seq_len, stored_as, sentence_files=files, **history)


def read_params(
    tensors: dict[str, np.ndarray],
    config: Config,
    naming: Naming,
    parts: set[str],
    task: TaskWithHead | None,
    name: str,
    ignore: Collection[str] = (),
) -> tuple[Config, Params]:
    """Output weights that differ from the input embeddings stay untied, even if the configuration says otherwise."""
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
        sizes = {"kernel": (config.width, task.width)} | ({"bias": (task.width,)} if config.head_bias else {})
        shapes["head"] = {"linear": {leaf: jax.ShapeDtypeStruct(size, np.float32) for leaf, size in sizes.items()}}
    params, unused = naming.read(tensors, shapes, {"tokens", "backbone", *parts}, name)
    # A layer such as a CRF takes part in the predictions, so without it they would be wrong.
    layers = sorted({each.partition(".")[0] for each in unused if not _OF_PRETRAINING.search(each)} - set(ignore))
    require(
        not (task and layers),
        f"{name} has layers that gptbert does not compute: {', '.join(layers)}. If its head does not need them, or "
        f"you train a new head, give {' '.join(f'--ignore-option {each}' for each in layers)}, or pass "
        f"ignore={layers} to load.",
    )
    if unused:
        note(f"These tensors of {name} are not used: {', '.join(unused)}.")
    return config, params
