"""Best-fit decreasing, from lengths alone."""

from bisect import bisect_left, insort
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]


def ascending(values: Ints) -> Ints:
    """A stable argsort of values from 0 to 2**31, several times as fast as NumPy's."""
    keys = np.arange(len(values), dtype="<i8")
    low, high = keys.view("<i4").reshape(-1, 2).T
    high[:] = values
    keys.sort()
    return np.array(low, np.int32)


def best_fit(lengths: Ints, capacity: int, rooms: Ints | None = None) -> Ints:
    """Each item's row. From the longest down, an item goes into the fullest row that takes it.

    All items of one length are placed at once, so the loop runs per length, not per item.
    `rooms` is what is left in rows that exist already.

    >>> best_fit(np.array([2, 6, 5, 3, 4]), 10).tolist()
    [1, 0, 1, 1, 0]
    """
    order = ascending(capacity - lengths)
    values, counts = np.unique(lengths, return_counts=True)
    row_of = np.empty(len(lengths), np.int32)
    open_rows = _OpenRows()
    placed = rows = 0
    if rooms is not None:
        rows = len(rooms)
        distinct, often = np.unique(rooms, return_counts=True)
        for room, alike in zip(distinct, np.split(ascending(rooms), often.cumsum()), strict=False):
            open_rows.put(int(room), alike)
    for length, left in zip(values[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            # A row stays the best fit until no further item of this length fits into it.
            if room := open_rows.tightest(length):
                chosen = open_rows.take(room, -(-left // (room // length)))
            else:
                room = capacity
                chosen = np.arange(rows, rows - (-left // (room // length)))
                rows += len(chosen)
            each = room // length
            count = min(left, each * len(chosen))
            row_of[order[placed : placed + count]] = chosen.repeat(min(each, count))[:count]
            filled, rest = divmod(count, each)
            open_rows.put(room - each * length, chosen[:filled])
            open_rows.put(room - rest * length, chosen[filled:])
            placed, left = placed + count, left - count
    return row_of


class _OpenRows:
    """Rows by the room left in them."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._rows: dict[int, list[Ints]] = {}

    def tightest(self, length: int) -> int | None:
        at = bisect_left(self._rooms, length)
        return self._rooms[at] if at < len(self._rooms) else None

    def put(self, room: int, rows: Ints) -> None:
        if room and len(rows):
            if room not in self._rows:
                insort(self._rooms, room)
            self._rows.setdefault(room, []).append(rows)

    def take(self, room: int, most: int) -> Ints:
        """From one to `most` rows."""
        batches = self._rows[room]
        rows = batches.pop()
        if len(rows) > most:
            batches.append(rows[most:])
        if not batches:
            del self._rows[room], self._rooms[bisect_left(self._rooms, room)]
        return rows[:most]
