"""Choosing the positions to mask.

A row is tiled with units (tokens, words, or runs of words), which are taken in random order until a budget of tokens
is spent. The budget is the same for every kind of unit. To meet it the last run of words may be cut short, as in
ALBERT and SpanBERT, but never inside a word or below the shortest length asked for.
Axes: B rows, T positions, U units or parts.
"""

from typing import NamedTuple

import numpy as np

from gptbert.data.tokens.order import Windows


class Candidates(NamedTuple):
    parts_BT: np.ndarray  # each token's part, which is taken whole or not at all; -1 for none
    priority_BU: np.ndarray  # the lowest part goes first
    free_BU: np.ndarray  # whether a part may be taken without the one before it


def number_units(starts_BT: np.ndarray, maskable_BT: np.ndarray) -> np.ndarray:
    """Each token's unit, or -1. No unit runs across a token that cannot be masked."""
    starts_BT = starts_BT | np.diff(maskable_BT, axis=1, prepend=False)
    return np.where(maskable_BT, np.cumsum(starts_BT & maskable_BT, axis=1) - 1, -1)


def whole_units(units_BT: np.ndarray, windows: Windows) -> Candidates:
    return Candidates(units_BT, windows.uniform("units", units_BT.shape[1]), np.ones(units_BT.shape, bool))


def runs_of_words(
    words_BT: np.ndarray, lengths: tuple[int, ...], weights: np.ndarray, windows: Windows
) -> tuple[np.ndarray, Candidates]:
    """Units of neighbouring words, their lengths drawn by `weights`; and the parts in which they may be taken."""
    (rows, size), shortest, lead = words_BT.shape, min(lengths), 4 * max(lengths)
    draws_BU = windows.uniform("unit lengths", (size + lead) // shortest + 1)
    lengths_BU = np.array(lengths)[np.searchsorted(np.cumsum(weights)[:-1] / weights.sum(), draws_BU, "right")]
    # The tiling begins a random distance before the row, so that no word is always the first of its unit.
    edges_BU = np.cumsum(lengths_BU, axis=1) - 1 - (windows.uniform("phase") * lead).astype(int)[:, None]
    opens = np.zeros((rows, size + 2), bool)
    np.put_along_axis(opens, np.clip(edges_BU, -1, size), True, axis=1)
    first_piece_BT = np.diff(words_BT, axis=1, prepend=-1) > 0
    units_BT = number_units(first_piece_BT & _lookup(opens, words_BT), words_BT >= 0)

    # A unit that a segment's edge has made too short is left out, unless the row has no other.
    words_BU = _sizes(units_BT, first_piece_BT)
    long_BT = (_lookup(words_BU, units_BT) >= shortest) & (units_BT >= 0)
    allowed_BT = long_BT | (units_BT >= 0) & ~long_BT.any(axis=1, keepdims=True)

    # A unit grows a word at a time from its first words or, so that cuts favour neither side, from its last.
    after_BT = _lookup(np.cumsum(words_BU, axis=1), units_BT) - 1 - words_BT
    rank_BT = np.where(windows.uniform("side")[:, None] < 0.5, after_BT, _lookup(words_BU, units_BT) - 1 - after_BT)
    growth_BT = np.maximum(0, rank_BT + 1 - shortest)
    priority_BT = _lookup(windows.uniform("units", size), units_BT) + growth_BT * 2.0**-44
    parts_BT = number_units(np.diff(priority_BT, axis=1, prepend=-1) != 0, allowed_BT)
    priority_BU, free_BU = np.ones((rows, size + 1)), np.zeros((rows, size + 1), bool)  # the last column takes -1
    np.put_along_axis(priority_BU, parts_BT, priority_BT, axis=1)
    np.put_along_axis(free_BU, parts_BT, growth_BT == 0, axis=1)
    return units_BT, Candidates(parts_BT, priority_BU[:, :size], free_BU[:, :size])


def choose(candidates: Candidates, budget_B: np.ndarray, capacity: int, windows: Windows) -> np.ndarray:
    parts_BT, order_BU = candidates.parts_BT, np.argsort(candidates.priority_BU, axis=1)
    sizes_BU = _lookup(_sizes(parts_BT, parts_BT >= 0), order_BU)
    taken_BU = np.cumsum(sizes_BU, axis=1) <= budget_B[:, None]
    left_B1 = budget_B[:, None] - (sizes_BU * taken_BU).sum(axis=1, keepdims=True)
    free_BU = _lookup(candidates.free_BU, order_BU) & (sizes_BU > 0)
    while (fitting_BU := free_BU & ~taken_BU & (sizes_BU <= left_B1)).any():
        fitting_BU &= np.cumsum(sizes_BU * fitting_BU, axis=1) <= left_B1
        taken_BU |= fitting_BU
        left_B1 = left_B1 - (sizes_BU * fitting_BU).sum(axis=1, keepdims=True)

    # Where every remaining part is too large, the smallest is taken with the chance that makes the mean count right.
    spare_BU = np.where(free_BU & ~taken_BU, sizes_BU, 2**30)
    smallest_B, left_B = spare_BU.min(axis=1), left_B1[:, 0]
    extra_B = (windows.uniform("last unit") * smallest_B < left_B) & (budget_B - left_B + smallest_B <= capacity)
    taken_BU[extra_B, spare_BU.argmin(axis=1)[extra_B]] = True

    chosen_BU = np.empty_like(taken_BU)
    np.put_along_axis(chosen_BU, order_BU, taken_BU, axis=1)
    return _lookup(chosen_BU, parts_BT) & (parts_BT >= 0)


def _lookup(table_BU: np.ndarray, indices_BT: np.ndarray) -> np.ndarray:
    """`take_along_axis`, several times faster. An index of -1 gives a value without meaning."""
    return np.take(table_BU, indices_BT + table_BU.shape[1] * np.arange(len(table_BU))[:, None])


def _sizes(units_BT: np.ndarray, counted_BT: np.ndarray) -> np.ndarray:
    """How many counted tokens each unit has, as [B, U] with U = T."""
    rows, size = units_BT.shape
    cells = (units_BT + size * np.arange(rows)[:, None])[counted_BT]
    return np.bincount(cells, minlength=rows * size).reshape(rows, size)
