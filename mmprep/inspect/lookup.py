"""Finding single samples and packs, by id or by number, and reading them without their media."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import SettingsError
from mmprep.format.encoded import read_index
from mmprep.format.manifest import EncodeManifest, File, IngestManifest, Manifest, PackManifest
from mmprep.format.media_store import MediaFinder
from mmprep.format.meta import IGNORE, MediaItem
from mmprep.format.records import Record, read_opening
from mmprep.format.samples import read_samples
from mmprep.format.shards import offsets_name, pack_range, read_offsets
from mmprep.format.tables import read_table
from mmprep.sample import Sample

KINDS = ("text", "media", "target", "padding")
TEXT, MEDIA, TARGET, PADDING = range(4)


@dataclass
class InspectedPack(Record):
    """A pack, or an encoded sample as a pack of one."""

    name: str = ""
    """For a pack, where it lies."""

    @cached_property
    def _finder(self) -> MediaFinder:
        return MediaFinder.beside(self.path)

    def read_tensor(self, item: MediaItem, name: str, index: int | None = None) -> NDArray[Any]:
        return self._finder.tensor(self, item, name, index)

    @cached_property
    def lengths(self) -> list[int]:
        whole = [len(self.tokens["input_ids"])]
        return self.tokens["seqlens"].tolist() if "seqlens" in self.tokens else whole

    @cached_property
    def padded(self) -> list[int]:
        return self.tokens["padded_seqlens"].tolist() if "seqlens" in self.tokens else self.lengths

    @cached_property
    def starts(self) -> list[int]:
        return list(np.cumsum([0, *self.padded[:-1]]).tolist())

    @cached_property
    def kinds(self) -> NDArray[np.int8]:
        """Of each token, as places in `KINDS`."""
        kinds, starts = np.full(len(self.tokens["labels"]), PADDING, np.int8), self.starts
        for start, length in zip(starts, self.lengths, strict=True):
            kinds[start : start + length] = TEXT
        for item in self.meta.media:
            for document, start, length in item.spans:
                kinds[starts[document] + start :][:length] = MEDIA
        kinds[self.tokens["labels"] != IGNORE] = TARGET
        return kinds

    def media_of(self, document: int) -> list[MediaItem]:
        return [item for item in self.meta.media if item.block[0] == document]


def _shards(manifest: PackManifest) -> Iterator[tuple[int, File]]:
    """Each with the number of its first pack. Held-out packs count on from the last other one."""
    first = 0
    for shard in manifest.parts + manifest.validation_shards():
        yield first, shard
        first += shard.count or 0


def read_pack(folder: str, manifest: PackManifest, number: int) -> InspectedPack:
    total = 0
    for first, shard in _shards(manifest):
        if first <= number < (total := first + (shard.count or 0)):
            path = storage.join(folder, shard.name)
            offset, _ = pack_range(path, number - first)
            return replace(InspectedPack.read(path, offset), name=f"pack {number} in {shard.name}")
    raise SettingsError(f"{folder} has no --pack {number}; give one from 0 to {total - 1}")


def packs_with(folder: str, manifest: PackManifest, wanted: str) -> Iterator[InspectedPack]:
    """Shards have no index of ids, so this reads each `meta.json` in turn."""
    indexes = {file.name: file for file in manifest.indexes}
    spelt = b'"id":' + msgspec.json.encode(wanted)
    for first, shard in _shards(manifest):
        path = storage.join(folder, shard.name)
        offsets = read_offsets(folder, indexes[offsets_name(shard.name)])[:-1]
        places = [(path, offset) for offset in offsets]
        found = storage.each(lambda place: spelt in read_opening(*place), places, path)
        for number in (number for number, hit in enumerate(found, first) if hit):
            row = read_pack(folder, manifest, number)
            if any(document.id == wanted for document in row.meta.documents):
                yield row


def encoded_at(folder: str, part: File, rows: list[int]) -> Iterator[list[InspectedPack]]:
    """The samples that these rows of a part's index belong to, each with all its documents."""
    index = read_index(folder, part, ["group", "offset", "head_size"]).to_pylist()
    path, wanted = storage.join(folder, part.name), set(rows)
    for _, numbers in groupby(range(len(index)), lambda row: index[row]["group"] or row):
        if not wanted.isdisjoint(group := list(numbers)):
            yield [
                InspectedPack.read(path, index[row]["offset"], index[row]["head_size"])
                for row in group
            ]


def encoded_with(
    folder: str, manifest: EncodeManifest, wanted: str
) -> Iterator[list[InspectedPack]]:
    def look(part: File) -> list[int]:
        return _rows_of(read_index(folder, part, ["id"])["id"], wanted)

    for part, rows in zip(manifest.parts, storage.each(look, manifest.parts, folder), strict=True):
        if rows:
            yield from encoded_at(folder, part, rows)


def samples_with(folder: str, manifest: IngestManifest, wanted: str) -> Iterator[Sample]:
    paths = [storage.join(folder, part.name) for part in manifest.parts]
    found = storage.each(
        lambda path: _rows_of(read_table(path, ["id"])["id"], wanted), paths, folder
    )
    for path, rows in zip(paths, found, strict=True):
        yield from read_samples(path, rows)


def _rows_of(ids: Any, wanted: str) -> list[int]:
    return list(np.flatnonzero(pc.equal(ids, wanted).to_numpy()).tolist())


@dataclass(frozen=True)
class InspectedDocument:
    """One document."""

    row: InspectedPack
    number: int


Chosen = Sample | InspectedDocument


def documents_of(row: InspectedPack) -> list[InspectedDocument]:
    return [InspectedDocument(row, number) for number in range(len(row.meta.documents))]


def in_pack(folder: str, manifest: Manifest, number: int) -> list[InspectedDocument]:
    if not isinstance(manifest, PackManifest):
        raise SettingsError(f"{folder} holds no packs; use --id, or give the output of pack")
    return documents_of(read_pack(folder, manifest, number))


def with_id(folder: str, manifest: Manifest, wanted: str, most: int) -> list[Chosen]:
    """The first `most` samples that have it, or its documents in the first `most` packs."""
    # An argument that is not valid text is no id.
    valid = wanted == wanted.encode(errors="replace").decode()
    matches = islice(_matches(folder, manifest, wanted), most * valid)
    if not (found := [entry for match in matches for entry in match]):
        raise SettingsError(
            f"{folder} has no sample with the id {wanted!r}; look for it in the rejects.jsonl "
            "of this stage and the earlier ones"
        )
    return found


def _matches(folder: str, manifest: Manifest, wanted: str) -> Iterator[Sequence[Chosen]]:
    if isinstance(manifest, IngestManifest):
        yield from ([sample] for sample in samples_with(folder, manifest, wanted))
    elif isinstance(manifest, EncodeManifest):
        for rows in encoded_with(folder, manifest, wanted):
            yield [InspectedDocument(row, 0) for row in rows]
    elif isinstance(manifest, PackManifest):
        for row in packs_with(folder, manifest, wanted):
            yield [
                document
                for document in documents_of(row)
                if row.meta.documents[document.number].id == wanted
            ]
