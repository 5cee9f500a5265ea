"""Which items share a row: the best of a few methods, and a bound on what any could do."""

from collections.abc import Callable, Sequence

import numpy as np

from mmprep.pack.binpack.best_fit import Ints, ascending, best_fit
from mmprep.pack.binpack.cutting_stock import cutting_stock
from mmprep.pack.binpack.multi_budget import spread

_GOOD_ENOUGH = 1.004
"""With no more rows than this times the bound, nothing else is tried."""
_FEW = 100
"""For fewer items, importing the solver is not worth its half second."""
_FEW_TWINS = 0.01
_LAYERS = 8
_PRICE_OF_LAYERS = 1.005


def arrange(needs: Sequence[Ints], capacities: Sequence[int]) -> Ints:
    """Each item's row, from 0 without gaps. The first need is the length, and is above 0."""
    lengths, capacity = needs[0], capacities[0]
    row_of = best_fit(lengths, capacity)
    if len(lengths) >= _FEW and _has_slack(row_of, needs[:1], capacities[:1]):
        row_of = min(row_of, renumbered(cutting_stock(lengths, capacity)), key=np.max)

    over = overfull(row_of, needs[1:], capacities[1:])
    if over.any():
        # A budget that few rows pass should not cost the others their tight fit.
        again, table, limits = over[row_of], np.stack(needs), np.array(capacities)
        row_of[again] = len(over) + spread(table[:, again], limits)
        row_of = renumbered(row_of)
        if not over.all() and _has_slack(row_of, needs, capacities):
            row_of = min(row_of, renumbered(spread(table, limits)), key=np.max)
    return row_of


def arrange_repeats(
    arranged: Callable[[Ints | slice], Ints],
    lengths: Ints,
    samples: Ints,
    random: np.random.Generator,
) -> Ints:
    """Each item's row, where items with one number in `samples` are copies of each other.

    `arranged` gives the rows of any of the items.

    Copies have one length, so they tend to share a row, and would be trained on in the same step.
    If many do, they are dealt into layers that are arranged singly, unless that costs much room.
    """
    row_of = arranged(slice(None))
    pairs = np.sort(row_of.astype(np.int64) << 32 | samples)
    if np.count_nonzero(pairs[1:] == pairs[:-1]) <= _FEW_TWINS * len(samples):
        return row_of
    uses = np.bincount(samples)
    layers, layer_of = min(int(uses.max()), _LAYERS), np.empty(len(samples), np.int8)
    # Each sample's copies go to consecutive layers from a random one, so all layers are alike.
    turns = np.arange(len(samples)) + random.integers(layers, size=len(uses)).repeat(uses)
    layer_of[ascending(samples)] = turns % layers
    layered, rows = np.empty_like(row_of), 0
    for layer in range(layers + 1):
        if len(items := np.flatnonzero(layer_of == layer)):
            row_in_layer = arranged(items)
            layered[items], rows = rows + row_in_layer, rows + int(row_in_layer.max()) + 1
            # The emptiest row of each layer goes into one further layer.
            layer_of[items[row_in_layer == np.bincount(row_in_layer, lengths[items]).argmin()]] = (
                layers
            )
    layered = renumbered(layered)
    return layered if layered.max() <= row_of.max() * _PRICE_OF_LAYERS else row_of


def fewest_rows(needs: Sequence[Ints], capacities: Sequence[int]) -> int:
    """No arrangement has fewer.

    Beside the plain sum, this uses Fekete and Schepers' rounding: if no more than k items of some
    size fit into a row, each may be counted as 1/k of it.

    >>> fewest_rows([np.array([4] * 10)], [10])
    5
    """
    bounds = []
    for need, capacity in zip(needs, capacities, strict=True):
        sizes, counts = np.unique(need, return_counts=True)
        sizes = sizes.astype(np.int64)
        bounds.append(-(-int(sizes @ counts) // capacity))
        for k in range(1, 21):
            whole, rest = np.divmod(sizes * (k + 1), capacity)
            counted = whole * np.where(rest, k + 1, k)
            bounds.append(-(-int(counted @ counts) // (k * (k + 1))))
    return max(bounds)


def overfull(row_of: Ints, needs: Sequence[Ints], capacities: Sequence[int]) -> Ints:
    """Whether each row passes a capacity."""
    over = np.zeros(row_of.max() + 1, bool)
    for need, most in zip(needs, capacities, strict=True):
        over |= np.bincount(row_of, need) > most
    return over


def _has_slack(row_of: Ints, needs: Sequence[Ints], capacities: Sequence[int]) -> bool:
    return int(row_of.max()) + 1 > fewest_rows(needs, capacities) * _GOOD_ENOUGH


def renumbered(row_of: Ints) -> Ints:
    used = np.zeros(row_of.max() + 1, bool)
    used[row_of] = True
    return np.take(used.cumsum(dtype=np.int32) - 1, row_of)
