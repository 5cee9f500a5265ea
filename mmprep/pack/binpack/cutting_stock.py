"""Cutting stock: a linear program chooses which lengths share a row.

Best fit pairs long items with each other, and leaves gaps that nothing fills when short items are
scarce. The program sees only a histogram, so its cost does not grow with the corpus.
"""

import numpy as np
from numpy.typing import NDArray

from mmprep.pack.binpack.best_fit import Ints, ascending, best_fit

BUCKETS = 720
"""Lengths are rounded up to this many steps of a row. Halves to sixths stay exact."""
_SHORT = 24
"""Items below this fraction of a row stay out of the program, and fill its gaps afterwards."""
_ROUNDS = 40
_CLOSE_ENOUGH = 1.001
_DOUBTS = (0.001, 0.01, 0.1)
"""The noise on prices, in rows, with which partners are drawn."""


def cutting_stock(lengths: Ints, capacity: int) -> Ints:
    """Each item's row."""
    buckets = min(capacity, BUCKETS)
    size_of = (-(-np.arange(capacity + 1) * buckets // capacity)).astype(np.int16)
    size_of[: capacity // _SHORT + 1] = 0
    sizes = size_of[lengths]
    values, demand = np.unique(sizes[sizes > 0], return_counts=True)
    row_of = np.full(len(lengths), -1, np.int32)
    if len(values):
        patterns, uses = _solve(values.astype(np.int64), demand, buckets)
        order = ascending(sizes)[-demand.sum() :]
        row_of[order] = _deal(patterns, uses, demand)
        del order, sizes
    loads = np.zeros(row_of.max() + 2, lengths.dtype)  # The last is that of row -1.
    np.add.at(loads, row_of, lengths)
    left = np.flatnonzero(row_of < 0)
    row_of[left] = best_fit(lengths[left], capacity, capacity - loads[:-1])
    return row_of


def _solve(sizes: Ints, demand: Ints, capacity: int) -> tuple[Ints, NDArray[np.float64]]:
    """Patterns [patterns, sizes] and how often to use each, by column generation."""
    from scipy.optimize import linprog
    from scipy.sparse import csc_array

    patterns, random = np.diag(capacity // sizes), np.random.RandomState(0)
    # Pricing items by their size alone gives rows that are exactly full, which is a good start.
    fresh, _ = _dear_patterns(sizes, sizes / capacity, capacity, random)
    scale, least = demand.mean(), sizes @ demand / capacity
    found = [np.inf, np.inf]
    for _ in range(_ROUNDS):
        patterns = np.concatenate([patterns, fresh])
        result = linprog(
            np.ones(len(patterns)), -csc_array(patterns.T), -demand / scale, method="highs-ds"
        )
        prices = -result.ineqlin.marginals
        fresh, dearest = _dear_patterns(sizes, prices, capacity, random)
        # Farley's bound: no solution has fewer rows than this one over the dearest row's price.
        least = max(least, result.fun * scale / dearest)
        found.append(result.fun * scale)
        if found[-1] <= least * _CLOSE_ENOUGH or found[-3] <= found[-1] * _CLOSE_ENOUGH:
            break
        fresh = fresh[fresh @ prices > 1 + 1e-6]
    return patterns, result.x * scale


def _dear_patterns(
    sizes: Ints, prices: NDArray[np.float64], capacity: int, random: np.random.RandomState
) -> tuple[Ints, float]:
    """For each size, a few rows that hold it and have a high price; and the highest of any row."""
    worth = np.zeros(capacity + 1)
    best = np.zeros((capacity + 1, len(sizes)), np.int64)
    for room in range(sizes[0], capacity + 1):
        fitting = np.searchsorted(sizes, room, "right")
        offers = worth[room - sizes[:fitting]] + prices[:fitting]
        choice = offers.argmax()
        worth[room], best[room] = offers[choice], best[room - sizes[choice]]
        best[room, choice] += 1

    # The very best rows all want the same few sizes, which run out. So each size draws a partner
    # from among the good ones, and the knapsack fills the rest.
    rest = capacity - sizes[:, None] - sizes
    offers = np.where(rest >= 0, prices + worth[rest.clip(0)], -np.inf)
    one = np.eye(len(sizes), dtype=np.int64)
    patterns = [one + best[capacity - sizes]]
    first = np.flatnonzero(rest[:, 0] >= 0)
    for doubt in _DOUBTS:
        second = (offers + doubt * random.random_sample(offers.shape)).argmax(axis=1)[first]
        patterns.append(one[first] + one[second] + best[rest[first, second]])
    return np.concatenate(patterns), float(worth[capacity])


def _deal(patterns: Ints, uses: NDArray[np.float64], demand: Ints) -> Ints:
    """The rows of the items in order of size; -1 for those that whole patterns do not reach."""
    whole = np.floor(uses + 1e-6).astype(np.int64)
    left = np.maximum(demand - whole @ patterns, 0)
    for number in np.argsort(whole - uses, kind="stable")[: np.count_nonzero(uses > whole)]:
        if (patterns[number] <= left).all():
            whole[number] += 1
            left -= patterns[number]
    row_of = np.full(demand.sum(), -1, np.int32)
    ends = demand.cumsum()
    cursors, rows = ends - demand, 0
    for pattern, count in zip(patterns[whole > 0], whole[whole > 0], strict=True):
        for size in np.flatnonzero(pattern):
            slots = np.arange(rows, rows + count).repeat(pattern[size])
            slots = slots[: ends[size] - cursors[size]]
            row_of[cursors[size] : cursors[size] + len(slots)] = slots
            cursors[size] += len(slots)
        rows += count
    return row_of
