"""Choosing the positions to mask.

A row is tiled with units (tokens, words, or runs of words), and whole units are drawn until a budget of tokens is
spent. The budget is the same for every kind of unit. Axes: B rows, T positions, U units.
"""

import numpy as np

from gptbert.data.order import Windows


def number_units(starts_BT: np.ndarray, maskable_BT: np.ndarray) -> np.ndarray:
    """Each token's unit, or -1. No unit runs across a token that cannot be masked."""
    starts_BT = starts_BT | np.diff(maskable_BT, axis=1, prepend=False)
    return np.where(maskable_BT, np.cumsum(starts_BT & maskable_BT, axis=1) - 1, -1)


def runs_of_words(words_BT: np.ndarray, lengths: tuple[int, ...], weights: np.ndarray, windows: Windows) -> np.ndarray:
    """Units of whole neighbouring words, their lengths drawn by `weights`."""
    (rows, size), lead = words_BT.shape, 4 * max(lengths)
    draws_BU = windows.uniform("unit lengths", (size + lead) // min(lengths) + 1)
    lengths_BU = np.array(lengths)[np.searchsorted(np.cumsum(weights)[:-1] / weights.sum(), draws_BU, "right")]
    # The tiling begins a random distance before the row, so that no word is always the first of its unit.
    edges_BU = np.cumsum(lengths_BU, axis=1) - 1 - (windows.uniform("phase") * lead).astype(int)[:, None]
    opens = np.zeros((rows, size + 2), bool)
    np.put_along_axis(opens, np.clip(edges_BU, -1, size), True, axis=1)
    first_piece_BT = np.diff(words_BT, axis=1, prepend=-1) > 0
    units_BT = number_units(first_piece_BT & np.take_along_axis(opens, words_BT, axis=1), words_BT >= 0)
    # A unit that a segment's edge has cut to a length not asked for is left out, unless the row has no other.
    allowed_BT = np.take_along_axis(np.isin(_sizes(units_BT, first_piece_BT), lengths), units_BT, axis=1)
    allowed_BT &= units_BT >= 0
    return np.where(allowed_BT | ~allowed_BT.any(axis=1, keepdims=True), units_BT, -1)


def choose(units_BT: np.ndarray, budget_B: np.ndarray, capacity: int, windows: Windows) -> np.ndarray:
    """Takes units in random order, passing over those that no longer fit."""
    sizes_BU = _sizes(units_BT, units_BT >= 0)
    order_BU = np.argsort(windows.uniform("units", sizes_BU.shape[1]), axis=1)
    sizes_BU = np.take_along_axis(sizes_BU, order_BU, axis=1)
    taken_BU, left_B1 = np.zeros(sizes_BU.shape, bool), budget_B[:, None]
    while (fitting_BU := ~taken_BU & (sizes_BU > 0) & (sizes_BU <= left_B1)).any():
        fitting_BU &= np.cumsum(sizes_BU * fitting_BU, axis=1) <= left_B1
        taken_BU |= fitting_BU
        left_B1 = left_B1 - (sizes_BU * fitting_BU).sum(axis=1, keepdims=True)

    # Where every remaining unit is too large, the smallest is taken with the chance that makes the mean count right.
    spare_BU = np.where(taken_BU | (sizes_BU == 0), 2**30, sizes_BU)
    smallest_B, left_B = spare_BU.min(axis=1), left_B1[:, 0]
    extra_B = (windows.uniform("last unit") * smallest_B < left_B) & (budget_B - left_B + smallest_B <= capacity)
    taken_BU[extra_B, spare_BU.argmin(axis=1)[extra_B]] = True

    chosen_BU = np.empty_like(taken_BU)
    np.put_along_axis(chosen_BU, order_BU, taken_BU, axis=1)
    return np.take_along_axis(chosen_BU, units_BT, axis=1) & (units_BT >= 0)


def _sizes(units_BT: np.ndarray, counted_BT: np.ndarray) -> np.ndarray:
    """How many counted tokens each unit has, as [B, U] with U = T."""
    rows, size = units_BT.shape
    cells = (units_BT + size * np.arange(rows)[:, None])[counted_BT]
    return np.bincount(cells, minlength=rows * size).reshape(rows, size)
