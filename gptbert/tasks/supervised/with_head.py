"""What the tasks that put a head on a backbone share.

Axes: B rows, S sequences in a row, N = B x S, T positions, L chosen layers, D width, F features, C outputs.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
from jax import Array

from gptbert.data.datasets.examples import Example
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.nn.heads import Head
from gptbert.nn.network import Network
from gptbert.settings import check_fields, setting
from gptbert.tasks.base import Batch, Inference, Row, Supervised, Term


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskWithHead(Supervised):
    """The base of the built-in tasks with a head. It gives them the choice of layers, frozen features and the LM loss.

    A subclass defines `width`, `encode`, `terms`, `decode` and `score`.
    """

    head_kind: Literal["linear", "bilstm"] = setting(
        "linear", "The head: a linear layer, or a 2-layer BiLSTM and then a linear layer.", flag="head"
    )
    head_layers: tuple[int, ...] = setting((-1,), "The layers that the head reads: 0 is the embeddings, -1 the last.")
    combine: Literal["concat", "mix"] = setting("concat", "Concatenate those layers, or use their learned scalar mix.")
    lstm_width: int | None = setting(
        None, "The BiLSTM's hidden size in each direction; by default half the model's.", low=1
    )
    lm_weight: float | None = setting(
        None, "The weight of the auxiliary LM loss; by default 0.5 for GPT, else 0.", low=0
    )

    per_token: ClassVar[bool] = False  # whether the head scores each position, or each sequence

    def __post_init__(self) -> None:
        check_fields(self)
        require(self.head_layers, "head_layers is empty; name a layer.")
        require(self.combine == "concat" or len(self.head_layers) > 1, "A mix needs two or more head_layers.")
        require(self.head_kind == "bilstm" or self.lstm_width is None, "lstm_width has no effect on a linear head.")

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of the head's outputs."""

    @abc.abstractmethod
    def terms(self, logits: Any, batch: Batch) -> dict[str, Term]:
        """The task's own loss, from what its head returns."""

    @abc.abstractmethod
    def decode(self, logits: Sequence[Any], rows: Sequence[Row], examples: Sequence[Example]) -> list[Any]:
        """A prediction for each example, from each row's logits."""

    def fitted(self, examples: Sequence[Example], config: Config) -> Self:
        one_way = config.attention != "bidirectional"
        lm_weight = 0.5 * (one_way and config.family == "gpt") if self.lm_weight is None else self.lm_weight
        require(
            one_way or not lm_weight, "With bidirectional attention the LM loss sees its targets; set lm_weight to 0."
        )
        require(
            self.reads_positions
            or config.mean_pooled
            or any(layer not in (0, -config.layers - 1) for layer in self.head_layers),
            "In layer 0 the pooled position has seen no text; choose a higher layer, or the bilstm head.",
        )
        return dataclasses.replace(self, lm_weight=lm_weight)

    def head(self, config: Config) -> Head:
        """A subclass may return a subclass of `gptbert.nn.Head`, whose outputs must have the rows first."""
        lstm_width = (self.lstm_width or max(1, config.width // 2)) * (self.head_kind == "bilstm")
        return Head(config, self.width, len(self.head_layers) * (self.combine == "mix"), lstm_width, parent=None)

    @property
    def reads_positions(self) -> bool:
        return self.per_token or self.head_kind == "bilstm"

    def is_plain(self, config: Config) -> bool:
        """A linear layer on the last states: the papers' head."""
        return self.head_kind == "linear" and self.head_layers in ((-1,), (config.layers,))

    def features(self, network: Network, batch: Batch) -> Array:
        """All that the head needs of the backbone: [B, S, L, D], and T after those if it reads positions."""
        return self._run(network, batch)[0]

    def _run(self, network: Network, batch: Batch) -> tuple[Array, Array | None]:
        if "features" in batch:  # a frozen backbone's, computed once
            return batch["features"], None
        tokens_NT, lengths_N, segments_NT = _sequences(batch)
        if self.head_layers == (-1,):
            pooled = not (self.reads_positions or self.lm_weight)
            layers = [network(tokens_NT, lengths_N, segments_NT, for_summary=pooled)]
        else:
            layers = network.layers(tokens_NT, lengths_N, segments_NT)
        chosen = chosen_layers(layers, self.head_layers)
        if self.reads_positions:
            features = jnp.stack(chosen, axis=1).swapaxes(2, 3).astype(jnp.float32)
        else:
            features = jnp.stack([network.summary(states_NTD, lengths_N) for states_NTD in chosen], axis=1)
        return features.reshape(len(batch["tokens"]), -1, *features.shape[1:]), layers[-1]

    def _logits(self, network: Network, features: Array, batch: Batch) -> Array:
        head: Any = network.head
        lengths_N, rate, features_N = (
            _sequences(batch)[1],
            network.config.dropout,
            features.reshape(-1, *features.shape[2:]),
        )
        x = head.combine(jnp.moveaxis(features_N, 3, 1) if self.reads_positions else features_N)
        if self.head_kind == "bilstm":
            x = head.recur(network.dropout(x, rate, "lstm"), lengths_N)
            x = x if self.per_token else head.ends(x, lengths_N)
        elif self.is_plain(network.config):
            x = network.transformed(x) if self.per_token else network.pooled(x)
        if not self.per_token:
            x = self.joined(x.reshape(*features.shape[:2], -1))
        return head(self.dropped(network, x))

    def joined(self, x_BSF: Array) -> Array:
        """GPT-1 adds the states of a pair's two orders."""
        return x_BSF.sum(axis=1)

    def dropped(self, network: Network, x: Array) -> Array:
        return network.dropout(x, network.config.dropout, "head")

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        features, states_NTD = self._run(network, batch)
        terms = self.terms(self._logits(network, features, batch), batch)
        if self.lm_weight and states_NTD is not None:
            terms["token_loss"] = _auxiliary_lm(network, states_NTD, *_sequences(batch)[:2], self.lm_weight)
        return terms

    def logits(self, network: Network, batch: Batch) -> Array:
        return self._logits(network, self.features(network, batch), batch)

    def predict(self, model: Inference, rows: Sequence[Row], examples: Sequence[Example]) -> list[Any]:
        return self.decode(model.outputs(self.logits, rows), rows, examples)


def chosen_layers(layers: list[Array], numbers: Sequence[int]) -> list[Array]:
    require(
        numbers and all(-len(layers) <= number < len(layers) for number in numbers),
        f"The layers are {tuple(numbers)}; choose from 0, the embeddings, to {len(layers) - 1}, or count back from -1.",
    )
    return [layers[number] for number in numbers]


def _sequences(batch: Batch) -> tuple[Array, Array, Array | None]:
    flat = {name: batch[name].reshape(-1, batch[name].shape[-1]) for name in ("tokens", "segments") if name in batch}
    lengths_N = batch["sequence_lengths" if "sequence_lengths" in batch else "lengths"].reshape(-1)
    return flat["tokens"], lengths_N, flat.get("segments")


def _auxiliary_lm(network: Network, states_NTD: Array, tokens_NT: Array, lengths_N: Array, weight: float) -> Term:
    """GPT-1's: the mean over each sequence's targets, then over the sequences."""
    if network.config.attention == "causal":
        states_NTD, targets_NT = states_NTD[:, :-1], tokens_NT[:, 1:]
    else:
        states_NTD, targets_NT = states_NTD[:, 1:], tokens_NT[:, :-1]
    counts_N1 = lengths_N[:, None] - 1
    weights_NT = (jnp.arange(targets_NT.shape[1]) < counts_N1) / jnp.maximum(counts_N1, 1)
    return Term(network.token_losses(states_NTD, targets_NT, weights_NT)[0], (lengths_N > 1).sum(), weight)


def mean_over(losses: Array, counted: Array) -> dict[str, Term]:
    return {"label_loss": Term(jnp.where(counted, losses, 0).sum(), counted.sum())}
