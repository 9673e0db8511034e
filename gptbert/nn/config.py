"""What a model is (`Config`), and how it is computed (`Execution`)."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from gptbert.errors import require
from gptbert.settings import check_fields, setting
from gptbert.store.code import is_plain

Direction = Literal["causal", "right-to-left", "bidirectional"]
Precision = Literal["bfloat16", "float32"]
Kernel = Literal["plain", "cudnn", "splash"]

_LARGEST = 2**31 - 1  # JAX indexes an axis with 32-bit integers


class Layer(NamedTuple):
    """What may differ between the layers of one model."""

    window: int | None = None
    rope_base: float | None = None  # None is the configuration's `rope_base`
    attention_norm: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """An architecture. The defaults are GPT-2's."""

    name: str = dataclasses.field(default="custom", metadata={"python": "A label, which changes nothing else."})
    recipe: Any = dataclasses.field(
        default=None, repr=False, compare=False, metadata={"python": "The default hyperparameters, set by `preset`."}
    )
    family: Literal["gpt", "bert"] = setting("gpt", python="Chooses the kind of vocabulary and the fine-tuning format.")
    vocab_size: int = setting(50257, "The size of a vocabulary that is trained on the data.", low=1)
    context: int = setting(1024, "The maximum sequence length.", low=1, high=_LARGEST)
    layers: int = setting(12, "The number of Transformer blocks, or of LSTM layers.", low=1, high=1000)
    width: int = setting(768, "The hidden size.", low=1, high=_LARGEST)
    heads: int = setting(12, "The number of attention heads.", low=1)
    kv_heads: int | None = setting(None, "Fewer heads for keys and values: grouped-query attention.", low=1)
    head_width: int | None = setting(None, "The size of each head, if not width / heads.", low=1)
    mlp_width: int | None = setting(
        None, "The MLP's intermediate size: 4 x width, or 8/3 x width if it is gated.", low=1, high=_LARGEST
    )

    attention: Direction = setting("causal", "The attention mask.")
    window: int | None = setting(None, "Layers that are not global use local attention, with this window.", low=1)
    global_every: int = setting(2, "With a window, layers 0, N, 2N and so on stay global.", low=2)
    positions: Literal["learned", "rope", "none"] = setting(
        "learned", "Position embeddings, rotary attention, or neither."
    )
    position_offset: int = dataclasses.field(
        default=0, metadata={"python": "Unused rows at the start of the position embeddings. RoBERTa has 2."}
    )
    rope_base: float = setting(10_000.0, "Base of RoPE's wavelengths.", low=1)
    local_rope_base: float | None = setting(None, "Another base for the local layers.", low=1)
    rope_fraction: float = setting(1.0, "The part of each head that RoPE rotates.", low=0, high=1)
    segments: int = setting(0, "The number of segment (token type) embeddings.", low=0)
    norm: Literal["layer", "rms"] = setting("layer", "LayerNorm or RMSNorm.")
    norm_position: Literal["pre", "post"] = setting("pre", "Pre-norm (GPT-2) or post-norm (GPT-1, BERT).")
    norm_eps: float = setting(1e-5, "The norms' epsilon.", low=0)
    embedding_norm: bool = setting(False, "Normalise the sum of the embeddings.")
    first_attention_norm: bool = setting(True, "Layer 0 has an attention norm. ModernBERT's has none.")
    qk_norm: bool = setting(False, "Normalise each head's queries and keys.")
    parallel_block: bool = setting(False, "Attention and the MLP read the same input, as in GPT-NeoX.")
    activation: Literal["gelu", "gelu-tanh", "relu", "silu", "swiglu"] = setting(
        "gelu-tanh", "Exact GELU, its tanh form, ReLU or SiLU. swiglu is short for a gated SiLU."
    )
    gated: bool | None = setting(None, "The MLP is a gated linear unit: with GELU, this is GeGLU.")
    bias: bool = setting(True, "Biases in dense layers and norms.")

    tied_output: bool = setting(True, "The output layer shares the token embeddings.")
    output_bias: bool = setting(False, "A bias on the logits.")
    output_transform: bool = setting(False, "BERT's dense layer, GELU and norm before the output layer.")
    head_transform: bool = setting(False, "Task heads read through that transform too, as in ModernBERT.")
    head_bias: bool = setting(True, "A bias in a task's head. Llama's classifiers have none.")
    pooler: bool = setting(False, "BERT's dense layer and tanh on the pooled position.")
    pooler_activation: Literal["tanh", "relu", "gelu"] = setting(
        "tanh", python="DistilBERT's classifiers have ReLU, and EuroBERT's GELU."
    )
    pair_separators: int = setting(1, python="Separator tokens between the texts of a pair. RoBERTa has 2.", low=1)

    mean_pooled: bool = setting(False, "Use mean pooling for heads that read a whole text.")
    masks_from_previous: bool = setting(
        False, python="A masked token is predicted from the position before it. Pretraining sets this."
    )

    cells: int | None = setting(
        None, "The cell size of each LSTM layer, whose output is then projected to the width.", low=1
    )
    filters: tuple[int, ...] = setting((), "ELMo's character filters of width 1, 2, 3 and so on.", low=1)
    word_bytes: int = setting(
        50, "The bytes of a word that ELMo reads, its two boundary symbols included.", low=3, high=50
    )

    dropout: float = setting(0.1, python="Dropout on embeddings, residual branches and heads.", low=0, high=0.999)
    attention_dropout: float = setting(0.1, python="Dropout on the attention weights.", low=0, high=0.999)

    init_std: float = setting(0.02, "Standard deviation of initial weights.", low=0)
    init_truncated: bool = setting(False, "Cut initial weights off at two standard deviations, as BERT does.")
    init_depth_scaled: bool = setting(True, "Divide residual projections by sqrt(2 x layers), as GPT-2 does.")
    init_positions: Literal["normal", "half", "sinusoid"] = setting(
        "half", "Position embeddings start like other weights, at half that scale (GPT-2), or as sinusoids."
    )

    block: type | None = dataclasses.field(default=None, metadata={"python": "A Flax module in place of `Block`."})
    block_options: Any = dataclasses.field(  # kept as sorted pairs, so that it can be hashed
        default=(), metadata={"python": "A dictionary of plain values for the block's own fields."}
    )
    backbone: type | None = dataclasses.field(
        default=None, metadata={"python": "A Flax module in place of `Transformer`."}
    )

    def __post_init__(self) -> None:
        check_fields(self)
        options = {name: as_tuples(value) for name, value in sorted(dict(self.block_options).items())}
        object.__setattr__(self, "block_options", tuple(options.items()))
        unknown = options.keys() - getattr(self.block, "__dataclass_fields__", {}).keys()
        require(not unknown, f"block_options has {', '.join(sorted(unknown))}, but the block has no such field.")
        require(
            is_plain(self.block_options),
            "block_options are saved with the model, so give only numbers, texts, None and tuples of those.",
        )
        require(self.width % self.heads == 0, f"width {self.width} must be a multiple of heads {self.heads}.")
        require(self.heads % self.key_heads == 0, f"heads {self.heads} must be a multiple of kv_heads {self.kv_heads}.")
        require(
            self.positions != "rope" or (self.rope_size and self.rope_size % 2 == 0),
            f"RoPE needs an even width / heads (or head_width), times rope_fraction; that is {self.rope_size}.",
        )
        require(self.window is None or self.layers > 1, "Layer 0 is global, so window needs two or more layers.")
        require(self.norm_position == "pre" or not self.parallel_block, "parallel_block needs norm_position pre.")
        require(self.gated is not False or self.activation != "swiglu", "swiglu is gated; set activation to silu.")
        require(self.output_transform or not self.head_transform, "head_transform needs output_transform.")
        require(self.width % self._parts == 0, f"width {self.width} must be a multiple of {self._parts}.")
        require(
            len(self.filters) <= self.word_bytes, f"word_bytes must be at least {len(self.filters)}, the widest filter."
        )
        reads_words = "filters" in getattr(self.backbone, "fields", ())
        require(bool(self.filters) == reads_words, "ELMo needs filters, and no other backbone takes them.")

    @property
    def _parts(self) -> int:
        return getattr(self.backbone, "parts", 1)

    @property
    def token_width(self) -> int:
        """Of a token's vector, and of the output layer's input."""
        return self.width // self._parts

    @property
    def attends(self) -> bool:
        return getattr(self.backbone, "attends", True)

    @property
    def _reads_spellings(self) -> bool:
        """The backbone has its own `reader` of whole words, in place of a table of tokens."""
        return hasattr(self.backbone, "reader")

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def rope_size(self) -> int:
        return int(self.head_size * self.rope_fraction)

    @property
    def is_gated(self) -> bool:
        return self.gated or self.activation == "swiglu"

    @property
    def inner_width(self) -> int:
        gated = -(-8 * self.width // (3 * 64)) * 64  # three matrices of this size weigh as much as GELU's two
        return self.mlp_width or (gated if self.is_gated else 4 * self.width)

    def layer(self, index: int) -> Layer:
        """The Transformer, the FLOP count and export all ask here."""
        if self.window and index % self.global_every:
            return Layer(self.window, self.local_rope_base)
        return Layer(attention_norm=self.first_attention_norm or index > 0)


def as_tuples(value: Any) -> Any:
    """JSON gives tuples back as lists."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """Choices that change speed and memory, and results only by rounding."""

    dtype: Any = jnp.dtype("float32")
    kernel: Kernel = "plain"
    query_chunk: int = 128  # plain attention takes this many queries at a time; with 0 it stores its whole matrix
    scan: bool = False
    remat: bool = False
    logits_bytes: int = 2**28  # on each device
    mesh: Mesh | None = None

    @property
    def is_fused(self) -> bool:
        return self.kernel != "plain"

    @property
    def matmul_precision(self) -> str:
        """TPUs and recent GPUs round float32 operands unless told not to."""
        return "highest" if self.dtype == jnp.float32 else "default"
