"""Which parameters Muon takes, and that it treats a stack as its matrices."""

import jax
import numpy as np
import optax
import tiny

from gptbert.store.weights import flatten, unflatten
from gptbert.train.optim import Optimizer

MATRICES = {
    "backbone/layer_0/experts": (3, 8, 24),  # as many inputs in all as outputs, yet not one matrix
    "backbone/layer_0/w": (8, 24),
    "backbone/layer_0/query/kernel": (8, 2, 12),
    "backbone/layer_0/conv/kernel": (2, 8, 24),
    "auxiliary_generator/backbone/layer_0/up/kernel": (8, 24),
}
OTHERS = {
    "backbone/layer_0/experts_bias": (3, 24),
    "backbone/layer_0/relative/embedding": (8, 24),
    "backbone/layer_0/depthwise/kernel": (3, 1, 8),
    "backbone/layer_0/norm/scale": (8,),
    "tokens/embedding": (8, 24),
    "head/linear/kernel": (8, 24),
}
DRAWS = np.random.default_rng(0)
GRADIENTS = {path: DRAWS.normal(size=shape).astype("f") for path, shape in (MATRICES | OTHERS).items()}


def optimizer(kind="muon", **changes):
    return Optimizer(kind, (0.9, 0.99), 1e-8, 0, **changes)


def first_update(transformation, gradients):
    return jax.jit(lambda tree: transformation.update(tree, transformation.init(tree), tree)[0])(gradients)


def test_each_matrix_of_a_stack_moves_as_it_would_alone_and_the_rest_as_under_adam():
    found = flatten(first_update(optimizer().build(0.1, 0), unflatten(GRADIENTS)))
    alone = jax.jit(lambda matrix: first_update(optax.contrib.muon(0.1, consistent_rms=0.2), matrix))
    for path, shape in MATRICES.items():
        expected = np.reshape([alone(matrix) for matrix in GRADIENTS[path].reshape(-1, 8, 24)], shape)
        np.testing.assert_allclose(found[path], expected, atol=1e-5, err_msg=path)
    tiny.assert_trees_close([found[path] for path in OTHERS], [-0.1 * np.sign(GRADIENTS[path]) for path in OTHERS])


def test_the_log_says_what_each_optimiser_took():
    assert optimizer().shares(unflatten(GRADIENTS)) == (
        "Muon updates 1,536 parameters (auxiliary_generator/backbone/up, conv, experts, query, w), and AdamW "
        "680 parameters (depthwise, experts_bias, head/linear, relative/embedding, tokens/embedding, vectors)."
    )
    assert optimizer("adamw").shares(unflatten(GRADIENTS)) == ""


def test_a_pattern_gives_muon_only_the_plain_matrices_that_match():
    state = jax.eval_shape(optimizer(muon_matrices="/(w|experts)$").build(0.1, 0).init, unflatten(GRADIENTS))
    assert [leaf.shape for leaf in jax.tree.leaves(state.inner_states["muon"])] == [(8, 24)]
