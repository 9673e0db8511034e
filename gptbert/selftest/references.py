"""What the fast path is compared with: float32, plain attention with its whole matrix, and one device."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptbert.model import Model
from gptbert.nn.config import Execution
from gptbert.store.weights import Params, on_host
from gptbert.train.dataset import Dataset
from gptbert.train.execution import make_step_config
from gptbert.train.hyperparameters import defaults_for
from gptbert.train.settings import Training
from gptbert.train.step import State, StepScalars, programs_for

_AT_ONCE = 32  # examples; the batch grows with the number of devices, and the reference has only one


def steps_in_memory(
    settings: Training, data: Dataset, reference: bool = False
) -> Iterator[tuple[dict[str, Array], State]]:
    """Each step's metrics and state, with no trainer and no folder. It does not wait for the devices."""
    assert data.model and data.task and data.steps
    devices = None
    if reference:
        whole: dict[str, Any] = {"scan": False, "remat": False, "logits_mib": 1024}
        whole["microbatches"] = math.ceil(data.batch_size / _AT_ONCE)
        settings = dataclasses.replace(settings, precision="float32", kernel="plain", mesh=None, **whole)
        devices = jax.local_devices()[:1]
    chosen = defaults_for(data.model.config, data.task).overridden(settings)
    config = make_step_config(settings, data.model, chosen, data.example_shape(), devices)
    if reference:
        stored = dataclasses.replace(config.network.execution, query_chunk=0)
        config = dataclasses.replace(config, network=data.model.network(stored))
    programs, schedule, own = (
        programs_for(config),
        chosen.make_schedule(data.steps),
        config.own_examples(data.batch_size),
    )
    state = programs.initial_state(data.batch(0), data.model.params, settings.seed)
    for step in range(data.steps):
        scalars = StepScalars.of(settings.seed, step, schedule(step), chosen.weight_decay)
        state, metrics = programs.train_step(state, {}, config.place(data.part(step, own), data.batch_size), scalars)
        yield metrics, state


def on_one_device(model: Model) -> Model:
    return dataclasses.replace(model, params=on_host(model.params), execution=Execution(query_chunk=0))


def log_probabilities(model: Model, sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """[sequences, positions, vocabulary], from one whole pass: no KV cache, no sharing and no mesh."""
    tokens_BT = np.array([[*ids, *[0] * (model.config.context - len(ids))] for ids in sequences], np.int32)
    lengths_B, network = np.array(list(map(len, sequences)), np.int32), model.network(Execution(query_chunk=0))

    def whole_pass(params: Params, tokens_BT: Array, lengths_B: Array) -> Array:
        return jax.nn.log_softmax(network.run(params, lambda bound: bound.logits(bound(tokens_BT, lengths_B))))

    return np.asarray(jax.jit(whole_pass)(on_host(model.params), tokens_BT, lengths_B))


def attention(params: Any, x_BTD: Array, heads: int, causal: bool, lengths_B: Any, documents_BT: Any) -> Array:
    """Written again from the formula, so that it shares no mask and no kernel with the model."""
    rows, length, _ = x_BTD.shape
    q, k, v = (
        (x_BTD @ params[name]["kernel"] + params[name]["bias"]).reshape(rows, length, heads, -1)
        for name in ("query", "key", "value")
    )
    seen_BQK = np.tri(length, dtype=bool)[None] if causal else np.arange(length) < lengths_B[:, None, None]
    if documents_BT is not None:
        seen_BQK = seen_BQK & (documents_BT[:, :, None] == documents_BT[:, None, :])
    scores_BHQK = jnp.where(seen_BQK[:, None], jnp.einsum("bqhe,bkhe->bhqk", q, k) / q.shape[-1] ** 0.5, -1e30)
    mixed_BTD = jnp.einsum("bhqk,bkhe->bqhe", jax.nn.softmax(scores_BHQK), v).reshape(x_BTD.shape)
    return mixed_BTD @ params["output"]["kernel"] + params["output"]["bias"]
