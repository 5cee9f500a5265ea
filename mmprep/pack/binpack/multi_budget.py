"""Packing under several budgets at once.

Best fit would use up a row's patches on large images and leave its tokens empty. So this opens
as few rows as could do, and spreads the items over them, each to where there is most room of the
kinds that it needs. What finds no place opens further rows.
"""

from collections.abc import Iterator

import numpy as np

from mmprep.pack.binpack.best_fit import Ints

_BATCHES = 8
"""A batch of items goes to this fraction of the rows, so that they have a choice."""
_TRIES = 3


def spread(needs: Ints, capacities: Ints) -> Ints:
    """Each item's row, from `needs` [budgets, items]."""
    shares = needs.astype(np.float32)
    shares /= capacities[:, None]
    waiting = np.argsort(-shares.sum(axis=0), kind="stable")
    scarcest = shares.argmax(axis=0).astype(np.int8)
    del shares
    row_of = np.full(needs.shape[1], -1, np.int32)
    rooms = np.empty((len(capacities), 0), np.int32)
    while len(waiting):
        more = int((-(-needs[:, waiting].sum(axis=1) // capacities)).max())
        rooms = np.hstack([rooms, capacities.astype(np.int32)[:, None].repeat(more, axis=1)])
        for items in _batches(waiting, scarcest, -(-more // _BATCHES)):
            for _ in range(_TRIES):
                row_of[items] = rows = _place(needs[:, items], rooms, capacities)
                items = items[rows < 0]
                if len(items) in (0, len(rows)):
                    break
        waiting = waiting[row_of[waiting] < 0]
    return row_of


def _batches(items: Ints, scarcest: Ints, size: int) -> Iterator[Ints]:
    """Items of about one size that are short of the same budget."""
    for start in range(0, len(items), size):
        batch = items[start : start + size]
        for budget in np.unique(scarcest[batch]):
            yield batch[scarcest[batch] == budget]


def _place(needs: Ints, rooms: Ints, capacities: Ints) -> Ints:
    """Give the first item the roomiest row, and so on. -1 where it does not fit."""
    rows = np.flatnonzero((rooms >= needs.min(axis=1)[:, None]).all(axis=0))
    # Room counts by how much of it these items need, and by how scarce it has become.
    used = 1.001 - rooms.mean(axis=1) / capacities
    weights = needs.mean(axis=1) * (used / capacities) ** 2
    fullness = -(weights[:, None] * rooms[:, rows]).sum(axis=0)
    count = min(needs.shape[1], len(rows))
    result = np.full(needs.shape[1], -1)
    if count:
        near = np.flatnonzero(fullness <= np.partition(fullness, count - 1)[count - 1])
        rows = rows[near[np.argsort(fullness[near], kind="stable")[:count]]]
        fits = np.flatnonzero((rooms[:, rows] >= needs[:, :count]).all(axis=0))
        rooms[:, rows[fits]] -= needs[:, fits]
        result[fits] = rows[fits]
    return result
