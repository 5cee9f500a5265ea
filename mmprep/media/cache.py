"""One part's view of the media store: what it can take from there, and what it adds.

An item has two entries. Its tensors lie under a hash of their bytes. Its description, which names
those, lies under a hash of what it was made from.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, Self, TypeVar, cast

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.format.manifest import File
from mmprep.format.media_store import ENTRY, Entries, dump_store_index, segment_name
from mmprep.format.meta import MediaItem
from mmprep.format.records import (
    ArrayMember,
    arrays_in,
    end_tar,
    read_file,
    write_file,
    write_members,
)
from mmprep.jobs.output import PartOutput
from mmprep.media.versions import content_of, key_of, source_of
from mmprep.sample import Media

T = TypeVar("T")

_DRAFT = "segment"
_DESCRIPTION = 1 << 14
"""Bytes. An entry of up to this size is probably a description, and will be read."""


@dataclass(frozen=True)
class Stock:
    """Entries of the store, with the paths of the segments that they count."""

    segments: Mapping[int, str]
    entries: Entries


class SegmentWriter:
    """Writes one segment, and its index. If it is given nothing, it leaves no file."""

    def __init__(self, out: PartOutput) -> None:
        self._out, self._stack = out, ExitStack()
        self._tar: storage.Writer | None = None
        self._places: dict[str, tuple[int, int]] = {}
        self.entries: dict[tuple[str, int], tuple[int, int]] = {}
        """By key and source, the offset and size."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if self._tar and not failure[1]:
            with self._stack:
                end_tar(tar := self._tar)
            name = segment_name(list(self._places), tar)
            rows = [(key, source, 0, *place) for (key, source), place in self.entries.items()]
            index = dump_store_index([File(name, tar.size, tar.crc32)], np.array(rows, ENTRY))
            self._out.list_index(name, tar)
            self._out.write_index(*index)
        self._stack.__exit__(*failure)

    def place(self, key: str) -> tuple[str, int, int]:
        """Where something that it was given can be read meanwhile."""
        assert self._tar
        self._tar.flush()
        return self._tar.path, *self._places[key]

    def add(self, key: str, source: int, write: Callable[[storage.Writer], object]) -> None:
        if key not in self._places:
            tar = self._tar = self._tar or self._stack.enter_context(self._out.open(_DRAFT))
            start = tar.size
            write(tar)
            self._places[key] = start, tar.size - start
        self.entries[key, source] = self._places[key]


class StoreCache:
    """Entries are filed under a `source`, which is what the planner knows of them."""

    def __init__(self, stock: Stock, segment: SegmentWriter) -> None:
        self._segment = segment
        self._stock = {
            (key.decode(), source): (stock.segments[number], offset, size)
            for key, source, number, offset, size in stock.entries.tolist()
        }
        for path, offset, size in self._stock.values():
            if size <= _DESCRIPTION:
                storage.expect(path, offset, size)
        self._sources = {source for _, source in self._stock}
        self._descriptions: dict[str, bytes] = {}
        """Those of this part."""
        self.used: list[str] = []
        """The keys that the current sample needs."""
        self.decoded = 0

    def find(self, source: int, made_of: object, kind: Any) -> Any:
        """What was kept for this. None also if it is damaged, or if its tensors have gone."""
        key = key_of([source, made_of])
        with suppress(RunError, FileNotFoundError, zlib_ng.error, msgspec.DecodeError):  # type: ignore[arg-type]
            packed: storage.Bytes | None = self._descriptions.get(key)
            if packed is None and (place := self._stock.get((key, source))):
                packed = read_file(memoryview(storage.read_range(*place)), place[0])
            if packed is not None:
                value, tensors = _decoder(kind)(zlib_ng.decompress(packed))
                if all(self._holds(needed, source) for needed in tensors):
                    self.used += [*tensors, key]
                    return value
        return None

    def keep(
        self, source: int, made_of: object, value: object, kind: Any, tensors: list[str]
    ) -> Any:
        """Gives the value as `find` will. `tensors` are the keys that it names."""
        key, data = key_of([source, made_of]), msgspec.msgpack.encode((value, tensors))
        packed = self._descriptions[key] = zlib_ng.compress(data, 1)
        self._segment.add(key, source, lambda tar: write_file(tar, f"{key}.item", packed))
        self._sources.add(source)
        self.used.append(key)
        return _decoder(kind)(data)[0]

    def _holds(self, key: str, source: int) -> bool:
        return (key, source) in self._stock or (key, source) in self._segment.entries

    def put(self, item: MediaItem, tensors: Mapping[str, NDArray[Any]], source: int) -> MediaItem:
        """The item with these tensors, which the store now has."""
        if not tensors:
            return item
        arrays = {name: ArrayMember.of(f"{name}.npy", values) for name, values in tensors.items()}
        hashes = [(name, a.header, xxhash.xxh3_128_digest(a.data)) for name, a in arrays.items()]
        if not self._holds(key := key_of(hashes), source):
            self._segment.add(key, source, lambda tar: write_members(tar, key, arrays.values()))
        self.used.append(key)
        return replace(item, members={name: a.member for name, a in arrays.items()}, stored=key)

    def tensors(self, item: MediaItem, source: int) -> dict[str, NDArray[Any]]:
        """Those of an item that it has found, or was given."""
        if not item.stored:
            return {}
        place = self._stock.get((item.stored, source)) or self._segment.place(item.stored)
        return arrays_in(memoryview(storage.read_range(*place)), item)


class MediaCache(StoreCache):
    """For what is made of media files."""

    def __init__(self, stock: Stock, segment: SegmentWriter, settings: Mapping[str, str]) -> None:
        """`settings` has, for each kind of media, a digest of all that shapes its tensors."""
        super().__init__(stock, segment)
        self._settings, self._annotations = settings, ""

    def begin(self, annotations: str) -> None:
        """Before each sample, with its `source`."""
        self._annotations, self.used = annotations, []

    def cached(
        self,
        media: Sequence[Media],
        given: object,
        make: Callable[[set[str]], tuple[T, object]],
        kind: Any,
        notes: set[str],
        variants: Iterable[object] = (None,),
    ) -> T:
        """What `make` gives for this media, which it decodes and hands to `stored`.

        Its result has the type `kind`. It may depend on the settings and on `given`. `make` is
        passed a set for its notes, and also returns what else it read: one of `variants`.
        """
        source, kind = source_of(media[0], self._annotations), tuple[kind, list[str]]
        base = key_of([[(self._settings[item.kind], content_of(item)) for item in media], given])
        tried = variants if source in self._sources else ()
        found = next(filter(None, (self.find(source, [base, v], kind) for v in tried)), None)
        if found is None:
            before, heard = len(self.used), set[str]()
            value, variant = make(heard)
            kept = value, sorted(heard)
            found = self.keep(source, [base, variant], kept, kind, self.used[before:])
            self.decoded += len(media)
        notes.update(found[1])
        return cast(T, found[0])

    def stored(
        self, item: MediaItem, tensors: Mapping[str, NDArray[Any]], first: Media | None
    ) -> MediaItem:
        """Like `put`, given the first of the media that they were made from, if there is any."""
        return self.put(item, tensors, source_of(first, self._annotations) if first else 0)


class DryCache(MediaCache):
    """Decodes and writes nothing: it counts an item that it lacks, and gives its sample up."""

    def __init__(self, stock: Stock, settings: Mapping[str, str]) -> None:
        super().__init__(stock, SegmentWriter(PartOutput("")), settings)

    def cached(self, media: Sequence[Media], given: object, _: Any, *more: Any) -> Any:
        def lacking(notes: set[str]) -> NoReturn:
            self.decoded += len(media)
            raise BadSample("missing_media", "it is not in the store")

        return super().cached(media, given, lacking, *more)

    def stored(self, item: MediaItem, *_: Any) -> MediaItem:
        return item


@cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(tuple[kind, list[str]]).decode
