"""A batch is split for gradient accumulation only where that leaves the loss as it is."""

import contextlib
import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from processes import Hosts

import gptbert as gb
from gptbert.devices.mesh import make_mesh
from gptbert.nn.config import Execution
from gptbert.train.splitting import obstacle_to_splitting


class Mixing(nn.Module):
    """Each mistake lies behind weights that start at zero."""

    config: gb.Config
    kind: str = "per sequence"

    @nn.compact
    def __call__(self, x, context):
        x = context.dropout(gb.nn.norm(self.config, x, "norm"), 0.3, "input")
        shares = jax.nn.softmax(nn.Dense(4, kernel_init=nn.initializers.zeros)(x))
        axes = (0, 1) if self.kind == "balanced" else 1
        load = jax.nn.one_hot(shares.argmax(-1), 4).mean(axes, keepdims=True)
        self.sow("losses", "balance_loss", gb.Term((load * shares).sum(), shares[..., 0].size, 1e-3))
        centred = x - x.mean((0, 1) if self.kind == "normalised" else 1, keepdims=True)
        return x + nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros)(centred)


@dataclasses.dataclass(frozen=True)
class Extra(gb.Task):
    kind: str

    def loss(self, network, batch):
        vectors, real = network(batch["tokens"], batch["lengths"])[:, 1], batch["lengths"] > 0
        negatives = -jnp.diag(jax.nn.log_softmax(100 * vectors @ vectors.T)).sum()  # only an equal text comes close
        terms = {
            "negatives": gb.Term(negatives, real.sum()),
            "late": gb.Term(negatives * (network.step > 5000), real.sum()),
            "mean": gb.Term(jnp.square(vectors).mean(), real.sum()),
            "never": gb.Term(0 * negatives, (batch["lengths"] > 99).sum()),
        }
        return {self.kind: terms[self.kind]}


def obstacle(task, length=16, mesh=None, **changes):
    tokens = np.random.default_rng(0).integers(0, 50, (6, length + 1))
    batch = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "lengths": np.array([length] * 5 + [0])}
    config = tiny.arch("gpt", **{"layers": 1, "vocab_size": 50, "context": length, "dropout": 0.1} | changes)
    execution = Execution(dtype=jnp.dtype("bfloat16"), mesh=make_mesh(mesh, 0, config.width), query_chunk=128)
    return obstacle_to_splitting(gb.nn.Network(config, execution=execution), task, batch)


def mixing(kind, **options):
    return obstacle(gb.Causal(), block=Mixing, block_options={"kind": kind}, **options)


CHANGES = "changes when the batch is split"
BLOCKS = {"per sequence": None, "balanced": f"balance_loss {CHANGES}", "normalised": f"token_loss {CHANGES}"}


@pytest.mark.parametrize("kind", BLOCKS)
def test_statistics_of_the_batch_are_found_behind_zeros_and_dropout_in_long_texts(kind):
    assert mixing(kind, length=4096) == BLOCKS[kind]


@pytest.mark.parametrize(
    "kind", ["negatives", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("late", "mean", "never"))]
)
def test_a_loss_that_is_not_a_sum_over_examples_is_found(kind):
    expected = "counts none of the examples that were tried" if kind == "never" else CHANGES
    assert obstacle(Extra(kind), block=Mixing) == f"{kind} {expected}"


def test_a_declaration_is_believed():
    declared = type("Declared", (Mixing,), {"couples_examples": True})
    assert obstacle(gb.Causal(), block=declared) == "Declared couples the examples of a batch"


@pytest.mark.slow
def test_rounding_in_a_deep_model_is_no_obstacle():
    assert obstacle(gb.Causal(), length=256, layers=12, width=128, mlp_width=512) is None


def on_a_mesh(kind):
    return mixing(kind, mesh="data=1,fsdp=2,tensor=2")


@pytest.mark.slow
def test_two_hosts_agree():
    with contextlib.closing(Hosts(2, 2)) as pair:
        for kind, expected in BLOCKS.items():
            assert list(pair.run(on_a_mesh, kind)) == [expected] * 2
