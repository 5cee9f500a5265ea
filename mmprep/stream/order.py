"""Which packs an epoch has, and their order. That follows from the seed and the epoch alone."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import File, PackManifest
from mmprep.format.shards import read_uses, uses_name
from mmprep.settings import suggest

if TYPE_CHECKING:  # `inspect` goes without torch.
    from mmprep.stream.pack import Pack

T = TypeVar("T", bound=np.generic)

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

    def _random(self, *stream: int) -> np.random.RandomState:
        # NumPy keeps RandomState's sequence fixed, so a saved position outlives an upgrade.
        high, low = divmod(self._seed % (1 << 64), 1 << 32)
        return np.random.RandomState([low, high, self._epoch, *stream])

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


PackAddress = tuple[int, int]
"""A shard, and a pack within it."""


def sources_in(manifest: PackManifest, subset: str) -> dict[str, int]:
    """The names of those that have samples there, with their places in the manifest's list."""
    held = manifest.validation if subset == "validation" else None
    listed = (held or manifest).sources
    return {source.name: number for number, source in enumerate(listed) if source.samples}


class PackSelection:
    """All packs, or those with a document of one `source`, or with one that is no repeat."""

    def __init__(
        self,
        folder: str,
        manifest: PackManifest,
        subset: str,
        shards: Sequence[File],
        source: str | None,
        once: bool,
        with_sources: bool = False,
    ) -> None:
        """`with_sources` looks up the documents' sources even if all of them count."""
        known = sources_in(manifest, subset)
        if source is not None and source not in known:
            raise SettingsError(
                f"the {subset} shards of {folder} hold no source {source!r}; "
                f"{suggest(source, known)}"
            )
        self._source, self._once = None if source is None else known[source], once
        self._uses: list[NDArray[np.void]] = []
        self._packs: list[tuple[int, Sequence[int]]] = [
            (number, range(shard.count or 0)) for number, shard in enumerate(shards)
        ]
        if source is None and not once and not (with_sources and len(manifest.sources) > 1):
            return
        indexes = {file.name: file for file in manifest.indexes}
        files = [indexes[name] for s in shards if (name := uses_name(s.name)) in indexes]
        counts = manifest.counts
        repeats = subset == "train" and counts.emitted + counts.validation > counts.kept
        if files:
            self._uses = list(storage.each(partial(read_uses, folder), files, folder))
            packs = (np.unique(uses["pack"][self._counts(uses)]).tolist() for uses in self._uses)
            self._packs = [(number, numbers) for number, numbers in enumerate(packs) if numbers]
        elif repeats or len(manifest.sources) > 1:
            raise SettingsError(
                f"{folder} was packed by a release that did not record sources and repeats; "
                "pack it again with --overwrite, which decodes nothing"
            )

    @property
    def counts(self) -> list[int]:
        """The packs of each shard that has any."""
        return [len(packs) for _, packs in self._packs]

    def chosen(self, values: Sequence[NDArray[T]]) -> list[NDArray[T]]:
        """Given a value for each pack of each shard, those of the packs that `counts` counts."""
        return [
            values[shard] if isinstance(packs, range) else values[shard][packs]
            for shard, packs in self._packs
        ]

    def place(self, shard: int, number: int) -> PackAddress:
        """From a place among `counts` to one among all shards."""
        index, packs = self._packs[shard]
        return index, packs[number]

    def applied(self, pack: "Pack", place: PackAddress) -> "Pack":
        if not self._uses:
            return pack
        uses = self._uses[place[0]]
        uses = uses[slice(*np.searchsorted(uses["pack"], [place[1], place[1] + 1]))]
        pack = replace(pack, sources=tuple(uses["source"].tolist()))
        return pack.skipping(np.flatnonzero(~self._counts(uses)).tolist())

    def _counts(self, uses: NDArray[np.void]) -> NDArray[np.bool_]:
        counts: NDArray[np.bool_] = uses["repeat"] == 0 if self._once else np.ones(len(uses), bool)
        if self._source is not None:
            counts &= uses["source"] == self._source
        return counts
