"""A backbone with its token embeddings and heads: the object that a task's loss is written against."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.devices.sharding import by_rows, with_whole_tables
from gptbert.errors import require
from gptbert.nn.attention import Tree, Visibility, obstacle_to
from gptbert.nn.config import Config, Direction, Execution
from gptbert.nn.context import Context
from gptbert.nn.layers import activate, dense, initializer, norm
from gptbert.nn.logits import all_logits, token_losses
from gptbert.nn.products import traced_for
from gptbert.nn.randomness import Randomness, uniform
from gptbert.nn.terms import Term, summed_terms, weighted_loss
from gptbert.nn.transformer import Transformer
from gptbert.store.weights import Params, flatten
from gptbert.text.spellings import Spellings, blank

T = TypeVar("T")

AUXILIARY = "auxiliary_"  # and its name: the part that holds an auxiliary model's parameters
_FLOPS_PER_COMPILED_LAYER = 2e11  # measured on two cores, with BERT-Tiny and MiniLM


@dataclasses.dataclass(frozen=True)
class AuxiliaryNetwork:
    part: str
    network: "Network"
    frozen: bool
    tie_embeddings: bool


def _transformed(config: Config, x_D: Array, name: str) -> Array:
    """BERT's dense layer, activation and norm. It has GELU where the blocks have SiLU, and RoBERTa's is exact."""
    is_exact = config.activation in ("silu", "swiglu") or (config.position_offset and config.activation == "gelu-tanh")
    activation = "gelu" if is_exact else config.activation
    return norm(config, activate(activation, dense(config, x_D, config.width, name)), "norm")


class Transform(nn.Module):
    """A part of its own, where task heads share it with the language-model head."""

    config: Config

    @nn.compact
    def __call__(self, x_D: Array) -> Array:
        return _transformed(self.config, x_D, "dense")


class Output(nn.Module):
    """All of the language-model head but the product with the vocabulary."""

    config: Config

    @nn.compact
    def __call__(self, x_BTD: Array) -> tuple[Array, Array | None, Array | None]:
        config, table_VD, bias_V = self.config, None, None
        if config.output_transform and not config.head_transform:
            x_BTD = _transformed(config, x_BTD, "transform")
        if not config.tied_output:
            table_VD = self.param("table", initializer(config), (config.vocab_size, config.token_width))
        if config.output_bias:
            bias_V = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return x_BTD, table_VD, bias_V


class Network(nn.Module):
    """Its parameters come in parts (tokens, backbone, transform, lm, pooler, order, head), each made on first use."""

    config: Config
    head: nn.Module | None = None  # a task's own layers
    execution: Execution = Execution()
    spellings: Spellings | None = None  # for a model that reads characters
    auxiliary: tuple[AuxiliaryNetwork, ...] = ()

    def setup(self) -> None:
        config = self.config
        linear = functools.partial(nn.Dense, kernel_init=initializer(config))
        table = functools.partial(nn.Embed, config.vocab_size, config.token_width, embedding_init=initializer(config))
        self.tokens: Any = config.backbone.reader(config) if config._reads_spellings else table()  # type: ignore[union-attr]
        self.backbone = (config.backbone or Transformer)(config)
        self.transform = Transform(config)
        self.lm = Output(config)
        self.pooler = linear(config.width)
        self.order = linear(2)  # next-sentence prediction and sentence order
        for each in self.auxiliary:
            own = each.network
            setattr(self, each.part, Network(own.config, own.head, spellings=own.spellings))

    def __call__(
        self,
        tokens_BT: Array,
        lengths_B: Array | None = None,
        segments_BT: Array | None = None,
        *,
        documents_BT: Array | None = None,
        positions_BT: Array | None = None,
        attention: Direction | None = None,
        causal_B: Array | None = None,
        kept: list[Array] | None = None,
        for_summary: bool = False,
    ) -> Array:
        """The last layer's states. Rows are padded on the right.

        `attention` overrides the configured direction. The rows that `causal_B` marks see nothing to their right.
        If the states are only `for_summary`, positions that `summary` does not read may be left out.
        """
        config, length = self.config, tokens_BT.shape[1]
        require(
            length <= self.config.context,
            f"A sequence of {length} tokens is longer than the model's context of {self.config.context}; shorten it.",
        )
        if positions_BT is None:
            positions_BT = jnp.arange(length)[None]
        visible = Visibility(attention or self.config.attention, None, lengths_B, documents_BT, causal_B=causal_B)
        require(causal_B is None or visible.direction == "bidirectional", "causal_B needs bidirectional attention.")
        x_BTE, starts_BT = self._embedded(tokens_BT, lengths_B)
        reads_first = for_summary and not (config.attention == "causal" or config.mean_pooled)
        shortened = reads_first and not (config.backbone or config.block or self._execution.is_fused)
        last = config.layers - 1 if shortened else None
        context = Context(
            positions_BT, visible, self._randomness(), self._execution, kept, starts_BT, _summary_layer=last
        )
        mesh = self._execution.mesh
        return by_rows(self.backbone(by_rows(x_BTE, mesh), segments_BT, context), mesh)

    def _embedded(self, tokens_BT: Array, lengths_B: Array | None) -> tuple[Array, Array | None]:
        if isinstance(self._tokens, nn.Embed):
            return self._tokens(tokens_BT), None
        require(self.spellings or self.is_initializing(), "This network needs spellings; take it from Model.network().")
        return self._tokens(self.spellings or blank(), tokens_BT, lengths_B, self._execution.dtype)

    def layers(self, tokens_BT: Array, lengths_B: Array | None = None, segments_BT: Array | None = None) -> list[Array]:
        """The states of the embeddings, and then of each layer."""
        kept: list[Array] = []
        last_BTD = self(tokens_BT, lengths_B, segments_BT, kept=kept)
        return [*kept, last_BTD]

    def continued(
        self, tokens_BT: Array, positions_BT: Array, places_BT: Array, tree: Tree | None = None, before: int = 2**30
    ) -> Array:
        """The states of tokens that follow at most `before` in the KV cache. Padding may lie past the context."""
        visible = Visibility("causal", places_BT=places_BT, before=before, tree=tree)
        context = Context(jnp.minimum(positions_BT, self.config.context - 1), visible, Randomness(), self._execution)
        return self.backbone(self._tokens(tokens_BT), None, context)

    def logits(self, states_BTD: Array) -> Array:
        """All the logits, in float32. For a loss use `token_losses`, which is faster and smaller."""
        return all_logits(*self._output(states_BTD), self._execution)

    def token_losses(self, states_BTD: Array, targets_BT: Array, weights_BT: Array) -> tuple[Array, Array]:
        """The weighted sum of the cross-entropies, and each position's own. Only the sum has a gradient."""
        output = self._output(by_rows(states_BTD, self._execution.mesh))
        return token_losses(*output, targets_BT, weights_BT.astype(jnp.float32), self._execution)

    def pool(self, states_BTD: Array, lengths_B: Array) -> Array:
        """The state of the position that sees the whole text, through the pooler if there is one."""
        return self.pooled(self.summary(states_BTD, lengths_B))

    def summary(self, states_BTD: Array, lengths_B: Array) -> Array:
        """The last position's state under causal attention, otherwise the first's; or the mean of them all."""
        if self.config.mean_pooled:
            return mean_state(states_BTD, lengths_B)
        if self.config.attention != "causal":
            return states_BTD[:, 0].astype(jnp.float32)
        last_B11 = jnp.maximum(lengths_B - 1, 0)[:, None, None]
        return jnp.take_along_axis(states_BTD, last_B11, axis=1)[:, 0].astype(jnp.float32)

    def pooled(self, summary_BD: Array) -> Array:
        summary_BD = self.transformed(by_rows(summary_BD, self._execution.mesh))
        return activate(self.config.pooler_activation, self.pooler(summary_BD)) if self.config.pooler else summary_BD

    def transformed(self, states_D: Array) -> Array:
        """What a head reads of the last layer's states: with `head_transform`, they pass through that first."""
        return self.transform(states_D) if self.config.head_transform else states_D

    def dropout(self, x: Array, rate: float, site: str) -> Array:
        return self._randomness().dropout(x, rate, site)

    def uniform(self, shape: tuple[int, ...], site: str) -> Array:
        """Draws from (0, 1), with examples first. They are new at each step, and the same at every validation."""
        return uniform(self._randomness(), shape, site)

    @property
    def step(self) -> Array:
        """How many optimiser updates came before this batch."""
        if self.is_initializing():
            return jnp.int32(0)
        source: Any = self._outermost.variables.get("randomness", {}).get("source")
        require(
            source and source[0].step is not None, "The task reads network.step, which exists only during training."
        )
        return source[0].step

    @nn.nowrap
    def model(self, name: str) -> "Network":
        """One of the task's auxiliary models."""
        names = [each.part.removeprefix(AUXILIARY) for each in self.auxiliary]
        require(
            name in names, f"The task has no auxiliary model {name!r}; return it from its `auxiliary_models` method."
        )
        return getattr(self, AUXILIARY + name)

    def _output(self, states_BTD: Array) -> tuple[Array, Array, Array | None]:
        require(
            states_BTD.shape[-1] == self.config.token_width,
            "This model's hidden states do not predict tokens. Use its own task: two-way, or translate.",
        )
        states_BTD, table_VD, bias_V = self.lm(self.transformed(states_BTD))
        return states_BTD, self._tokens.embedding if table_VD is None else table_VD, bias_V

    @property
    def _outermost(self) -> "Network":
        """A network inside another, as a head or an auxiliary model, takes its randomness and execution from there."""
        found, module = self, self.parent
        while isinstance(module, nn.Module):
            found, module = module if isinstance(module, Network) else found, module.parent
        return found

    @property
    def _role(self) -> AuxiliaryNetwork | None:
        outer = self._outermost
        return next((each for each in outer.auxiliary if self.parent is outer and each.part == self.name), None)

    @property
    def _tokens(self) -> Any:
        return (self._outermost if self._role and self._role.tie_embeddings else self).tokens

    @property
    def _execution(self) -> Execution:
        execution = self._outermost.execution
        serves = self._outermost is self or not obstacle_to(execution.kernel, self.config, execution)
        return execution if serves else dataclasses.replace(execution, kernel="plain")

    def _randomness(self) -> Randomness:
        """Each use gets its own bits, so a task that runs the backbone twice drops different units."""
        if not self._outermost.has_variable("randomness", "source") or (self._role and self._role.frozen):
            return Randomness()
        randomness, uses = self._outermost.variables["randomness"]["source"]
        return randomness.fork(next(uses))

    @nn.nowrap
    def run(self, params: Params, function: Callable[..., T], *args: Any, noise: Randomness | None = None) -> T:
        """`function(network, *args)` with these parameters; dropout is on if there is `noise`, a `Randomness`."""
        return self._apply(params, function, args, noise, False)

    @nn.nowrap
    def loss(
        self, params: Params, task: Any, batch: Any, randomness: Randomness | None = None
    ) -> tuple[Array, dict[str, Term]]:
        """The task's loss and its terms, with those that blocks have sown into the collection `losses`."""
        terms, sown = self._apply(params, task.loss, (batch,), randomness, "losses")
        frozen = {each.part for each in self.auxiliary if each.frozen}
        reported = summed_terms({part: tree for part, tree in sown.get("losses", {}).items() if part not in frozen})
        require(
            not terms.keys() & reported.keys(),
            f"A block and the task both have a term among {', '.join(reported)}; rename one.",
        )
        return weighted_loss(terms | reported), terms | reported

    @nn.nowrap
    def _apply(
        self, params: Params, function: Any, args: Any, randomness: Randomness | None, mutable: Any, **collections: Any
    ) -> Any:
        variables = {"params": with_whole_tables(params, self.execution.mesh), **collections}
        if randomness:
            variables["randomness"] = {"source": (randomness, itertools.count())}
        with jax.default_matmul_precision(self.execution.matmul_precision), traced_for(self.execution.mesh):
            return nn.apply(function, self, mutable=mutable)(variables, *args)

    @nn.nowrap
    def initial_params(self, seed: Array | int, function: Callable[..., Any], *args: Any) -> Params:
        """Fresh values for the parts that `function(network, *args)` uses."""
        key = jax.random.key(seed, impl="threefry2x32")  # the same values on any mesh
        return nn.init(function, self, mutable="params")(key, *args)["params"]  # type: ignore[return-value]


def mean_state(states_BTD: Array, lengths_B: Array) -> Array:
    real_BT1 = jnp.arange(states_BTD.shape[1])[:, None] < lengths_B[:, None, None]
    return (states_BTD * real_BT1).sum(axis=1, dtype=jnp.float32) / jnp.maximum(lengths_B, 1)[:, None]


def parameter_shapes(config: Config) -> Params:
    """Every part that the configuration allows, apart from a task's head."""
    return _all_params.eval_shape(config)


@functools.partial(jax.jit, static_argnums=0)  # which keeps the shapes for as long as JAX keeps a user's traces
def _all_params(config: Config) -> Params:
    def use_everything(network: Network) -> None:
        states_BTD = network(jnp.zeros((1, 1), jnp.int32))
        network.logits(states_BTD[..., : config.token_width])
        network.order(network.pool(states_BTD, jnp.ones(1, jnp.int32)))

    return Network(config).initial_params(0, use_everything)


def count_parameters(config: Config, heads: bool = False) -> int:
    """Counts parameters as the papers do: BERT's include the pooler and, with `heads`, the MLM and NSP heads."""
    left_out = {"order"} if config.family == "gpt" else set() if heads else {"transform", "lm", "order"}
    parts = [part for name, part in parameter_shapes(config).items() if name not in left_out]
    return sum(leaf.size for leaf in jax.tree.leaves(parts))


def tokens_per_compile(config: Config) -> float:
    """How many tokens a CPU computes in the time that it takes to compile for one more shape, training or not."""
    return _FLOPS_PER_COMPILED_LAYER * (config.layers + 1) / max(1, training_flops(config, 1, 0))


def training_flops(config: Config, length: int, predicted: int) -> float:
    """Of one row, forward and backward, with `predicted` positions scored over the vocabulary.

    6 for each weight of the backbone's matrices and each position; 6 x width x vocabulary for each predicted one; and
    12 x heads x head size for each query and each key that it may see. Recomputation and masked scores do not count.
    """
    shapes = parameter_shapes(config)
    reader, body, transform, head = (
        sum(leaf.size for name, leaf in flatten(shapes.get(part, {})).items() if name.endswith("kernel"))
        for part in ("tokens", "backbone", "transform", "lm")
    )
    # A character filter is applied at each place in a word, and is already counted for one.
    reader += sum(
        shapes["tokens"][f"filters_{width}"]["kernel"].size * (config.word_bytes - width)
        for width in range(1, len(config.filters) + 1)
    )
    bands = [min(length, config.layer(layer).window or length) for layer in range(config.layers)]
    pairs = sum(band * length - band * (band - 1) // 2 for band in bands)
    if config.attention == "bidirectional":
        pairs = 2 * pairs - config.layers * length
    output = transform + head + config.token_width * config.vocab_size
    attention = 2 * config.heads * config.head_size * pairs * config.attends
    return 6.0 * ((reader + body) * length + output * predicted + attention)
