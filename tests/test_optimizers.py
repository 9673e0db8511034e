"""Optimisers and schedules against hand calculations."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny

import gptbert as gb
from gptbert.store.weights import flatten
from gptbert.train.optim import Optimizer, Schedule

NAMES = ["adamw", "bert-adam", "lamb", "muon"]


def stepped(kind, params, gradients, lr=0.1, decay=0.0, betas=(0.9, 0.999), eps=1e-6):
    optimizer = Optimizer(kind, betas, eps, 0).build(lr, decay)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in gradients:
        updates, state = update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(("kind", "corrected"), [("adamw", True), ("bert-adam", False)])
def test_three_steps_of_adam_by_hand(kind, corrected):
    weight, m, v, gradients = 1.0, 0.0, 0.0, [0.5, -0.25, 1.0]
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        first, second = (m / (1 - 0.9**t), v / (1 - 0.99**t)) if corrected else (m, v)
        weight -= 0.1 * (first / (math.sqrt(second) + 1e-3) + 0.01 * weight)
    trees = [{"kernel": jnp.full((1, 1), value)} for value in (1.0, *gradients)]
    found = stepped(kind, trees[0], trees[1:], decay=0.01, betas=(0.9, 0.99), eps=1e-3)
    assert float(found["kernel"][0, 0]) == pytest.approx(weight, abs=1e-6)


def test_lamb_moves_each_tensor_by_its_own_norm():
    params = {"a": {"kernel": jnp.full((2, 2), 1.0)}, "b": {"kernel": jnp.full((2, 2), 10.0)}}
    found = stepped("lamb", params, [jax.tree.map(jnp.ones_like, params)])
    np.testing.assert_allclose([found["a"]["kernel"][0, 0], found["b"]["kernel"][0, 0]], [0.9, 9.0], rtol=1e-5)


def test_lamb_moves_a_small_bias_as_adam_does():
    params = {"a": {"bias": jnp.full(2, 1e-5)}}
    found = stepped("lamb", params, [jax.tree.map(jnp.ones_like, params)])
    np.testing.assert_allclose(found["a"]["bias"], -0.1, rtol=1e-3)


def test_a_stored_lamb_run_goes_on_as_it_began(corpus, tmp_path):
    def output_bias(name, is_stored):
        settings = tiny.settings(
            "bert", corpus, tmp_path / name, optimizer="lamb", lr=0.01, schedule="constant", steps=2
        )
        before = gb.pretrain(settings).model.params["lm"]["bias"]
        with tiny.edited_spec(settings.out) as spec:
            if is_stored:
                del spec["rules"]["lamb_scales_vectors"]
        return abs(gb.pretrain(dataclasses.replace(settings, steps=3)).model.params["lm"]["bias"] - before).max()

    assert output_bias("stored", True) < 0.1 * output_bias("new", False)


def test_muon_takes_the_blocks_matrices_and_nothing_else():
    params = tiny.random_model("bert", layers=1).params
    gradients = tiny.random_params(tiny.random_model("bert", layers=1).config, seed=1)
    muon, adamw = (flatten(stepped(kind, params, [gradients])) for kind in ("muon", "adamw"))
    different = {name for name in muon if not np.allclose(muon[name], adamw[name], atol=1e-6)}
    assert different == {name for name in muon if name.startswith("backbone/layer_") and name.endswith("kernel")}
    name = "backbone/layer_0/mlp/up/kernel"
    singular = np.linalg.svd(muon[name] - flatten(params)[name], compute_uv=False)
    assert singular.max() / singular.min() < 2


@pytest.mark.parametrize("kind", NAMES)
def test_under_zero_gradients_only_matrices_and_embeddings_decay(kind):
    params = tiny.random_model("bert", layers=1).params | {"head": {"bias": np.ones((2, 3), np.float32)}}
    after, before = flatten(stepped(kind, params, [jax.tree.map(np.zeros_like, params)], decay=0.5)), flatten(params)
    moved = {name for name in before if (after[name] != before[name]).any()}
    assert moved == {name for name in before if name.endswith(("kernel", "embedding"))}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Schedule("linear", 2.0, 10, 110), {0: 0.2, 9: 2, 10: 2, 11: 1.98, 60: 1, 109: 0.02, 110: 0, 500: 0}),
        (Schedule("cosine", 2.0, 10, 100, 0.1), {0: 0.2, 10: 2, 40: 1.55, 55: 1.1, 100: 0.2, 500: 0.2}),
        (Schedule("constant", 2.0, 4, 100), {0: 0.5, 3: 2, 500: 2}),
        (Schedule("bert", 2.0, 10, 100), {0: 0, 9: 1.8, 10: 1.8, 50: 1, 100: 0, 500: 0}),
        (Schedule("gpt1", 2.0, 2, 1000), {0: 0, 1: 0.999, 2: 1.996, 500: 1, 1000: 0, 5000: 0}),
        (Schedule("linear", 2.0, 0.1, 1), {0: 2, 1: 0}),
    ],
    ids=lambda value: getattr(value, "shape", ""),
)
def test_schedules_at_the_start_the_peak_the_end_and_beyond(schedule, rates):
    assert {done: schedule(done) for done in rates} == pytest.approx(rates)


def test_muon_takes_optaxs_first_step_and_then_nesterovs():
    draws, shapes = np.random.default_rng(0), {"a": (6, 4), "b": (6, 4), "c": (4, 9)}
    params, first, second = (
        {"backbone": {name: {"kernel": draws.normal(size=shape).astype("f")} for name, shape in shapes.items()}}
        for _ in range(3)
    )
    reference = optax.contrib.muon(0.1, weight_decay=0.5, consistent_rms=0.2)
    wanted = stepped(reference, params, [first])
    tiny.assert_trees_close(stepped("muon", params, [first], decay=0.5), wanted)
    ahead = jax.tree.map(lambda one, two: two + 0.95 * (two + 0.95 * one), first, second)
    tiny.assert_trees_close(stepped("muon", params, [first, second], decay=0.5), stepped(reference, wanted, [ahead]))
