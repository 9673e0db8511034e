"""Several documents in one row, each of which attends only to itself. Axes: B rows, T positions."""

import numpy as np

from gptbert.data.tokens.layout import END, WORD
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require
from gptbert.tasks.base import Batch

ISOLATION_HELP = "Mask attention across packed documents, and restart positions in each. For causal or masked LM."


def require_documents(stream: Stream) -> None:
    require(
        stream.cache.reading is not None or stream.cache.documents > 1,
        f"isolate_documents has no effect, as the tokenizer's end token divides nothing in {stream.cache.source}; "
        "give --no-isolate-documents, or the text.",
    )


def isolated(opens_BT: np.ndarray) -> Batch:
    """Each token's document and its position there, given where documents begin."""
    index_T = np.arange(opens_BT.shape[1], dtype=np.int32)
    positions_BT = index_T - np.maximum.accumulate(opens_BT * index_T, axis=1)
    return {"documents": np.cumsum(opens_BT, axis=1, dtype=np.int32), "positions": positions_BT}


def framed_documents(windows: Windows, seq_len: int, opening: int, closing: int) -> tuple[Batch, np.ndarray]:
    """[CLS] a [SEP] [CLS] b [SEP] and so on; and where words start.

    The stream has no place for a later [CLS], so a row loses a token for each: at its start or its end, by a coin.
    """
    ids_BT, flags_BT, lengths_B = windows.read(seq_len - 2)
    ends_BT = flags_BT & END > 0
    kept_BT = ~ends_BT & (np.arange(seq_len - 2) < lengths_B[:, None])

    def places_of(kept_BT: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts_BT = kept_BT & np.diff(kept_BT, axis=1, prepend=False)
        return (np.cumsum(kept_BT + 2 * firsts_BT, axis=1) - 2) * kept_BT, firsts_BT

    places_BT, _ = places_of(kept_BT)
    over_B1 = places_BT.max(axis=1, keepdims=True) - (seq_len - 2)
    kept_BT &= np.where(windows.uniform("cut side")[:, None] < 0.5, places_BT > over_B1, places_BT <= seq_len - 2)
    places_BT, firsts_BT = places_of(kept_BT)

    tokens_BT = np.zeros((len(ids_BT), seq_len), np.int32)
    opens_BT, words_BT = np.zeros((2, *tokens_BT.shape), bool)
    rows, places = np.nonzero(kept_BT)[0], places_BT[kept_BT]
    tokens_BT[rows, places + 1] = closing  # a token of the same document then takes its place
    tokens_BT[rows, places], words_BT[rows, places] = ids_BT[kept_BT], flags_BT[kept_BT] & WORD > 0
    opens_BT[rows, places - 1] = firsts_BT[kept_BT]
    tokens_BT[opens_BT] = opening
    lengths_B = ((places_BT.max(axis=1) + 2) * kept_BT.any(axis=1)).astype(np.int32)
    return {"tokens": tokens_BT, "lengths": lengths_B, **isolated(opens_BT)}, words_BT
