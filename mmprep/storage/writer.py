"""Writing a local file. One that is meant for object storage is moved there once it is whole."""

import errno
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Self

from zlib_ng import zlib_ng

from mmprep.storage.files import make_folder
from mmprep.storage.locations import is_remote
from mmprep.storage.reading import open_file, read_range
from mmprep.storage.retry import with_retries

Bytes = bytes | bytearray | memoryview

_BLOCK = 16 << 20
_NO_KERNEL_COPY = {errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM}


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
        self._path, self._file = path, open(path, "wb", buffering=1 << 18)  # noqa: SIM115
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
                error.filename = self._path
            with suppress(OSError) if error else nullcontext():
                self._file.close()  # A network file system may report a failure only now.

    def write(self, data: Bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32 = crc32(data, self.crc32)

    def write_known(self, pieces: Iterable[Bytes], checksum: int) -> None:
        """Append pieces whose joint CRC32 is known."""
        self._count(sum(map(self._file.write, pieces)), checksum)

    def _count(self, size: int, checksum: int) -> None:
        self.size += size
        self.crc32 = zlib_ng.crc32_combine(self.crc32, checksum, size)

    def copy(self, source: str, offset: int, size: int, checksum: int) -> None:
        """Append a range of another file whose CRC32 is known, inside the kernel if it can."""
        self._file.flush()
        end = offset + size
        while offset < end:
            copied = 0 if is_remote(source) else self._copy_inside(source, offset, end - offset)
            if not copied:
                copied = self._file.write(read_range(source, offset, min(end - offset, _BLOCK)))
                self._file.flush()
            offset += copied
        self._count(size, checksum)

    def _copy_inside(self, source: str, offset: int, size: int) -> int:
        def attempt() -> int:
            with open(source, "rb", buffering=0) as file:
                return os.copy_file_range(file.fileno(), self._file.fileno(), size, offset)

        try:
            return with_retries(attempt, source) if hasattr(os, "copy_file_range") else 0
        except OSError as error:
            if error.errno not in _NO_KERNEL_COPY:
                raise
            return 0
