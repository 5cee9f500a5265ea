"""What `pack` would make of an encoded folder at each row length."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mmprep.format.manifest import Counts
from mmprep.inspect.blocks import Table, counted
from mmprep.jobs.options import RunOptions
from mmprep.jobs.tally import failure_reason
from mmprep.pack.binpack.arrange import arrange
from mmprep.pack.binpack.best_fit import Ints
from mmprep.pack.budgets import aligned
from mmprep.pack.catalogue import SAMPLE, openings

_PLANNED = 1_000_000
"""Of more samples, a length that nobody asked for is tried on so many."""
_CANDIDATES = 6
_USUAL = 8192


def added(totals: Ints, places: Ints, *values: Ints | int) -> Ints:
    """Each of `values` is added to its row of `totals`, which grows to have the `places`."""
    if (lacking := int(places.max(initial=0)) + 1 - totals.shape[1]) > 0:
        totals = np.pad(totals, [(0, 0), (0, lacking)])
    for row, amounts in zip(totals, values, strict=True):
        np.add.at(row, places, np.asarray(amounts, np.int64))
    return totals


class RowLengths:
    """A plan's size follows from how many samples have each length, so only that is kept."""

    def __init__(self, align: int) -> None:
        self._align = align
        self._totals = np.zeros((3, 1), np.int64)
        """Samples, tokens and targets, by the room that a sample takes in units of `align`."""

    def add(self, index: pa.Table) -> None:
        if len(starts := np.flatnonzero(openings(index["group"]) == SAMPLE)):
            lengths, targets = index["length"].to_numpy(), index["targets"].to_numpy()
            room = aligned(lengths, self._align) // self._align
            room, *sums = (np.add.reduceat(column, starts) for column in (room, lengths, targets))
            self._totals = added(self._totals, room.clip(min=1), 1, *sums)

    def table(self, asked: Sequence[int]) -> Table:
        everything = self._totals.sum(axis=1).tolist()
        rows, fills, remarks = [], [], dict[str, None]()
        for seq_len in sorted(set(asked)) or self._candidates():
            fitting = self._totals[:, : seq_len // self._align + 1]
            kept = fitting.sum(axis=1).tolist()
            share = 1.0 if asked else min(1.0, _PLANNED / max(kept[0], 1))
            packs = round(self._packs(fitting[0], seq_len, share) / share)
            fills.append(min(round(kept[1] / seq_len / max(packs, 1), 6), 1))
            about = "~" * (share < 1)
            if about:
                remarks[f"~ Estimated from {_PLANNED:,} samples; --seq-len N plans all."] = None
            counts = Counts(everything[0], kept[0], everything[0] - kept[0])
            if fails := "*" * bool(failure_reason(counts, RunOptions())):
                remarks["* So many rejects fail the run; see --overlong and --max-rejects."] = None
            lost = [
                counted(n - fitting_count, n)
                for n, fitting_count in zip(everything, kept, strict=True)
            ]
            plan = f"{about}{packs:,}", f"{about}{fills[-1]:.2%}"
            rows.append([f"{seq_len}{fails}", *plan, *lost])
        header = ["--seq-len", "packs", "fill", "samples lost", "tokens lost", "targets lost"]
        given = f"--align {self._align} " * (self._align > 1)
        how = (
            f"As pack plans this folder alone, with {given}--no-fair; else up to 0.25% more packs."
        )
        note = " ".join([how, *remarks])
        return Table("Row lengths", header, rows, note, bars=fills)

    def _packs(self, counts: Ints, seq_len: int, share: float) -> int:
        if share < 1:
            counts = np.diff((counts.cumsum() * share).round().astype(np.int64), prepend=0)
        needs = np.arange(len(counts), dtype=np.int32).repeat(counts)
        return int(arrange([needs], [seq_len // self._align]).max()) + 1 if len(needs) else 0

    def _candidates(self) -> list[int]:
        """Powers of two from the median length on, and the first that loses nothing."""
        below = self._totals[0].cumsum()
        median, longest = below.searchsorted([below[-1] / 2, below[-1]]).tolist()
        first, whole = (max(room * self._align - 1, 127).bit_length() for room in (median, longest))
        powers = range(first, max(whole + 2, _USUAL.bit_length()))
        chosen = {*powers[:_CANDIDATES], whole}
        return sorted({aligned(1 << power, self._align) for power in chosen})
