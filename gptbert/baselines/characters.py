"""ELMo's character CNN. Token ids only carry the spelling: a word's pieces are joined again, and read as bytes.

Axes: B rows, T positions or words, L a piece's bytes, W a word's bytes, V vocabulary, F filters, E token width.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gptbert.nn.config import Config
from gptbert.text.spellings import PAD, WORD_END, WORD_START, Spellings

_BYTE_WIDTH = 16
_HIGHWAYS = 2


def word_starts(spellings: Spellings, tokens_BT: Array, lengths_B: Array | None) -> Array:
    index_T, joins_BT = jnp.arange(tokens_BT.shape[1]), jnp.asarray(spellings.continues_V)[tokens_BT]
    joins_BT &= (index_T > 0) & ~jnp.roll(jnp.asarray(spellings.is_mark_V)[tokens_BT], 1, axis=1)
    return ~joins_BT if lengths_B is None else ~joins_BT | (index_T >= lengths_B[:, None])


def spelt_words(spellings: Spellings, tokens_BT: Array, starts_BT: Array, size: int) -> Array:
    """[B, T, W]: the bytes of a row's first word, its second and so on, between marks. A long one loses its end."""
    bytes_BTL = jnp.asarray(spellings.bytes_VL)[tokens_BT].astype(jnp.int32)
    sizes_BT, words_BT = (bytes_BTL != PAD).sum(axis=-1), jnp.cumsum(starts_BT, axis=1) - 1
    before_BT = jnp.cumsum(sizes_BT, axis=1) - sizes_BT
    places_BTL = (before_BT - jax.lax.cummax(before_BT * starts_BT, axis=1))[..., None] + jnp.arange(bytes_BTL.shape[2])
    # Padding is the largest id, so it gives way to the bytes of the word's next piece.
    cells = (jnp.arange(len(tokens_BT))[:, None, None], words_BT[..., None], places_BTL)
    inner_BTW = jnp.full((*tokens_BT.shape, size - 2), PAD).at[cells].min(bytes_BTL, mode="drop")
    words_BTW = jnp.pad(inner_BTW, ((0, 0), (0, 0), (1, 1)), constant_values=PAD).at[..., 0].set(WORD_START)
    return jnp.where(jnp.arange(size) == (words_BTW != PAD).sum(axis=-1, keepdims=True), WORD_END, words_BTW)


class Characters(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, spellings: Spellings, tokens_BT: Array, lengths_B: Array | None, dtype: jnp.dtype
    ) -> tuple[Array, Array]:
        """Each token gets its word's vector. Also where words start."""
        config, starts_BT = self.config, word_starts(spellings, tokens_BT, lengths_B)
        words_BTW = spelt_words(spellings, tokens_BT, starts_BT, config.word_bytes)
        table = nn.Embed(PAD + 1, _BYTE_WIDTH, dtype, embedding_init=nn.initializers.normal(0.6), name="bytes")
        bytes_BTWC, found = table(words_BTW), []
        for width, filters in enumerate(config.filters, 1):
            places = bytes_BTWC.shape[2] - width + 1
            # A product with shifted copies, which runs far faster than so narrow a convolution.
            windows = jnp.concatenate([bytes_BTWC[:, :, at : at + places] for at in range(width)], axis=-1)
            found.append(jax.nn.relu(nn.Dense(filters, dtype=dtype, name=f"filters_{width}")(windows).max(axis=2)))
        x_BTF = jnp.concatenate(found, axis=-1)
        for layer in range(_HIGHWAYS):
            gate_BTF, news_BTF = (
                nn.Dense(x_BTF.shape[-1], dtype=dtype, name=f"highway_{layer}_{part}")(x_BTF) for part in ("gate", "up")
            )
            x_BTF += jax.nn.sigmoid(gate_BTF - 2) * (jax.nn.relu(news_BTF) - x_BTF)
        words_BTE = nn.Dense(config.token_width, dtype=dtype, name="projection")(x_BTF)
        return jnp.take_along_axis(words_BTE, jnp.cumsum(starts_BT, axis=1)[..., None] - 1, axis=1), starts_BT
