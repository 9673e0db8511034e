"""Keeping JAX from running the user's code as it was traced earlier in the process."""

import weakref
from typing import Any

import jax

from gptbert.store.code import Unfolding, examine, fingerprint, is_built_in, package_of

_traced_as: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def compilation_key(*values: Any) -> str | None:
    """Changes with all that the user's code among `values` reads. Equal objects need not compute the same."""
    keys = []
    for value in (each for each in values if not is_built_in(each)):
        unfolding = Unfolding(package := package_of(value))
        keys.append(fingerprint(value, unfolding=unfolding))
        _forget_changed(unfolding.helpers, package)
    return "".join(keys) or None


def _forget_changed(helpers: list[Any], package: str) -> None:
    """`jit`, `scan` and their like keep a function's trace, with the values that its globals had then."""
    now = {helper: examine(helper, package)[0] for helper in helpers}
    if any(_traced_as.get(helper, found) != found for helper, found in now.items()):
        jax.clear_caches()
    _traced_as.update(now)
