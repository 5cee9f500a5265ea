"""Reading local and remote files, whole or as byte ranges."""

import errno
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from mmprep.errors import BadSample, RunError
from mmprep.storage import remote
from mmprep.storage.files import each, file_size
from mmprep.storage.locations import is_remote
from mmprep.storage.retry import with_retries

_FIRST_WINDOW = 1 << 18
_LAST_WINDOW = 1 << 24
_SHORT_GAP = 1 << 15
"""Bytes that a disk reads in about the time of one more request."""


class _LocalFile:
    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, -1
        with_retries(self._open, path)
        self.size = os.fstat(self._descriptor).st_size

    def _open(self) -> None:
        if self._descriptor < 0:
            self._descriptor = os.open(self._path, os.O_RDONLY)

    def read(self, offset: int, size: int) -> bytes:
        def attempt() -> bytes:
            self._open()
            try:
                return os.pread(self._descriptor, size, offset)
            except OSError:
                self.close()  # A stale handle stays stale.
                raise

        return with_retries(attempt, self._path)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class _RemoteFile:
    """Reads ahead, and further each time that reading goes on where it stopped."""

    def __init__(self, url: str, size: int, end: int) -> None:
        self._url, self.size, self._end = url, size, end
        self._start, self._held, self._window = 0, b"", _FIRST_WINDOW

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset - self._start < len(self._held):
            onward = self._held and 0 <= offset - self._start - len(self._held) < self._window
            self._window = min(4 * self._window, _LAST_WINDOW) if onward else _FIRST_WINDOW
            end = min(offset + max(size, self._window), self._end)
            self._start, self._held = offset, _read_exactly(self._url, offset, end - offset)
        return self._held[offset - self._start : offset - self._start + size]

    def close(self) -> None:
        self._held = b""


class _OpenFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.close = file, file.close

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


_Backend = _LocalFile | _RemoteFile | _OpenFile


class _RangeFile(io.RawIOBase):
    """A file, or a byte range of one, as a file object."""

    def __init__(self, name: str, source: _Backend, offset: int, size: int) -> None:
        self.name = name
        self._source, self._offset, self._size, self._position = source, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if not 0 <= position < 1 << 62:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes:
        if (size := min(most, self._size - self._position)) <= 0:
            return b""
        data = self._source.read(self._offset + self._position, size)
        self._position += len(data)
        return data

    def close(self) -> None:
        self._source.close()
        super().close()


def _buffered(name: str, source: _Backend, offset: int, size: int) -> BinaryIO:
    return io.BufferedReader(_RangeFile(name, source, offset, size), 1 << 15)


def _read_exactly(url: str, offset: int, size: int) -> bytes:
    try:
        data = remote.read(url, offset, offset + size) if size else b""
    except FileNotFoundError:
        raise RunError(f"{url} is gone; restore it or make it again") from None
    if len(data) > size:
        raise RunError(
            f"the server of {url} gives no ranges of files; copy the files from it first"
        )
    if len(data) < size:
        raise _cut_short(url)
    return data


def _cut_short(location: str) -> RunError:
    return RunError(f"{location} is shorter than it was; restore it or make it again")


def open_range(name: str, file: BinaryIO, offset: int, size: int) -> BinaryIO:
    return _buffered(name, _OpenFile(file), offset, size)


_END = 1 << 20
DIGESTED_WHOLE = 4 * _END
"""The most bytes of a file of which `content_digest` always reads all."""


def open_file(location: str) -> BinaryIO:
    source: _LocalFile | _RemoteFile
    if not is_remote(location):
        source = _LocalFile(location)
    elif (size := file_size(location)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)
    else:
        source = _RemoteFile(location, size, size)
    return _buffered(location, source, 0, source.size)


def media_range(
    location: str, whole: int, offset: int | None, size: int | None
) -> tuple[str, int, int]:
    """A byte range's name for messages, its start and its size."""
    start, name = offset or 0, location if offset is None else f"{location}:{offset}"
    size = whole - start if size is None else size
    if size <= 0 or start + size > whole:
        problem = "ends after the file does" if size else "is empty"
        raise BadSample("truncated_media", f"{name} {problem}; fetch it again")
    return name, start, size


def open_media(location: str, offset: int | None = None, size: int | None = None) -> BinaryIO:
    """Open a file, or a range of one, that a sample names. A wrong path is that sample's fault."""
    whole = file_size(location)
    if whole is None:
        raise BadSample(
            "missing_media",
            f"{location} is no file; restore it, or ingest again with --media-root or --redirect",
        )
    name, start, size = media_range(location, whole, offset, size)
    if is_remote(location):
        return _buffered(name, _RemoteFile(location, whole, start + size), start, size)
    try:
        return _buffered(name, _LocalFile(location), start, size)
    except PermissionError:
        raise BadSample("missing_media", f"{location} may not be read; allow reading it") from None


def read(location: str) -> bytes:
    if is_remote(location):
        return remote.read(location, 0, None)
    with open_file(location) as file:
        return file.read()


def read_into(location: str, offset: int, buffer: memoryview) -> None:
    """Fill `buffer` with one ranged read."""

    def attempt() -> int:
        with open(location, "rb") as file:
            file.seek(offset)
            return file.readinto(buffer)

    if is_remote(location):
        buffer[:] = _read_exactly(location, offset, len(buffer))
    elif with_retries(attempt, location) != len(buffer):
        raise _cut_short(location)


def expect(location: str, offset: int, size: int) -> None:
    """Have a disk start on a range that is about to be read, so that scattered reads overlap."""
    _expect(location, [(offset, size)])


def _expect(location: str, ranges: Iterable[tuple[int, int]]) -> None:
    if hasattr(os, "posix_fadvise") and not is_remote(location):
        with suppress(OSError, ValueError, OverflowError):
            descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
            try:
                for offset, size in ranges:
                    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def read_range(location: str, offset: int, size: int) -> bytearray:
    buffer = bytearray(size)
    read_into(location, offset, memoryview(buffer))
    return buffer


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """For many small ones, each a location, an offset and a size. The disk is told of all first."""
    by_file = defaultdict[str, list[tuple[int, int, int]]](list)
    for number, (location, offset, size) in enumerate(ranges):
        by_file[location].append((offset, size, number))
    if far := next(filter(is_remote, by_file), None):
        return list(each(lambda place: bytes(read_range(*place)), ranges, far))
    found = [b""] * len(ranges)

    def fetch(location: str) -> None:
        with open(location, "rb", buffering=0) as file:
            descriptor = file.fileno()
            for offset, size, number in by_file[location]:
                found[number] = data = os.pread(descriptor, size, offset)
                if len(data) != size:
                    raise _cut_short(location)

    for location, places in by_file.items():
        places.sort()
        _expect(location, _stretches(places))
    for location in by_file:
        with_retries(partial(fetch, location), location)
    return found


def _stretches(places: Sequence[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    """Offsets and sizes that cover these ascending ones, and any short gaps between them."""
    start = end = places[0][0]
    for offset, size, _ in places:
        if offset > end + _SHORT_GAP:
            yield start, end - start
            start = offset
        end = offset + size
    yield start, end - start


def content_digest(location: str, ends_suffice: bool = False) -> str:
    """With `ends_suffice`, a large file is known by its size and its first and last megabyte."""
    digest = hashlib.sha256()
    with open_file(location) as file:
        size = file.seek(0, 2)
        if ends_suffice and size > DIGESTED_WHOLE:
            digest.update(b"%d " % size)
            starts = [0, size - _END]
        else:
            starts = list(range(0, size, _END))
        for start in starts:
            file.seek(start)
            digest.update(file.read(_END))
    return digest.hexdigest()[:32]
