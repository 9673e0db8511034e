"""The argument that every block and backbone receives."""

import dataclasses
from typing import Any

import flax.struct
from jax import Array

from gptbert.nn.attention import Visibility
from gptbert.nn.config import Execution, Layer
from gptbert.nn.randomness import Randomness


@flax.struct.dataclass
class Context:
    """What a block needs to know beside its input."""

    positions_BT: Array
    visible: Visibility
    noise: Randomness
    execution: Execution = flax.struct.field(pytree_node=False)
    kept: list[Array] | None = flax.struct.field(pytree_node=False, default=None)
    word_starts_BT: Array | None = None  # for a model that reads characters
    _layer: int | None = flax.struct.field(pytree_node=False, default=None)
    _scanned_layer: Array | None = None
    _kind: Layer = flax.struct.field(pytree_node=False, default=Layer())
    # The layer of whose output only the first position is read, if there is one.
    _summary_layer: int | None = flax.struct.field(pytree_node=False, default=None)

    @property
    def layer(self) -> Any:
        """The block's index, from 0. It is an array if the layers are scanned."""
        return self._scanned_layer if self._layer is None else self._layer

    def keep(self, x_BTD: Array) -> None:
        """A backbone offers the states below its last, lowest first, to heads and to `embed`."""
        if self.kept is not None:
            self.kept.append(x_BTD)

    def dropout(self, x: Array, rate: float, site: str) -> Array:
        return self.noise.dropout(x, rate, site)

    def for_layer(self, layer: int | Array, kind: Layer) -> "Context":
        index: dict[str, Any] = {"_layer" if isinstance(layer, int) else "_scanned_layer": layer}
        visible = dataclasses.replace(self.visible, window=kind.window)
        return dataclasses.replace(self, visible=visible, noise=self.noise.fork(layer), kept=None, _kind=kind, **index)

    def _needed(self, x_BTD: Array) -> Array:
        """The positions whose output the block must compute."""
        return x_BTD[:, :1] if self._layer is not None and self._layer == self._summary_layer else x_BTD
