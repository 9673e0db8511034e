"""A loss as named sums and counts."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from gptbert.errors import require


@flax.struct.dataclass
class Term:
    """A part of a loss, as a sum and a count, so that it adds up exactly over devices and gradient accumulation.

    The loss is the sum of `weight * total / count` over the terms. A term of weight 0 is only reported.
    """

    total: Array
    count: Array
    weight: float = flax.struct.field(pytree_node=False, default=1.0)


def weighted_loss(terms: dict[str, Term], counts: dict[str, Any] | None = None) -> Any:
    """With `counts`, those of the whole batch, it is one micro-batch's share of the loss."""
    counts = counts or {name: term.count for name, term in terms.items()}
    return sum(
        term.weight * term.total / (counts[name] + (counts[name] == 0)) for name, term in terms.items() if term.weight
    )


def summed_terms(sown: Any) -> dict[str, Term]:
    """From a Flax collection. The terms of one name add up, over layers and over passes."""
    found: dict[str, list[Term]] = {}
    for path, terms in traverse_util.flatten_dict(sown).items():
        require(all(isinstance(term, Term) for term in terms), f"Sow {path[-1]!r} into losses as a gptbert.Term.")
        found.setdefault(path[-1], []).extend(terms)
    return {name: jax.tree.map(lambda *parts: sum(map(jnp.sum, parts)), *terms) for name, terms in found.items()}
