"""Optimisers, as Optax transformations of a rate and a decay that are known only when a step runs."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gptbert.nn.config import Execution
from gptbert.store.weights import Params
from gptbert.train.muon import muon

OptimizerName = Literal["adamw", "bert-adam", "lamb", "muon"]
# A finished transformation, or a function from the step's learning rate to one.
OwnOptimizer: TypeAlias = optax.GradientTransformation | Callable[[Array], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """What is compiled into the step."""

    kind: OptimizerName | OwnOptimizer
    betas: tuple[float, ...]
    eps: float
    clip: float
    execution: Execution = Execution()

    def build(self, lr: Array | float, decay: Array | float) -> optax.GradientTransformation:
        if isinstance(self.kind, optax.GradientTransformation):
            return self.kind
        if callable(self.kind):
            return self.kind(jnp.asarray(lr))
        (b1, b2), eps = self.betas, self.eps
        if self.kind == "adamw":
            return optax.adamw(lr, b1, b2, eps, weight_decay=decay, mask=_decayed)
        if self.kind == "lamb":
            return optax.lamb(lr, b1, b2, eps, weight_decay=decay, mask=_decayed)
        if self.kind == "bert-adam":
            decaying = optax.add_decayed_weights(decay, _decayed)
            return optax.chain(_uncorrected_adam(b1, b2, eps), decaying, optax.scale_by_learning_rate(lr))
        adamw = optax.adamw(lr, b1, b2, eps, weight_decay=decay, mask=_decayed)
        return optax.partition({"muon": muon(lr, decay, self.execution), "adamw": adamw}, _by_muon)


def _matching(pattern: str, params: Params, rank: Callable[[int], bool]) -> Params:
    def matches(path: Any, leaf: Array) -> bool:
        return rank(leaf.ndim) and bool(re.search(pattern, jax.tree_util.keystr(path, simple=True, separator="/")))

    return jax.tree_util.tree_map_with_path(matches, params)


def _decayed(params: Params) -> Params:
    """Matrices and embeddings; never a bias or a norm's gain, whatever its shape."""
    return _matching(r"(?<!bias)(?<!scale)$", params, lambda rank: rank >= 2)


def _by_muon(params: Params) -> Params:
    matrices = _matching(r"^backbone/.*kernel$", params, lambda rank: rank == 2)
    return jax.tree.map(lambda is_matrix: "muon" if is_matrix else "adamw", matrices)


def _uncorrected_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """BERT's released optimiser leaves out Adam's bias correction."""

    def init(params: Any) -> Any:
        return {"mu": optax.tree.zeros_like(params), "nu": optax.tree.zeros_like(params)}

    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        mu = optax.tree.update_moment(gradients, state["mu"], b1, 1)
        nu = optax.tree.update_moment(gradients, state["nu"], b2, 2)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + eps), mu, nu), {"mu": mu, "nu": nu}

    return optax.GradientTransformation(init, update)
