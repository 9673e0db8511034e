"""Models and runs small enough to take milliseconds a step. Tests share shapes so that they share compilations."""

import contextlib
import dataclasses
import functools
import json

import jax
import numpy as np

import gptbert as gb
from gptbert.devices import chips, mesh
from gptbert.nn import attention, footprint
from gptbert.nn.network import parameter_shapes
from gptbert.train import execution
from gptbert.train.hyperparameters import defaults_for


def arch(family, **changes):
    own = {"lstm": {"cells": 24}, "elmo": {"cells": 12, "filters": (4, 4, 4), "word_bytes": 12}, "cove": {"width": 24}}
    sizes = {"layers": 2, "width": 16, "context": 32} | own.get(family, {"heads": 2, "mlp_width": 24})
    return gb.preset(f"{family}-tiny", **sizes | changes)


def settings(family, data, out=None, **changes):
    usual = {"arch": arch(family), "tokenizer": "bytes", "steps": 6, "batch_size": 4, "seq_len": 16, "dropout": 0.1}
    if "model" in changes:
        del usual["arch"], usual["tokenizer"]
    if changes.get("holdout") != 0:
        usual["validation_tokens"] = 128
    return gb.Pretrain(data=data, out=out, **usual | {"log_every": 1} | changes)


def dataset(family, data, **changes):
    return gb.dataset(settings(family, data, **changes))


def hyperparameters(config, task=None):
    return defaults_for(config, task)


def random_params(config, seed=0, scale=0.3):
    """Every bias non-zero and every gain away from 1, so that no mistake hides."""
    draws = np.random.default_rng(seed)

    def draw(path, leaf):
        return (draws.normal(0, scale, leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    return jax.tree_util.tree_map_with_path(draw, parameter_shapes(config))


def random_model(family, tokenizer=None, **changes):
    tokenizer = tokenizer or gb.load_tokenizer("bytes")
    config = arch(family, vocab_size=len(tokenizer), **changes)
    return gb.Model(config, random_params(config), tokenizer)


@functools.partial(jax.jit, static_argnums=0)
def _log_probabilities(network, params, tokens, length):
    return jax.nn.log_softmax(network.run(params, lambda network: network.logits(network(tokens[None], length[None]))))[
        0
    ]


def log_probabilities(model, ids):
    """The oracle: one whole pass, with no cache, sharing or batch."""
    tokens = np.pad(ids, (0, model.config.context - len(ids)))
    return np.asarray(_log_probabilities(model.network(), model.params, tokens, np.int32(len(ids))))[: len(ids)]


@contextlib.contextmanager
def counting_compilations():
    found = []

    def listen(event, duration, **details):
        found.extend([details] * (event == "/jax/core/compile/jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def pretend(setattr, target, **changes):
    """Every choice is then made as on that accelerator, while the arrays stay on the CPU."""
    device = dataclasses.replace(chips.planned_devices(target)[0], **changes)
    for module in (mesh, attention, footprint, execution):
        setattr(module, "device_of", lambda mesh: device)


@contextlib.contextmanager
def edited_spec(out):
    record = json.loads((out / "run.json").read_text())
    yield record["configuration"]
    (out / "run.json").write_text(json.dumps(record))


def log(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def losses(out):
    return [entry["loss"] for entry in log(out)]


def assert_trees_equal(one, other):
    jax.tree.map(np.testing.assert_array_equal, one, other)


def assert_trees_close(one, other, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-4), one, other)
