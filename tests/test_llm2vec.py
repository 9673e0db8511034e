"""examples/llm2vec.py on a tiny decoder: against a hand calculation, over a stop, and on a mesh."""

import contextlib

import jax
import llm2vec
import numpy as np
import pytest
import tiny
from processes import Hosts
from scipy.special import log_softmax

import gptbert as gb

SETTINGS = {"steps": 4, "batch_size": 6, "seq_len": 16, "validation_tokens": 64, "log_every": 1, "checkpoint_every": 2}


class Stop(Exception):
    pass


def run(corpus, decoder, out, **changes):
    return llm2vec.run(corpus, out, decoder, **SETTINGS | changes)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    tiny.random_model("gpt", layers=1).save(folder := tmp_path_factory.mktemp("decoder"))
    return folder


@pytest.fixture(scope="module")
def unbroken(corpus, decoder, tmp_path_factory):
    return run(corpus, decoder, tmp_path_factory.mktemp("llm2vec"))


def test_its_loss_is_simcse_on_the_vectors_that_embed_gives(unbroken, corpus):
    model, objective = unbroken.model, llm2vec.SimCSE()
    assert model.config.attention == "bidirectional" and model.config.masks_from_previous and model.config.mean_pooled
    batch = tiny.dataset("gpt", corpus, model=model, objective=objective).batch(0)
    vectors = model.embed([model.tokenizer.decode(row[1:-1]) for row in batch["tokens"]]).vectors
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    batch = {name: np.concatenate([array, 0 * array[:1]]) for name, array in batch.items()}  # with a row of filler

    @jax.jit
    def computed(params):
        network, noise = model.network(), gb.nn.Randomness.for_step(0, 0, 5)
        views = network.run(params, lambda bound: [objective.vectors(bound, batch) for _ in range(2)], noise=noise)
        return network.run(params, objective.loss, batch)["contrastive_loss"], views

    term, (first, second) = computed(model.params)
    assert term.count == 4 and np.abs(first - second)[:4].max() > 0.01
    assert term.total == pytest.approx(-np.trace(log_softmax(vectors @ vectors.T / 0.05, axis=1)), rel=1e-3)


@pytest.mark.slow
def test_both_phases_resume_exactly(unbroken, corpus, decoder, tmp_path):
    for pools in (False, True):

        def stop(model, step, pools=pools):
            if step == 3 and model.config.mean_pooled == pools:
                raise Stop

        with pytest.raises(Stop):
            run(corpus, decoder, tmp_path, callback=stop, callback_every=1)
    resumed = run(corpus, decoder, tmp_path)
    assert (resumed.resumed_from, resumed.metrics) == (2, unbroken.metrics)
    tiny.assert_trees_equal(resumed.model.params, unbroken.model.params)


def on_a_mesh(corpus, decoder, out):
    return run(corpus, decoder, out, mesh="data=2,fsdp=2,tensor=2").metrics


@pytest.mark.slow
def test_a_mesh_gives_the_same_losses(unbroken, corpus, decoder, tmp_path):
    with contextlib.closing(Hosts(1, 8)) as eight:
        eight.run(on_a_mesh, corpus, decoder, tmp_path)
    np.testing.assert_allclose(tiny.losses(tmp_path / "simcse"), tiny.losses(unbroken.out), atol=1e-4, rtol=1e-5)
