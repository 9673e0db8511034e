"""Which weights fine-tuning takes from a trained model, and which of them it freezes."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gptbert.console import note
from gptbert.data.datasets.vectors import read_vectors
from gptbert.data.io.files import find_files
from gptbert.errors import require
from gptbert.inference.runner import Runner
from gptbert.model import Model
from gptbert.nn.config import Execution
from gptbert.nn.network import Network
from gptbert.store.files import local_cache_root
from gptbert.store.weights import Params
from gptbert.tasks.base import Row
from gptbert.tasks.parts import executed, without_task
from gptbert.tasks.supervised.with_head import TaskWithHead
from gptbert.text.tokenizer import with_vectors
from gptbert.train.execution import choose_execution
from gptbert.train.resolving import lowest_modules
from gptbert.train.settings import Finetune


@functools.partial(jax.jit, static_argnums=0)
def _fresh_backbone(network: Network, seed: jax.Array) -> Params:
    return network.initial_params(seed, Network.__call__, jnp.zeros((1, 1), jnp.int32))


def transferred(model: Model, settings: Finetune) -> Model:
    """The model's parameters as training takes them over."""
    params = dict(model.params) if settings.keep_head else without_task(model.params)
    if settings.transfer_layers is not None:
        kept = lowest_modules(model, settings.transfer_layers, "transfer_layers")
        if settings.transfer_layers < model.config.layers:
            fresh = _fresh_backbone(model.network(Execution()), np.uint32(settings.seed))["backbone"]
            params["backbone"] = {
                name: params["backbone"][name] if name in kept else part for name, part in fresh.items()
            }
            params = {name: part for name, part in params.items() if name not in ("pooler", "transform")}
    if settings.freeze_backbone and not params:
        params = _fresh_backbone(model.network(Execution()), np.uint32(settings.seed))
    return dataclasses.replace(model, params=params)


def with_word_vectors(model: Model, settings: Finetune) -> Model:
    """Fresh weights under the file's vectors. A token that the file lacks is all zeros (McCann et al. 2017)."""
    config, (path, *others) = model.config, find_files(str(settings.word_vectors))
    require(not others, f"{settings.word_vectors} names several files; give one file of word vectors.")
    require(
        not config._reads_spellings,
        "A model that reads characters has no table of word vectors; leave word_vectors out.",
    )
    tokenizer, vectors = with_vectors(model.tokenizer, read_vectors(path, config.token_width, "utf-8-sig"))
    require(vectors, f"{path} has no vector for a single word; give a word and its numbers on each line.")
    table_VE = np.zeros((len(tokenizer), config.token_width), np.float32)
    for token_id, vector in vectors.items():
        table_VE[token_id] = vector
    note(f"{len(vectors):,} words have vectors from {path}; {len(tokenizer) - len(vectors):,} tokens are zeros.")
    params = _fresh_backbone(model.network(Execution()), np.uint32(settings.seed)) | {"tokens": {"embedding": table_VE}}
    return Model(dataclasses.replace(config, vocab_size=len(tokenizer)), params, tokenizer)


def with_features(model: Model, rows: Sequence[Row], settings: Finetune) -> list[Row]:
    """Adds the frozen backbone's features, computed without dropout. They are kept in a file, not in memory."""
    assert isinstance(model.task, TaskWithHead)
    runner = Runner(executed(model, choose_execution(settings, model.config, model.seq_len or 0)))
    per_position, places, end = model.task.reads_positions, {}, 0
    (root := local_cache_root(settings.cache)).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root) as file:
        for index, features in runner.each_output(model.task.features, rows):
            features = features[..., : rows[index].arrays["tokens"].shape[-1]] if per_position else features
            places[index], end = (end, features.shape), end + features.size
            file.write(features.tobytes())
        file.flush()
        stored = np.asarray(np.memmap(file, np.float32, "r"))

    def extended(index: int, row: Row) -> Row:
        start, shape = places[index]
        features = {"features": stored[start : start + int(np.prod(shape))].reshape(shape)}
        return (
            row._replace(arrays=row.arrays | features)
            if per_position
            else row._replace(fixed={**row.fixed, **features})
        )

    return [extended(index, row) for index, row in enumerate(rows)]
