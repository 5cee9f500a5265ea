"""Dealing items into a given number of rows, so that each row resembles the whole."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mmprep.pack.binpack.best_fit import Ints, ascending

_LENGTH_WEIGHT = 8
"""Against the other amounts: rows must come out equally long, and should be alike otherwise."""
_OVERFLOW_WEIGHT = 1000
"""Of the tokens by which a row would be too long, against those that it holds."""
_HANDS = 4
"""A batch of items goes to this fraction of the rows at most, so that they have a choice."""
_CHOICES = 32
"""Rows that are looked at for each item of a small batch."""
_MOST_SOURCES = 256
"""Further ones are taken together with these."""
_FEW_TOO_LONG = 0.002
_LEVELLING = 6
_LEVELLED = 60_000
"""Rounds of levelling, and the rows that all rounds may visit where that allows more of them."""


@dataclass(frozen=True)
class Traits:
    """What rows should be alike in, besides their lengths."""

    sources: Ints
    amounts: tuple[Ints, ...]
    """Such as documents and media items. The last is the encoders' work."""
    places: Ints
    """Of the items in those arrays."""

    def of(self, items: Ints | slice) -> Self:
        return replace(self, places=self.places[items])


def deal(
    lengths: Ints, capacity: int, rows: int, traits: Traits, random: np.random.Generator
) -> Ints:
    """Each item's row. Some rows may be left too long.

    From the longest down, items go to the rows that have had least of what they bring.
    """
    sources = traits.sources.take(traits.places).astype(np.int32) % _MOST_SOURCES
    others = (amount.take(traits.places) for amount in traits.amounts)
    amounts = np.stack([lengths, *others], dtype=np.float32)
    kinds = 2 * sources + (amounts[-1] > 0)
    # Each counts by how much it would vary between rows that were filled at random.
    weights = 1 / np.square(amounts).sum(axis=1, dtype=np.float64).clip(1)
    weights[0] *= _LENGTH_WEIGHT
    own_weights = (1 / np.bincount(sources, np.square(amounts[0])).clip(1)).clip(max=weights[0])
    loads = np.zeros((len(amounts), rows), np.float32)
    own_loads = np.zeros((len(own_weights), rows), np.float32)
    longest = np.zeros(rows, np.float32)
    row_of, cursor, every = np.empty(len(lengths), np.int32), 0, np.arange(rows)
    turns = np.tile(random.permutation(rows), 2)
    for items in _batches(lengths, capacity, kinds, -(-rows // _HANDS)):
        brought, source = amounts.take(items, axis=1), sources[items[0]]
        mean = brought.mean(axis=1, dtype=np.float64)
        offered, held, own = every, loads, own_loads[source]
        if (wanted := _CHOICES * len(items)) < rows:
            offered, cursor = turns[cursor : cursor + wanted], (cursor + wanted) % rows
            held, own = held.take(offered, axis=1), own[offered]
        # No matrix product, which would round otherwise on another processor.
        prices = (weights * mean).astype(np.float32)
        had = np.float32(own_weights[source] * mean[0]) * own
        # A row that is too long can be levelled later, but not if its longest item fills it.
        beyond = np.maximum(held[0] - (capacity - brought[0, -1]), 0)
        beyond[longest[offered] > capacity - brought[0, 0]] += capacity
        had += _OVERFLOW_WEIGHT * prices[0] * beyond
        for amount in np.flatnonzero(prices):
            had += prices[amount] * held[amount]
        chosen = offered[_least(had, len(items))]
        row_of[items] = chosen = chosen[ascending(loads[0, chosen])]
        for load, amount in zip([own_loads[source], *loads], [brought[0], *brought], strict=True):
            load[chosen] += amount
        longest[chosen] = np.maximum(longest[chosen], brought[0])
    return _levelled(row_of, lengths, capacity, kinds, random)


def _least(values: NDArray[np.float32], count: int) -> Ints:
    """The places of so many. Unlike `argpartition`, it breaks ties alike on any processor."""
    bound = np.partition(values, count - 1)[count - 1]
    below = np.flatnonzero(values < bound)
    return np.concatenate([below, np.flatnonzero(values == bound)[: count - len(below)]])


def _batches(lengths: Ints, capacity: int, kinds: Ints, most: int) -> list[Ints]:
    """Items of one kind and of about one length, each batch and all of them from the longest."""
    order = _by_kind(kinds, capacity - lengths)
    half_octaves = np.frexp(np.square(lengths[order], dtype=np.float32))[1]
    alike = np.split(order, np.flatnonzero(np.diff(kinds[order] * 64 + half_octaves)) + 1)
    batches = [batch for some in alike for batch in np.array_split(some, -(-len(some) // most))]
    return sorted(batches, key=lambda batch: -int(lengths[batch[len(batch) // 2]]))


def _by_kind(kinds: Ints, values: Ints) -> Ints:
    """A stable order, by kind and then by value."""
    values = values - values.min()
    if (span := int(values.max()) + 1) * 2 * _MOST_SOURCES < 1 << 31:
        return ascending(kinds * span + values)
    return np.lexsort((values, kinds))


def _levelled(
    row_of: Ints, lengths: Ints, capacity: int, kinds: Ints, random: np.random.Generator
) -> Ints:
    """Takes an item from each row, and gives the longest of a kind to the row with most room.

    That is the rearrangement algorithm of Puccetti and Rüschendorf. A row gets back an item much
    like its own, so it stays as fair as it was. Only the last rounds disregard the kinds.
    """
    held, counts = ascending(row_of), np.bincount(row_of)
    rows = np.flatnonzero(counts)
    counts = counts[rows]
    firsts = counts.cumsum() - counts
    loads = np.add.reduceat(lengths[held].astype(np.int64), firsts)
    rounds = max(_LEVELLING, min(_LEVELLED // len(rows), 300))
    for turn in range(rounds):
        if np.count_nonzero(loads > capacity) <= _FEW_TOO_LONG * len(rows):
            break
        slots = firsts + (random.random(len(rows)) * counts).astype(np.int64)
        items = held[slots]
        kind, length = kinds[items] * (turn < rounds * 3 // 4), lengths[items]
        loads -= length
        takers, given = _by_kind(kind, -loads), _by_kind(kind, length)
        held[slots[takers]] = items[given]
        loads[takers] += length[given]
    row_of[held] = rows.repeat(counts)
    return row_of
