"""How long ranks would wait for the one with the dearest pack, with `balance` and without."""

from collections.abc import Sequence

import numpy as np

from mmprep.errors import SettingsError
from mmprep.format.manifest import PackManifest
from mmprep.inspect.blocks import Table
from mmprep.stream.balance import BalancedOrder, Costs, read_costs, slowest, steps_to_sort
from mmprep.stream.order import EpochOrder

_USUAL_RANKS = (8, 64, 512)
_MOST_PACKS = 1 << 17
_MOST_SHARDS = 256


def waiting(folder: str, manifest: PackManifest, asked: Sequence[int]) -> list[Table]:
    """Nothing if that cannot be told, unless it is asked for."""
    if (most := max(asked, default=0)) > manifest.packs:
        raise SettingsError(f"{folder} has {manifest.packs:,} packs, too few for --ranks {most}")
    sizes = sorted(set(asked)) or [size for size in _USUAL_RANKS if 4 * size <= manifest.packs]
    if not sizes or manifest.model.generation:
        return []
    enough = np.cumsum([shard.count or 0 for shard in manifest.parts]).searchsorted(64 * sizes[-1])
    try:
        costs = read_costs(folder, manifest, manifest.parts[: max(_MOST_SHARDS, int(enough) + 1)])
    except SettingsError:
        if asked:
            raise
        return []
    plain, rows = _in_order(EpochOrder(list(map(len, costs)), 0, 0), costs), []
    for size in sizes:
        balanced = _in_order(BalancedOrder(costs, 0, 0, size, steps_to_sort(costs, size)), costs)
        rows.append([str(size), *(f"{slowest(some, size) - 1:.1%}" for some in (plain, balanced))])
    model = "this model" if manifest.model.sizes else "a 7B model"
    note = f"What the slowest rank adds to a step, by a count of operations for {model}."
    return [Table("Waiting", ["ranks", "as it is", "with balance=ranks"], rows, note)]


def _in_order(order: EpochOrder, costs: Sequence[Costs]) -> Costs:
    places = map(order.__getitem__, range(min(sum(map(len, costs)), _MOST_PACKS)))
    return np.array([costs[shard][number] for shard, number in places])
