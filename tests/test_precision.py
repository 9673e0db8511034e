"""Float32 means float32 in every product. A CPU ignores a product's precision, so these tests read the programs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax.extend.core import jaxprs_in_params

import gptbert as gb
from gptbert.nn.config import Execution
from gptbert.recipes.planning import planned_step


def precisions(jaxpr):
    """Of the products in the program, in its loops and in its kernels."""
    found = set()
    for equation in jaxpr.eqns:
        if "precision" in equation.params:
            found.add(str(np.ravel(equation.params["precision"])[0]))
        found.update(*map(precisions, jaxprs_in_params(equation.params)))
    return found


@pytest.mark.parametrize(
    ("execution", "expected"),
    [
        (Execution(kernel="splash"), {"HIGHEST"}),
        (Execution(kernel="splash", scan=True, remat=True), {"HIGHEST"}),
        (Execution(query_chunk=8), {"HIGHEST"}),
        (Execution(kernel="splash", dtype=jnp.dtype("bfloat16")), {"None"}),
    ],
)
def test_a_loop_of_ones_own_has_the_precision_in_its_backward_pass_too(execution, expected):
    model, tokens = tiny.random_model("gpt"), np.ones((2, 16), np.int32)
    batch = {"tokens": tokens, "targets": tokens, "lengths": np.array([16, 9])}

    @jax.jit  # so that the gradient's rules are traced after the loss has returned
    def loss(params):
        return model.network(execution).loss(params, gb.Causal(), batch)[0]

    assert precisions(jax.make_jaxpr(jax.grad(loss))(model.params).jaxpr) == expected


@jax.custom_vjp
def mixed(x):
    return x @ jnp.eye(x.shape[-1])


mixed.defvjp(lambda x: (mixed(x), None), lambda _, gradient: (gradient @ jnp.eye(gradient.shape[-1]),))


class WithOwnGradient(gb.nn.Block):
    def __call__(self, x, context):
        return mixed(super().__call__(x, context))


def test_a_float32_step_rounds_no_operand_even_in_a_users_own_gradient():
    arch = tiny.arch("gpt", block=WithOwnGradient)
    settings = tiny.settings("gpt", (), arch=arch, precision="float32", kernel="splash", dropout=0, optimizer="muon")
    step = planned_step(dataclasses.replace(settings, microbatches=2), jax.devices())
    assert precisions(step.traced().jaxpr.jaxpr) == {"HIGHEST"}
