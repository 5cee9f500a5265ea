"""Rows that are each a fair draw of the items, and about as few as the tightest plan has.

Best fit puts like lengths together, and length follows source and modality. So the items are dealt
instead, and only the rows that come out too full are left to the tight methods. Where those cannot
make up for it, as with few and long items, ever more rows are left to them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from mmprep.pack.binpack.arrange import arrange, overfull, renumbered
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.binpack.deal import Traits, deal

MOST_EXTRA = 0.0025
"""The share of further rows that fairness may cost."""
_SLACK = 0.001
_BLOCK = 100_000
_BLOCK_ROWS = 4000
"""Items are dealt in blocks that stay in the processor's cache, of at least so many of each."""
_REDEALS = 3
_WORTH_A_REDEAL = 0.3
_GIVEN_UP = (0, 1 / 16, 1 / 4, 1 / 2)


def arrange_fairly(
    needs: Sequence[Ints], capacities: Sequence[int], traits: Traits, random: np.random.Generator
) -> Ints:
    """Like `arrange`, for items that are in random order."""
    count = len(needs[0])
    size = max(_BLOCK, _BLOCK_ROWS * capacities[0] * count // int(needs[0].sum(dtype=np.int64)))
    bounds = np.linspace(0, count, max(count // size, 1) + 1).astype(int).tolist()
    blocks = [slice(*ends) for ends in pairwise(bounds)]

    # The first block shows how few rows are possible, and how much must be given up for that.
    first = _Deck([need[blocks[0]] for need in needs], capacities, traits.of(blocks[0]), random)
    tight = arrange(first.needs, capacities)
    least = int(tight.max()) + 1
    most = int(least * (1 + MOST_EXTRA))
    trial = first.redealt(first.dealt(int(least * (1 + _SLACK))), most)
    for share in _GIVEN_UP:
        if (row_of := first.tightened(trial, share)).max() < most:
            break
    else:
        return arrange(needs, capacities) if blocks[1:] else tight
    if not blocks[1:]:
        return row_of
    every, row_of, rows = _Deck(needs, capacities, traits, random), np.empty(count, np.int32), 0
    for block in blocks:
        some = every.of(block)
        fewest = least * some.tokens / first.tokens
        dealt = some.dealt(round(fewest * (1 + _SLACK)))
        row_of[block] = rows + some.redealt(dealt, int(fewest * (1 + MOST_EXTRA)))
        rows = int(row_of[block].max()) + 1
    return every.tightened(row_of, share)


@dataclass(frozen=True)
class _Deck:
    needs: Sequence[Ints]
    capacities: Sequence[int]
    traits: Traits
    random: np.random.Generator

    def of(self, items: Ints | slice) -> Self:
        return replace(
            self, needs=[need[items] for need in self.needs], traits=self.traits.of(items)
        )

    @property
    def tokens(self) -> int:
        return int(self.needs[0].sum(dtype=np.int64))

    def dealt(self, rows: int) -> Ints:
        return deal(self.needs[0], self.capacities[0], rows, self.traits, self.random)

    def _again(self, row_of: Ints, others: float) -> Ints:
        """The rows that are too full, and if there are any, about that share of the others."""
        again = overfull(row_of, self.needs, self.capacities)
        if others and again.any():
            again |= self.random.random(len(again)) < others / 2
            loads = np.bincount(row_of, self.needs[0])
            again |= loads <= np.quantile(loads, others / 2, method="lower")
        return again

    def redealt(self, row_of: Ints, most: int) -> Ints:
        """Rows that are too full are dealt again with some others, into a few more up to `most`."""
        for _ in range(_REDEALS):
            over = overfull(row_of, self.needs, self.capacities)
            if not 0 < over.mean() <= _WORTH_A_REDEAL:
                break
            again = self._again(row_of, min(2 * over.mean() + 8 / len(over), 1))
            items, more = np.flatnonzero(again[row_of]), (most - len(over) + 1) // 2
            row_of[items] = len(over) + self.of(items).dealt(int(again.sum()) + max(more, 0))
            row_of = renumbered(row_of)
        return row_of

    def tightened(self, row_of: Ints, others: float) -> Ints:
        """The rows that are too full, with a share of the others, are arranged tightly."""
        again, row_of = self._again(row_of, others), row_of.copy()
        if len(items := np.flatnonzero(again[row_of])):
            row_of[items] = len(again) + arrange(self.of(items).needs, self.capacities)
        return renumbered(row_of)
