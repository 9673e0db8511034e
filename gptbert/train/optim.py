"""Learning-rate schedules, and optimisers as Optax transformations of each step's learning rate."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gptbert.errors import require
from gptbert.nn.config import Execution
from gptbert.store.weights import Params, flatten
from gptbert.train.muon import is_matrix, muon

ScheduleName = Literal["cosine", "linear", "constant", "wsd", "bert", "gpt1"]
DecayShape = Literal["linear", "sqrt"]
OptimizerName = Literal["adamw", "bert-adam", "lamb", "muon"]
# A finished transformation, or a function from the step's learning rate to one.
OwnOptimizer: TypeAlias = optax.GradientTransformation | Callable[[Array], optax.GradientTransformation]
ByPattern = tuple[tuple[str, float], ...]  # the first pattern that is found in a parameter's path gives its value


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A learning rate schedule. It runs on the host, so changing it needs no new compilation."""

    shape: ScheduleName
    peak: float
    warmup: float  # steps
    steps: int  # where the decay ends
    floor: float = 0.0  # the learning rate from there on, as a fraction of the peak
    decay_from: int = 0  # wsd only: the number of updates before the decay, which never begins during warmup
    decay_shape: DecayShape = "linear"  # wsd only: 1 - t, or 1 - √t (Hägele et al. 2024)

    def __call__(self, done: int) -> float:
        """The learning rate of the update that follows `done` others."""
        left = max(0.0, 1 - done / self.steps)
        if self.shape == "gpt1":  # the released code multiplies the two ramps
            return self.peak * (min(1, done / self.warmup) if self.warmup else 1) * left
        warmup = int(self.warmup + 1e-9)
        if self.shape == "bert":  # the released code decays from step 0, so the learning rate drops after warmup
            return self.peak * (done / warmup if done < warmup else left)
        if done < warmup:
            return self.peak * (done + 1) / warmup
        start, curve = (max(warmup, self.decay_from), self.decay_shape) if self.shape == "wsd" else (warmup, self.shape)
        gone = min(1, max(0, done - start) / max(1, self.steps - start))
        height = {
            "cosine": (1 + math.cos(math.pi * gone)) / 2,
            "linear": 1 - gone,
            "sqrt": 1 - math.sqrt(gone),
            "constant": 1,
        }[curve]
        return self.peak * (self.floor + (1 - self.floor) * height)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The optimiser settings that are compiled into the step."""

    kind: OptimizerName | OwnOptimizer
    betas: tuple[float, ...]
    eps: float
    clip: float
    execution: Execution = Execution()
    lr_multipliers: ByPattern = ()
    weight_decays: ByPattern = ()
    _: dataclasses.KW_ONLY
    muon_matrices: str | None = None  # a pattern for the 2-D parameters that Muon takes, in place of `is_matrix`
    lamb_scales_vectors: bool = False

    def build(self, lr: Array | float, weight_decay: Array | float) -> optax.GradientTransformation:
        """Checkpoints name the state by its place in these chains, so their order is part of the format."""
        if isinstance(self.kind, optax.GradientTransformation):
            return self.kind
        if callable(self.kind):
            return self.kind(jnp.asarray(lr))
        (b1, b2), decay = self.betas, self._decay(weight_decay)
        adam = (_uncorrected_adam if self.kind == "bert-adam" else optax.scale_by_adam)(b1, b2, self.eps)
        trust = [self._trust_ratio()] * (self.kind == "lamb")
        adamw = optax.chain(adam, decay, *trust, optax.scale_by_learning_rate(lr))
        if self.kind != "muon":
            return adamw
        return optax.partition(
            {"muon": muon(lr, decay, self.execution), "adamw": adamw},
            lambda params: _map_with_path(self._taker, params),
        )

    def _taker(self, path: str, param: Array) -> str:
        if self.muon_matrices is None:
            return "muon" if is_matrix(path, param.shape) else "adamw"
        return "muon" if param.ndim == 2 and re.search(self.muon_matrices, path) else "adamw"

    def shares(self, params: Params) -> str:
        """Says what Muon and AdamW each take of these trained parameters. It is empty for other optimisers."""

        def share(taker: str) -> str:
            own = {path: leaf for path, leaf in flatten(params).items() if self._taker(path, leaf) == taker}
            names = {
                re.sub(r"^backbone/(layer_\d+/)?|layer_\d+/|/kernel$", "", path) if leaf.ndim > 1 else "vectors"
                for path, leaf in own.items()
            }
            return f"{sum(leaf.size for leaf in own.values()):,} parameters ({', '.join(sorted(names)) or 'none'})"

        return f"Muon updates {share('muon')}, and AdamW {share('adamw')}." if self.kind == "muon" else ""

    def multiplied(self, updates: Params) -> Params:
        def multiply(path: str, update: Array) -> Array:
            multiplier = _first_match(self.lr_multipliers, path)
            return update if multiplier is None else multiplier * update

        return _map_with_path(multiply, updates)

    def _decay(self, usual: Array | float) -> optax.GradientTransformation:
        """Weight decay. By default it applies to matrices and embeddings, and not to biases or norm scales."""

        def add(path: str, update: Array, param: Array) -> Array:
            if (own := _first_match(self.weight_decays, path)) is not None:
                return update + own * param
            return update + usual * param if _is_decayed(path, param) else update

        return optax.stateless(lambda updates, params: _map_with_path(add, updates, params))

    def _trust_ratio(self) -> optax.GradientTransformation:
        """Not for biases and norms: a step in proportion to its norm would hold a bias at its initial zero."""
        ratio = optax.scale_by_trust_ratio()

        def scale(path: str, update: Array, param: Array) -> Any:
            is_scaled = self.lamb_scales_vectors or _is_decayed(path, param)
            return ratio.update(update, optax.EmptyState(), param)[0] if is_scaled else update

        return optax.stateless(lambda updates, params: _map_with_path(scale, updates, params))


def _is_decayed(path: str, param: Array) -> bool:
    return param.ndim >= 2 and not path.endswith(("bias", "scale"))


def require_matches(setting: str, patterns: Iterable[str], params: Params) -> None:
    paths = list(flatten(params))
    for pattern in patterns:
        require(
            any(re.search(pattern, path) for path in paths),
            f"{setting} has the pattern {pattern!r}, which matches no parameter that is trained. "
            f"Paths look like {', '.join(paths[:: len(paths) // 3 + 1])}.",
        )


def _first_match(values: ByPattern, path: str) -> float | None:
    return next((value for pattern, value in values if re.search(pattern, path)), None)


def _map_with_path(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, *leaves: function(jax.tree_util.keystr(path, simple=True, separator="/"), *leaves), *trees
    )


def _uncorrected_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """BERT's released optimiser leaves out Adam's bias correction."""

    def init(params: Any) -> Any:
        return {"mu": optax.tree.zeros_like(params), "nu": optax.tree.zeros_like(params)}

    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        mu = optax.tree.update_moment(gradients, state["mu"], b1, 1)
        nu = optax.tree.update_moment(gradients, state["nu"], b2, 2)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + eps), mu, nu), {"mu": mu, "nu": nu}

    return optax.GradientTransformation(init, update)
