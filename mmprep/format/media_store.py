"""An encoded folder's media: each distinct item once, under a key that follows from its content.

Segments are tars that never change, and an index says where each key lies. Both are named by their
content, so that an update can add its own beside those that the finished output still needs.
"""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import RunError, SettingsError
from mmprep.format.manifest import (
    MANIFEST,
    REMAKE,
    EncodeManifest,
    File,
    Manifest,
    PackManifest,
    digest,
    read_any_manifest,
    read_manifest,
)
from mmprep.format.meta import MediaItem
from mmprep.format.records import Record, arrays_in, media_size
from mmprep.format.shards import VALIDATION

MEDIA = "media/"
KEY_SIZE = 24
"""Hexadecimal digits."""
KEY = np.dtype(f"S{KEY_SIZE}")
ENTRY = np.dtype(
    [("key", KEY), ("source", "<u8"), ("segment", "<u4"), ("offset", "<u8"), ("size", "<u8")]
)
"""`source` hashes the name of the file that it was made from. A key has an entry for each such."""
Entries = NDArray[np.void]

_STORE_FILE = re.compile(rf"{MEDIA}[0-9a-f]{{{KEY_SIZE}}}\.(tar|index)")
_BUCKET = 256
"""Entries that a look-up reads."""
_BUCKETS_KEPT = 4096


class _IndexHead(msgspec.Struct):
    segments: list[File]
    entries: int
    firsts: list[str]
    """The first key of each bucket."""


def is_store_file(name: str) -> bool:
    return name.startswith(MEDIA) and bool(_STORE_FILE.fullmatch(name))


def is_store_index(name: str) -> bool:
    return name.endswith(".index") and is_store_file(name)


def store_files(folder: str) -> list[str]:
    """Whether or not a manifest lists them."""
    names = (MEDIA + name for name in storage.names_in(storage.join(folder, MEDIA)))
    return list(filter(is_store_file, names))


def segment_name(keys: Sequence[str], written: storage.Writer) -> str:
    return f"{MEDIA}{digest([keys, written.size, written.crc32])[:KEY_SIZE]}.tar"


def dump_store_index(segments: Sequence[File], entries: Entries) -> tuple[str, bytes]:
    """Its name and its bytes: the length of a JSON head, that head, and the entries by key."""
    entries = entries[np.lexsort((entries["source"], entries["key"]))]
    firsts = entries["key"][::_BUCKET].astype(str).tolist()
    head = msgspec.json.encode(_IndexHead(list(segments), len(entries), firsts))
    data = b"".join([len(head).to_bytes(8, "little"), head, entries.data])
    return _index_name(data), data


def _index_name(data: bytes) -> str:
    return f"{MEDIA}{hashlib.sha256(data).hexdigest()[:KEY_SIZE]}.index"


def read_store_index(folder: str, name: str) -> tuple[list[File], Entries]:
    """All of it. One that is damaged lists nothing."""
    data = storage.read(storage.join(folder, name))
    if _index_name(data) != name:
        return [], np.zeros(0, ENTRY)
    start = 8 + int.from_bytes(data[:8], "little")
    head = msgspec.json.decode(data[8:start], type=_IndexHead)
    return head.segments, np.frombuffer(data, ENTRY, offset=start)


class _Lookup:
    """In the index of a finished folder, by ranged reads, so that memory does not grow with it."""

    def __init__(self, folder: str) -> None:
        self.folder, self.segments, self.firsts = folder, list[File](), np.zeros(0, KEY)
        for file in read_manifest(folder, EncodeManifest).indexes:
            if is_store_index(file.name):
                self._open(storage.join(folder, file.name), file.size)

    def _open(self, path: str, size: int) -> None:
        length = int.from_bytes(storage.read_range(path, 0, 8), "little")
        try:
            data = storage.read_range(path, 8, min(length, size - 8))
            head = msgspec.json.decode(data, type=_IndexHead)
        except (msgspec.DecodeError, UnicodeError):
            raise RunError(f"{path} is damaged; {REMAKE}") from None
        self.segments, self.firsts = head.segments, np.array(head.firsts, KEY)
        self._entries = path, 8 + length, head.entries

    def find(self, key: str) -> tuple[str, int] | None:
        wanted = key.encode()
        if (number := int(self.firsts.searchsorted(wanted, "right")) - 1) < 0:
            return None
        bucket = _bucket(*self._entries, number)
        for entry in bucket[bucket["key"] == wanted][:1]:
            for segment in self.segments[entry["segment"] :][:1]:
                return storage.join(self.folder, segment.name), int(entry["offset"])
        return None


@lru_cache(_BUCKETS_KEPT)
def _bucket(path: str, start: int, entries: int, number: int) -> Entries:
    first, size = number * _BUCKET, ENTRY.itemsize
    data = storage.read_range(path, start + first * size, min(_BUCKET, entries - first) * size)
    return np.frombuffer(data, ENTRY)


class MediaFinder:
    """Finds the media that records do not hold themselves."""

    def __init__(self, folders: Sequence[str]) -> None:
        """The encoded folders, in the order that an item's `store` counts."""
        self._folders, self._lookups = folders, dict[int, _Lookup]()

    @classmethod
    def of(cls, folder: str, manifest: Manifest) -> "MediaFinder":
        if not isinstance(manifest, PackManifest):
            return cls([folder])
        return cls([link.followed(folder) for link in manifest.links or ()])

    @classmethod
    def beside(cls, path: str) -> "MediaFinder":
        """For the records of this part or shard."""
        folder = path.rpartition("/")[0]
        if not storage.exists(storage.join(folder, MANIFEST)):
            folder = folder.removesuffix(f"/{VALIDATION[:-1]}")
        return cls.of(folder, read_any_manifest(folder))

    def open(self) -> None:
        """Fails now, if a folder is not there, and not at the first pack that needs it."""
        for number in range(len(self._folders)):
            self._lookup(number)

    def _lookup(self, number: int) -> _Lookup:
        if (lookup := self._lookups.get(number)) is None:
            try:
                lookup = self._lookups[number] = _Lookup(self._folders[number])
            except SettingsError as error:
                raise RunError(
                    f"the shards link to the media of {self._folders[number]}, but {error}. Keep "
                    "that folder where it was beside the shards, or pack again"
                ) from None
        return lookup

    def locate(self, record: Record, item: MediaItem) -> tuple[str, int]:
        """The file and the byte at which the tar header of the item's first member lies."""
        if not item.stored:
            return record.path, record.offset + record.start_of(item)
        folder = self._folders[item.store]
        part, _, offset = item.stored.rpartition(":")
        if part:  # See `key_in_part`.
            return storage.join(folder, part), int(offset)
        if found := self._lookup(item.store).find(item.stored):
            return found
        raise RunError(
            f"{_name(record, item)} is no longer in {folder}, since it was changed or removed "
            "there; pack again"
        )

    def fill(self, record: Record, data: memoryview) -> None:
        """Reads and checks what a record lacks. `data` has room for it as if it held all."""

        def read(item: MediaItem) -> None:
            start = record.start_of(item)
            try:
                self._read(record, item, data[start : start + media_size(item)])
            except RunError:
                self._lookups.pop(item.store, None)  # An update may have moved it.
                self._read(record, item, data[start : start + media_size(item)])

        items = [item for item in record.meta.media if item.stored]
        folders = (self._folders[item.store] for item in items[1:])
        list(storage.each(read, items, next(filter(storage.is_remote, folders), "")))

    def _read(self, record: Record, item: MediaItem, data: memoryview) -> None:
        try:
            path, offset = self.locate(record, item)
            storage.read_into(path, offset, data)
        except FileNotFoundError as error:
            raise RunError(
                f"{error.filename} is gone, which {_name(record, item)} needs; restore it, or "
                "encode again with --overwrite"
            ) from None
        start = record.start_of(item)
        for member in item.members.values():
            first = record.offsets[member.file] - start
            if storage.crc32(data[first : first + member.size]) != member.crc32:
                raise RunError(
                    f"{path} is damaged or was replaced: {_name(record, item)} fails its check "
                    f"there; {REMAKE}"
                )

    def tensors(self, record: Record, item: MediaItem) -> dict[str, NDArray[Any]]:
        """All of an item's, checked."""
        self._read(record, item, data := memoryview(bytearray(media_size(item))))
        return arrays_in(data, item)

    def tensor(
        self, record: Record, item: MediaItem, name: str, index: int | None = None
    ) -> NDArray[Any]:
        """A media member, or one entry of its first axis."""
        member, (path, offset) = item.members[name], self.locate(record, item)
        values, shape = record.values(member), member.shape
        start, size = offset + values.start - record.start_of(item), values.stop - values.start
        if index is not None:
            size, shape = size // shape[0], shape[1:]
            start += index * size
        data = storage.read_range(path, start, size) if size else b""
        return np.frombuffer(data, member.dtype).reshape(shape)


def key_in_part(record: Record, item: MediaItem) -> str:
    """In place of a key, for an item that lies in its part, as in the first release's folders."""
    return f"{record.path.rpartition('/')[2]}:{record.offset + record.start_of(item)}"


def _name(record: Record, item: MediaItem) -> str:
    document = record.meta.documents[item.block[0]]
    return f"the {item.kind} of sample {document.id!r} ({document.source}:{document.record})"
