"""An epoch's order in which the packs of one step cost about the same, so that no rank waits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import File, PackManifest, read_listed
from mmprep.format.shards import COST, costs_name
from mmprep.stream.order import EpochOrder

Costs = NDArray[np.float32]

GOOD_ENOUGH = 1.015
"""What the slowest of a step's packs may cost, against their mean. Sorting further would only make
a step's packs more alike, and the steps less so."""
_STEPS = (1, 2, 4, 8, 16, 32, 64)
_MOST_TRIED = 1 << 17
_GOLDEN = (5**0.5 - 1) / 2


def read_costs(folder: str, manifest: PackManifest, shards: Sequence[File]) -> list[Costs]:
    """Of each pack of each shard."""
    listed = {file.name: file for file in manifest.indexes}
    files = [listed[name] for shard in shards if (name := costs_name(shard.name)) in listed]
    if len(files) < len(shards):
        raise SettingsError(
            f"{folder} was packed by a release that did not record what packs cost; pack it again "
            "with --overwrite, which decodes nothing, or remove balance"
        )
    contents = storage.each(partial(read_listed, folder), files, folder)
    return [np.frombuffer(data, COST) for data in contents]


def slowest(costs: Costs, size: int) -> float:
    """The time of steps of `size` packs in this order, against that if all ranks were alike.

    >>> slowest(np.array([1, 3, 2, 2, 9]), 2)
    1.25
    """
    steps = costs[: len(costs) // size * size].reshape(-1, size).astype(np.float64)
    return float(steps.max(axis=1).sum() * size / steps.sum()) if steps.any() else 1.0


def steps_to_sort(costs: Sequence[Costs], size: int) -> int:
    """The fewest that are good enough. Packs lie in random order, so the first stand for all."""
    some = np.concatenate(costs)[: max(_MOST_TRIED, _STEPS[-1] * size)]
    by_step = some[: len(some) // size * size].reshape(-1, size)
    for steps in _STEPS:
        windows = np.array_split(by_step, max(len(by_step) // steps, 1))
        if slowest(np.concatenate([np.sort(w, axis=None) for w in windows]), size) <= GOOD_ENOUGH:
            break
    return steps


class BalancedOrder(EpochOrder):
    """The usual order, sorted by cost within windows of a few steps.

    It does not depend on the number of ranks. The packs that fill no whole step stay at the end.
    """

    def __init__(
        self, costs: Sequence[Costs], seed: int, epoch: int, size: int, steps: int
    ) -> None:
        super().__init__(list(map(len, costs)), seed, epoch)
        self._costs, self._size, self._steps = costs, size, steps
        self._whole_steps = sum(map(len, costs)) // size
        self._sorted: tuple[int, list[tuple[int, int]]] = -1, []

    def __getitem__(self, position: int) -> tuple[int, int]:
        if (step := position // self._size) >= self._whole_steps:
            return super().__getitem__(position)
        # The last window takes the steps that are left over.
        window = min(step // self._steps, max(self._whole_steps // self._steps - 1, 0))
        if window != self._sorted[0]:
            self._sorted = window, self._balanced(window)
        return self._sorted[1][position - window * self._steps * self._size]

    def _balanced(self, window: int) -> list[tuple[int, int]]:
        first, size = window * self._steps, self._size
        left = self._whole_steps - first
        steps = left if left < 2 * self._steps else self._steps
        places = list(map(super().__getitem__, range(first * size, (first + steps) * size)))
        costs = np.array([self._costs[shard][number] for shard, number in places])
        groups, random = (
            np.argsort(costs, kind="stable").reshape(steps, size),
            self._random(0, 1 + window),
        )
        # Cheap and dear steps take turns, so that a few of them accumulate to a fair draw.
        turns = ((random.random_sample() + _GOLDEN * np.arange(steps)) % 1).argsort().argsort()
        return [places[n] for group in groups[turns] for n in random.permutation(group)]
