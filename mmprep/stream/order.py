"""The order of an epoch. It depends on the seed and the epoch, not on ranks or workers."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WINDOW = 8
"""Shards whose packs are shuffled together, so that reads stay within a few files."""
RUN = 32
"""The most packs of a shard that are read one after the other."""


class EpochOrder:
    """Shuffles the shards, and interleaves those of a window. Holds one window at a time.

    A shard is read in shuffled runs of neighbours. They are a random draw already, since `pack`
    shuffled them, so this costs no mixing.
    """

    def __init__(self, counts: Sequence[int], seed: int, epoch: int) -> None:
        self._epoch = epoch
        self._seed = seed
        shards = self._random(0).permutation(len(counts))
        self._counts = np.asarray(counts)
        # Windows of near-equal size, so that the last is no lone shard.
        self._windows = np.array_split(shards, -(-len(shards) // WINDOW))
        sizes = [self._counts[window].sum() for window in self._windows]
        self._starts: list[int] = np.cumsum([0, *sizes]).tolist()
        self._window = -1
        self._places = np.empty((0, 2), np.int64)

    def _random(self, stream: int) -> np.random.RandomState:
        # NumPy keeps RandomState's sequence fixed, so a saved position outlives an upgrade.
        high, low = divmod(self._seed % (1 << 64), 1 << 32)
        return np.random.RandomState([low, high, self._epoch, stream])

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The shard, and the pack within it."""
        window = bisect_right(self._starts, position) - 1
        if window != self._window:
            random, shards = self._random(1 + window), self._windows[window]
            turns = random.permutation(shards.repeat(self._counts[shards]))
            packs = np.empty_like(turns)
            for shard in shards:
                packs[turns == shard] = _runs(self._counts[shard], random)
            self._window, self._places = window, np.stack([turns, packs], axis=1)
        shard, number = self._places[position - self._starts[window]].tolist()
        return shard, number


def _runs(count: int, random: np.random.RandomState) -> NDArray[np.intp]:
    length = min(RUN, math.isqrt(count) // 2 or 1)
    run_of = (np.arange(count) + random.randint(length)) // length
    return np.argsort(random.permutation(run_of[-1] + 1)[run_of], kind="stable")
