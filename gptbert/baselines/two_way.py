"""ELMo's objective: each word from those before it, and from those after it.

Axes: B rows, T positions.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from gptbert.baselines.recurrent import ELMo
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require
from gptbert.nn.network import Network
from gptbert.tasks.base import Batch, Layout, Objective, Term
from gptbert.text.tokenizer import spellings_of


@dataclasses.dataclass(frozen=True)
class TwoWay(Objective):
    """The targets are words. One that the vocabulary does not hold whole is read in full, and predicted as unknown."""

    uses_boundaries = False

    def check(self, layout: Layout, stream: Stream) -> None:
        require(
            layout.config.backbone is ELMo,
            "The two-way objective needs directions that never meet, or each sees its targets; use elmo.",
        )
        spellings_of(layout.tokenizer)
        require(layout.seq_len >= 4, f"seq_len is {layout.seq_len}; the two-way objective needs at least 4.")

    def stride(self, seq_len: int) -> int:
        return seq_len - 2

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        tokenizer, (ids, _, counts_B) = layout.tokenizer, windows.read(self.stride(layout.seq_len))
        index_T, spellings = np.arange(layout.seq_len), spellings_of(tokenizer)
        text_BT = (index_T > 0) & (index_T <= counts_B[:, None])
        tokens_BT = np.pad(ids, ((0, 0), (1, 1))) * text_BT
        tokens_BT[:, 0] = tokenizer.special("cls")
        tokens_BT[np.arange(len(ids)), counts_B + 1] = tokenizer.special("end")

        pieces_BT = spellings.continues_V[tokens_BT]
        starts_BT = ~pieces_BT | np.roll(spellings.is_mark_V[tokens_BT], 1, axis=1)
        ends_BT = np.roll(starts_BT, -1, axis=1)
        words_BT = np.where(starts_BT & ends_BT & ~pieces_BT, tokens_BT, tokenizer.special("unk"))
        # A word is predicted at the position before its first piece, and at the position after its last.
        return {
            "tokens": tokens_BT,
            "lengths": counts_B + 2,
            "targets": np.stack([np.roll(words_BT, -1, axis=1), np.roll(words_BT, 1, axis=1)], axis=1),
            "scored": np.stack([np.roll(starts_BT & text_BT, -1, 1), np.roll(ends_BT & text_BT, 1, 1)], axis=1),
        }

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        states_BTD = network(batch["tokens"], batch["lengths"])
        states_BTD = network.dropout(states_BTD, network.config.dropout, "output")
        rows, scored_B2T = len(states_BTD), batch["scored"]
        both = jnp.concatenate(jnp.split(states_BTD, 2, axis=-1), axis=1)
        total, losses = network.token_losses(both, batch["targets"].reshape(rows, -1), scored_B2T.reshape(rows, -1))
        totals, counts = (losses.reshape(scored_B2T.shape) * scored_B2T).sum(axis=(0, 2)), scored_B2T.sum(axis=(0, 2))
        each = {f"{way}_loss": Term(totals[i], counts[i], weight=0) for i, way in enumerate(("forward", "backward"))}
        return {"token_loss": Term(total, counts.sum()), **each}
