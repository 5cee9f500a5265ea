"""What an overview is made of. The terminal and the page each draw these in their own way."""

import math
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

QUANTILES = {"least": 0, "25%": 25, "median": 50, "75%": 75, "90%": 90, "99%": 99, "most": 100}
_WIDE = 16
"""Lengths that span more than this factor get bins that grow."""


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    words: tuple[int, ...] = (0,)
    """The columns that hold text. The others hold numbers."""
    bars: list[float] = field(default_factory=list)
    """For each row, a share to draw beside it."""


@dataclass
class Problem:
    """The rejects of one reason."""

    reason: str
    count: int
    examples: list[str]


@dataclass
class Rejects:
    title: str
    problems: list[Problem]
    note: str = ""


@dataclass
class Shares:
    title: str
    counts: dict[str, int]
    note: str = ""

    def shares(self) -> dict[str, float]:
        total = max(sum(self.counts.values()), 1)
        return {name: count / total for name, count in self.counts.items()}


@dataclass
class Histogram:
    title: str
    values: NDArray[np.int64]
    """Ascending, and not empty."""
    counts: NDArray[np.int64]
    note: str = ""

    @classmethod
    def of(cls, title: str, values: ArrayLike, note: str = "") -> Self:
        distinct, counts = np.unique(np.asarray(values, np.int64), return_counts=True)
        return cls(title, distinct, counts, note)

    def quantiles(self) -> dict[str, int]:
        """Each is the least value that so large a share does not pass."""
        below = 100 * self.counts.cumsum()
        return {
            name: int(self.values[below.searchsorted(percent * self.counts.sum())])
            for name, percent in QUANTILES.items()
        }

    def bins(self, most: int) -> list[tuple[int, int, int]]:
        """The first value, last value and count of each. They end on round numbers, as rows do.

        >>> Histogram.of("", [3, 4, 5, 100]).bins(6)
        [(3, 4, 2), (5, 8, 1), (9, 16, 0), (17, 32, 0), (33, 64, 0), (65, 128, 1)]
        """
        low, high = int(self.values[0]), int(self.values[-1])
        for coarseness in count():
            if high > _WIDE * max(low, 1):
                step = 2.0 ** (coarseness - 2)
                powers = range(math.ceil(math.log2(high) / step) + 1)
                ends = sorted({round(2 ** (power * step)) for power in powers})
            else:
                width = 1 << coarseness + (high >> 8).bit_length()
                ends = list(range(0, high + width, width))
            if len(ends := [end for end in ends if end >= low]) <= most:
                break
        below = np.append(0, self.counts.cumsum())
        return [
            (a + 1, b, int(np.diff(below[self.values.searchsorted([a, b], "right")])[0]))
            for a, b in pairwise([low - 1, *ends])
        ]


Block = Table | Rejects | Shares | Histogram


def percent(part: float, whole: float) -> str:
    """
    >>> percent(1, 8), percent(1, 10**6), percent(0, 0)
    ('12.5%', '<0.1%', '0.0%')
    """
    share = part / whole if whole else 0.0
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def counted(part: int, whole: int) -> str:
    return f"{part:,} ({percent(part, whole)})" if part else "0"
