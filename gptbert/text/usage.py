"""How a vocabulary is used, beyond its tokens and their roles. A released model's files declare this."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gptbert.errors import require


class Frame(NamedTuple):
    """The special tokens before a text, between the texts of a pair, and at the end."""

    opening: tuple[int, ...] = ()
    middle: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    second_segment: int = 1  # RoBERTa has only segment 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Usage:
    truncation_side: Literal["left", "right"] = "right"  # where a text that is too long loses tokens
    mask_keeps_space: bool = False  # otherwise the space before a mask belongs to the hidden token

    # These hold only for the weights that came with the vocabulary.
    frame: Frame | None = None  # None is the usual format of the model's family
    bos: int | None = None  # opens a document, where the end token does not
    stops: tuple[int, ...] = ()  # end generation, as the end token does
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of transformers, to write back on export

    recorded: bool = True  # false for a vocabulary that was stored without its usage

    def __post_init__(self) -> None:
        require(
            self.truncation_side in ("left", "right"),
            f"The tokenizer's truncation_side is {self.truncation_side!r}; it must be left or right.",
        )

    @classmethod
    def read(cls, stored: dict[str, Any] | None) -> Self:
        if stored is None:
            return cls(recorded=False)
        frame = stored["frame"] and Frame._make([*map(tuple, stored["frame"][:3]), stored["frame"][3]])
        fields: dict[str, Any] = stored | {"frame": frame, "stops": tuple(stored["stops"])}
        return cls(**fields)

    def cut(self, ids: np.ndarray, length: int) -> np.ndarray:
        return ids[max(0, len(ids) - length) :] if self.truncation_side == "left" else ids[:length]
