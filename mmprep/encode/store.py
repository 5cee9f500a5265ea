"""The media store as a whole: what it holds, and giving back the space that nothing uses."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.manifest import File, is_whole
from mmprep.format.media_store import (
    ENTRY,
    Entries,
    dump_store_index,
    is_store_index,
    read_store_index,
    store_files,
)
from mmprep.jobs.output import PartOutput
from mmprep.media.cache import SegmentWriter, Stock

MOST_UNUSED = 0.05
"""Of the bytes in use. Freeing every last one would copy most of the media for each small edit."""
_SEGMENT_BYTES = 512 << 20
_END_OF_TAR = 1024

Publish = Callable[[Callable[[PartOutput], object]], list[File]]


@dataclass(frozen=True)
class MediaStore:
    folder: str
    segments: list[File]
    entries: Entries
    """Of those with one key, the first is the one to keep."""

    @classmethod
    def read(cls, folder: str, made: Collection[File] = (), only_made: bool = False) -> Self:
        """From all the indexes that lie there, also those of a run that was never finished.

        `made` are the files that the present run has written.
        """
        ours, present = {file.name for file in made}, set(store_files(folder))
        names = sorted(filter(is_store_index, present & ours if only_made else present))
        indexes = storage.each(partial(read_store_index, folder), names, folder)
        # A finished folder's index lists many segments, and is older than any that lists one.
        listed = sorted(
            zip(names, indexes, strict=True), key=lambda i: (i[0] not in ours, len(i[1][0]))
        )
        segments = {file.name: file for _, (files, _) in listed for file in files}
        files = [segments[name] for name in sorted(segments.keys() & present)]
        whole = storage.each(partial(is_whole, folder), files, folder)
        files = [file for file, kept in zip(files, whole, strict=True) if kept]
        numbers, pieces = {file.name: n for n, file in enumerate(files)}, [np.zeros(0, ENTRY)]
        for _, (own, entries) in listed:
            places = np.array([numbers.get(file.name, -1) for file in own], np.int64)
            places = places[entries["segment"]]
            pieces.append(entries[places >= 0])
            pieces[-1]["segment"] = places[places >= 0]
        return cls(folder, files, np.concatenate(pieces))

    @cached_property
    def _by_source(self) -> tuple[NDArray[Any], NDArray[Any]]:
        order = self.entries["source"].argsort(kind="stable")
        return order, self.entries["source"][order]

    def stock(self, sources: NDArray[Any]) -> Stock:
        """All that was made of these."""
        (order, known), wanted = self._by_source, np.unique(sources)
        firsts, stops = known.searchsorted(wanted), known.searchsorted(wanted, "right")
        entries = self.entries[order[ranges(firsts, stops - firsts)]][::-1]  # The last one wins.
        numbers = np.unique(entries["segment"]).tolist()
        return Stock(
            {n: storage.join(self.folder, self.segments[n].name) for n in numbers}, entries
        )

    def holds(self, keys: NDArray[np.bytes_]) -> NDArray[np.bool_]:
        return places_in(self.entries["key"], keys) >= 0

    def settled(self, keys: NDArray[np.bytes_], most_segments: int, publish: Publish) -> list[File]:
        """The segments and the one index that hold just these keys. Nothing is removed yet."""
        store, written = self._only(keys), list[File]()
        for numbers in store._to_rewrite(most_segments):
            written += publish(partial(store._copy, numbers))
        if written:
            copies = MediaStore.read(self.folder, written, only_made=True)
            store = copies._before(store)._only(keys)
        if not store.segments:
            return []
        name, data = dump_store_index(store.segments, store.entries)
        return store.segments + publish(lambda out: out.write_index(name, data))

    def _before(self, other: "MediaStore") -> "MediaStore":
        later = other.entries.copy()
        later["segment"] += len(self.segments)
        entries = np.concatenate([self.entries, later])
        return MediaStore(self.folder, self.segments + other.segments, entries)

    def _only(self, keys: NDArray[np.bytes_]) -> "MediaStore":
        """With one place for each of these keys, and without the segments that then hold none."""
        entries = self.entries[places_in(keys, self.entries["key"]) >= 0]
        kept = entries[places_in(entries["key"], entries["key"])]
        kept["source"] = entries["source"]
        kept = kept[np.lexsort((kept["source"], kept["key"]))]
        kept = kept[np.append(True, kept[1:] != kept[:-1])[: len(kept)]]
        used = sorted(np.unique(kept["segment"]).tolist(), key=lambda n: self.segments[n].name)
        numbers = np.zeros(len(self.segments), np.uint32)
        numbers[used] = np.arange(len(used))
        kept["segment"] = numbers[kept["segment"]]
        return MediaStore(self.folder, [self.segments[n] for n in used], kept)

    def _to_rewrite(self, most_segments: int) -> Iterator[list[int]]:
        """Groups of segments, each to become one: the emptiest, and of too many the smallest."""
        keys = self.entries["key"]
        first = self.entries[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]
        used = np.bincount(first["segment"], first["size"], len(self.segments))
        sizes = np.array([file.size - _END_OF_TAR for file in self.segments])
        emptiest = np.argsort(used / sizes, kind="stable")
        unused_from = np.cumsum((sizes - used)[emptiest][::-1])[::-1]
        chosen = emptiest[unused_from > MOST_UNUSED * used.sum()].tolist()
        if (excess := len(sizes) - most_segments) > 0:
            small = np.argsort(used, kind="stable")[: excess + most_segments // 2]
            chosen += small[used[small] < _SEGMENT_BYTES / 4].tolist()
        # The old segments stay until the new output is in place. The next update does the rest.
        room, group = (storage.free_bytes(self.folder) or np.inf) / 2, list[int]()
        for number in dict.fromkeys(chosen):
            if (room := room - used[number]) < 0:
                break
            group.append(number)
            if used[group].sum() >= _SEGMENT_BYTES:
                yield group
                group = []
        if group:
            yield group

    def _copy(self, numbers: Sequence[int], out: PartOutput) -> None:
        entries = self.entries[np.isin(self.entries["segment"], numbers)]
        entries = entries[np.lexsort((entries["offset"], entries["segment"]))]
        with SegmentWriter(out) as segment:
            for key, source, number, offset, size in entries.tolist():
                path = storage.join(self.folder, self.segments[number].name)
                copy = partial(storage.Writer.copy, source=path, offset=offset, size=size)
                segment.add(key.decode(), source, copy)


def places_in(known: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.intp]:
    """Where each of `wanted` first stands in `known`, or -1.

    >>> places_in(np.array([7, 5, 7]), np.array([5, 6, 7, 8])).tolist()
    [1, -1, 0, -1]
    """
    if not len(known):
        return np.full(len(wanted), -1)
    order = known.argsort(kind="stable")
    places = order[known[order].searchsorted(wanted).clip(max=len(known) - 1)]
    return np.where(known[places] == wanted, places, -1)


def ranges(firsts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.intp]:
    """
    >>> ranges(np.array([7, 2, 0]), np.array([2, 0, 1])).tolist()
    [7, 8, 0]
    """
    starts = np.cumsum(counts) - counts
    places: NDArray[np.intp] = np.arange(counts.sum()) + np.repeat(firsts - starts, counts)
    return places
