"""Which packs of a subset are read, and which of their documents count."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.manifest import File, PackManifest
from mmprep.format.shards import read_uses, uses_name
from mmprep.settings import suggest
from mmprep.stream.fetch import PackAddress
from mmprep.stream.pack import Pack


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
    ) -> None:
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
        if source is None and not once:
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

    def place(self, shard: int, number: int) -> PackAddress:
        """From a place among `counts` to one among all shards."""
        index, packs = self._packs[shard]
        return index, packs[number]

    def applied(self, pack: Pack, place: PackAddress) -> Pack:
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
