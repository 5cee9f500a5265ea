"""Writing a local file. One that is meant for object storage is moved there once it is whole."""

import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Self

from zlib_ng import zlib_ng

from mmprep.storage.files import make_folder
from mmprep.storage.reading import open_file, read_into

Bytes = bytes | bytearray | memoryview

_BLOCK = 16 << 20
_WRITE_BEHIND = 2 << 20
_CAN_ADVISE = hasattr(os, "posix_fadvise")
_COPY_BLOCK = 1 << 20
"""Stays in the processor's cache, so that checking a copy costs next to nothing."""


def crc32(data: Bytes, start: int = 0) -> int:
    return zlib_ng.crc32(data, start)


def file_crc32(location: str) -> int:
    checksum = 0
    with open_file(location) as file:
        while block := file.read(_BLOCK):
            checksum = crc32(block, checksum)
    return checksum


class Writer:
    """A new file that knows its own size and CRC32."""

    def __init__(self, path: str, durable: bool = False) -> None:
        """Closing a `durable` file waits until the disk has it."""
        self._durable = durable
        make_folder(os.path.dirname(path))
        self.path, self._file = path, open(path, "wb", buffering=1 << 18)  # noqa: SIM115
        self.size = 0
        self.crc32 = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                self._file.flush()
                if self._durable:
                    os.fsync(self._file.fileno())
        except OSError as late:
            error = late
            raise
        finally:
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = self.path
            with suppress(OSError) if error else nullcontext():
                self._file.close()  # A network file system may report a failure only now.

    def write(self, data: Bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32 = crc32(data, self.crc32)

    def flush(self) -> None:
        """So that what it has been given can be read."""
        self._file.flush()

    def write_known(self, pieces: Iterable[Bytes], checksum: int) -> None:
        """Append pieces whose joint CRC32 is known."""
        self._count(sum(map(self._file.write, pieces)), checksum)

    def _count(self, size: int, checksum: int) -> None:
        # Starts the disk on what was written, and frees what it has finished. Left to fill the
        # page cache, a large output drives out the inputs, and each new page is slow to get.
        if (self.size + size) // _WRITE_BEHIND > self.size // _WRITE_BEHIND and _CAN_ADVISE:
            with suppress(OSError):  # It is only advice, which a system may refuse.
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.size += size
        self.crc32 = zlib_ng.crc32_combine(self.crc32, checksum, size)

    @cached_property
    def _buffer(self) -> memoryview:
        return memoryview(bytearray(_COPY_BLOCK))

    def copy(self, source: str, offset: int, size: int) -> int:
        """Append a range of another file, and return its CRC32."""
        checksum = 0
        for start in range(offset, offset + size, _COPY_BLOCK):
            block = self._buffer[: offset + size - start]
            read_into(source, start, block)
            checksum = crc32(block, checksum)
            self._file.write(block)
        self._count(size, checksum)
        return checksum
