"""Zip archives as folders: `a.zip/b/c.jpg` is a file. These functions also take any other path."""

import io
import lzma
import posixpath
import re
import struct
import tempfile
import threading
import time
import zipfile
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import BinaryIO, NamedTuple

from mmprep.errors import BadSample
from mmprep.storage import files, reading
from mmprep.storage.locations import is_remote, join
from mmprep.storage.reading import open_range

_HEADER = struct.Struct("<4s22xHH")
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8 = 0x1, 0x800
_IN_MEMORY = 64 << 20
"""A larger member is unpacked into a temporary file, or if it is stored, read where it lies."""
_LARGEST = 4 << 30
"""The largest member that is unpacked, and the largest stored one whose checksum is compared."""
_DAMAGE = (BadSample, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, OSError)


class _ZipEntry(NamedTuple):
    header: int
    packed: int
    size: int
    crc32: int
    method: int
    encrypted: bool


class _ZipArchive:
    """One archive. Its list of members takes less memory than `zipfile` would keep."""

    def __init__(self, path: str, version: str) -> None:
        self.path, self.version, self.fault = path, version, ""
        self.members: dict[str, _ZipEntry] = {}
        self._checked = set[str]()
        try:
            with reading.open_file(path) as file, zipfile.ZipFile(file) as archive:
                listed = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            self.fault = f"{path} cannot be read as a zip archive ({error}); fetch it again, whole"
            return
        for info in listed:
            if not (name := _name(info)).endswith("/"):
                facts = info.header_offset, info.compress_size, info.file_size, info.CRC
                self.members[_normal_name(name)] = _ZipEntry(
                    *facts, info.compress_type, bool(info.flag_bits & _ENCRYPTED)
                )

    def readable_size(self, name: str) -> int | None:
        if self.fault:
            raise BadSample("bad_media", self.fault)
        if (member := self.members.get(name)) is None:
            return None
        if member.encrypted or member.method not in _METHODS:
            how = "encrypted" if member.encrypted else f"compressed by method {member.method}"
            raise BadSample("unsupported_media", f"{self.path}/{name} is {how}; unpack the archive")
        if member.method and member.size > _LARGEST:
            raise BadSample("too_large", f"{self.path}/{name} is over 4 GiB; unpack the archive")
        return member.size

    def open(self, name: str) -> BinaryIO:
        member = self.members[name]
        try:
            if member.method or member.size <= _IN_MEMORY or member.size != member.packed:
                return _unpacked(self.path, member)
            # From object storage, a clip should not cost the whole of a long video.
            if not (name in self._checked or member.size > _LARGEST or is_remote(self.path)):
                deque(_blocks(self.path, member), 0)
                self._checked.add(name)
            return _packed(self.path, member)
        except _DAMAGE as error:
            if getattr(error, "errno", None):
                raise
            cause = "its checksum is wrong" if "CRC" in str(error) else str(error) or "cut short"
            raise BadSample(
                "bad_media", f"{self.path}/{name} is damaged ({cause}); fetch the archive again"
            ) from None

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """The names in each folder."""
        folders: dict[str, set[str]] = {}
        for path in self.members:
            while path:
                path, _, name = path.rpartition("/")
                folders.setdefault(path, set()).add(name)
        return folders


def _name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if not (name.isascii() or info.flag_bits & _UTF8):
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so.
            return name.encode("cp437").decode()
    return name


def _normal_name(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _packed(path: str, member: _ZipEntry) -> BinaryIO:
    with reading.open_media(path, max(0, member.header), _HEADER.size) as file:
        magic, name, extra = _HEADER.unpack(file.read())
    if magic != b"PK\3\4":
        raise zipfile.BadZipFile("its header is missing")
    return reading.open_media(path, member.header + _HEADER.size + name + extra, member.packed)


def _blocks(path: str, member: _ZipEntry) -> Iterator[bytes]:
    """The member's content. `zipfile` compares the checksum after the last block."""
    info = zipfile.ZipInfo()
    info.compress_size, info.file_size = member.packed, member.size
    info.compress_type, info.CRC = member.method, member.crc32
    with _packed(path, member) as packed, zipfile.ZipExtFile(packed, "r", info) as content:
        while block := content.read(1 << 22):
            yield block


def _unpacked(path: str, member: _ZipEntry) -> BinaryIO:
    held = io.BytesIO() if member.size <= _IN_MEMORY else tempfile.TemporaryFile()  # noqa: SIM115
    held.writelines(_blocks(path, member))
    if held.tell() != member.size:
        raise EOFError
    return held


_ZIP = re.compile(r"\.[zZ][iI][pP]/")
_MOST_MEMBERS = 2_000_000
"""How many members a process lists in memory, apart from the archives that it keeps for good."""
_MOST_LOADS = 4
"""A probe, --dedup's two passes and a part each load an archive once. More means thrashing."""


class _ArchiveCache:
    """Archives' lists of members: an LRU cache bounded by members, and those kept for good.

    An archive is kept for good once it has been loaded over `_MOST_LOADS` times. On records
    shuffled over archives with twice the bound's members, that made `ingest` six times as fast
    as the LRU tier alone. `lru_cache` bounds archives, not members: with room for 8 it was eight
    times as slow on 100 small ones, and with room for 128 it keeps every large one in memory.
    """

    def __init__(self) -> None:
        self._recent, self._kept = OrderedDict[str, _ZipArchive](), dict[str, _ZipArchive]()
        self._members, self._loads, self._lock = 0, Counter[str](), threading.Lock()

    def get(self, path: str, version: str) -> _ZipArchive:
        with self._lock:
            if archive := self._recent.pop(path, None):
                self._members -= len(archive.members)
            archive = archive or self._kept.pop(path, None)
            if archive is None or archive.version != version:
                while self._members > _MOST_MEMBERS:
                    self._members -= len(self._recent.popitem(last=False)[1].members)
                archive = _ZipArchive(path, version)
                self._loads[path] += 1
            if self._loads[path] > _MOST_LOADS:
                self._kept[path] = archive
            else:
                self._recent[path] = archive
                self._members += len(archive.members)
            return archive


_cache = _ArchiveCache()


def _version(path: str) -> str | None:
    return None if files.file_size(path) is None else files.version_of(path)


@lru_cache(4096)
def _remote_version(path: str, minute: float) -> str | None:
    """Object storage is asked once a minute whether the archive has changed."""
    return _version(path)


def _find(location: str) -> tuple[_ZipArchive, str] | None:
    """The archive that a path leads into, and the name within it."""
    if not _ZIP.search(location):
        return None
    for match in _ZIP.finditer(location):
        path, minute = location[: match.end() - 1], time.monotonic() // 60
        # Without a version it is no file: a real folder may have such a name.
        if version := _remote_version(path, minute) if is_remote(path) else _version(path):
            return _cache.get(path, version), _normal_name(location[match.end() :])
    return None


def in_zip(location: str) -> bool:
    return _find(location) is not None


def file_size(location: str) -> int | None:
    """The size of a regular file; None if there is no such file."""
    if not (found := _find(location)):
        return files.file_size(location)
    return member.size if (member := found[0].members.get(found[1])) else None


def media_size(location: str) -> int | None:
    """Like `file_size`, but a damaged archive or an encrypted member raises `BadSample`."""
    if not (found := _find(location)):
        return files.file_size(location)
    return found[0].readable_size(found[1])


def media_version(location: str) -> files.MediaVersion:
    """A member of an archive is known by its checksum, and so outlasts a change of the others."""
    if not (found := _find(location)):
        return files.media_version(location)
    if member := found[0].members.get(found[1]):
        return files.MediaVersion(f"{member.size} {member.crc32} {member.encrypted}")
    return files.MediaVersion(found[0].version, is_folder=found[1] in found[0].folders)


def is_folder(location: str) -> bool:
    """An archive counts as a folder only with a slash after its name."""
    return found[1] in found[0].folders if (found := _find(location)) else files.is_folder(location)


def exists(location: str) -> bool:
    if not (found := _find(location)):
        return files.exists(location)
    return found[1] in found[0].members or found[1] in found[0].folders


def names_in(folder: str) -> list[str]:
    if not (found := _find(join(folder, ""))):
        return files.names_in(folder)
    return sorted(found[0].folders.get(found[1], ()))


def folders_in(folder: str, most: int) -> list[str]:
    """Of a local folder's first `most` entries, the visible folders and a few archives."""
    if found := _find(join(folder, "")):
        inner = (name for name in found[0].folders if name and posixpath.dirname(name) == found[1])
        return sorted(join(folder, posixpath.basename(name)) for name in islice(inner, most))
    return files.folders_in(folder, most)


def walk(root: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`, but sorted, without hidden names, and through each linked folder once."""
    if not (found := _find(join(root, ""))):
        yield from files.walk(root)
        return
    names = [name for name in names_in(root) if name[0] != "." and name != "__MACOSX"]
    inner = [name for name in names if join(found[1], name) in found[0].folders]
    yield root, inner, sorted(set(names) - set(inner))
    for name in inner:
        yield from walk(join(root, name))


def open_media(location: str, offset: int | None = None, size: int | None = None) -> BinaryIO:
    """Open a file, or a range of one, that a sample names. A wrong path is that sample's fault."""
    if not (found := _find(location)) or (whole := found[0].readable_size(found[1])) is None:
        return reading.open_media(location, offset, size)
    name, start, size = reading.media_range(location, whole, offset, size)
    return open_range(name, found[0].open(found[1]), start, size)
