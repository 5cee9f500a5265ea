"""A file's content as plain bytes or UTF-8, whatever its compression and encoding."""

import codecs
import uuid
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from mmprep import storage
from mmprep.errors import RunError

BLOCK_BYTES = 4 << 20
"""About the size of a chunk of a text file."""
HEAD_BYTES = 1 << 20
"""What detection looks at."""

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def _keep_invalid(error: UnicodeError) -> tuple[str, int]:
    """Undecodable bytes stay invalid as UTF-8, so that only their own record is rejected."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("mmprep.spoil", _keep_invalid)


def as_utf8(data: bytes, encoding: str | None) -> bytes:
    """For a text that is held whole. A byte-order mark overrules `encoding`."""
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return as_utf8(data[len(mark) :], name)
    return (
        data.decode(encoding, "mmprep.spoil").encode(errors="surrogateescape") if encoding else data
    )


@dataclass(frozen=True)
class FileStream:
    """A file's decompressed content, with text as UTF-8. Offsets count those bytes."""

    path: str
    compression: str | None = None
    encoding: str = "utf-8"
    skip: int = 0
    """The length of a byte-order mark."""
    opened: uuid.UUID = field(default_factory=uuid.uuid4)
    """Tells it from a stream of another file that once had this path."""

    @classmethod
    def of(cls, path: str) -> Self:
        with storage.open_file(path) as file:
            magic = file.read(4)
        return cls(path, _COMPRESSIONS.get(magic) or _COMPRESSIONS.get(magic[:2]))

    def as_text(self, encoding: str | None) -> Self:
        """A byte-order mark overrules `encoding`."""
        head = self.head(256)
        for mark, name in _MARKS.items():
            if head.startswith(mark):
                return replace(self, encoding=name, skip=len(mark))
        zeros = head[::2].count(0), head[1::2].count(0)
        if not encoding and max(zeros) > len(head) / 4 and min(zeros) < max(zeros) / 8:
            encoding = "utf-16-le" if zeros[1] > zeros[0] else "utf-16-be"
        return replace(self, encoding=codecs.lookup(encoding or "utf-8").name)

    def head(self, size: int = HEAD_BYTES) -> bytes:
        with closing(self.blocks(size)) as blocks:
            return next(blocks, b"")

    def whole(self) -> bytes:
        return b"".join(self.blocks())

    def blocks(self, size: int = 0) -> Generator[bytes, None, None]:
        blocks = self._stored(size or BLOCK_BYTES)
        if self.encoding == "utf-8":
            yield from blocks
        else:
            for text in codecs.iterdecode(blocks, self.encoding, "mmprep.spoil"):
                yield text.encode(errors="surrogateescape")

    def _stored(self, size: int) -> Iterator[bytes]:
        with storage.open_file(self.path) as file:
            try:
                source = (
                    pa.CompressedInputStream(file, self.compression) if self.compression else file
                )
                source.read(self.skip)
                while block := source.read(size):
                    yield block
            except OSError as error:
                if error.errno:
                    raise
                raise RunError(
                    f"{self.path} is cut short or damaged ({self.compression}: {error}); fetch it "
                    "again"
                ) from None

    def read(self, offset: int, size: int) -> bytes:
        if not self.compression and self.encoding == "utf-8":
            return bytes(storage.read_range(self.path, self.skip + offset, size))
        global _reader
        if _reader is None or _reader.stream != self or _reader.position > offset:
            _reader = _ForwardReader(self, self.blocks())
        return _reader.read(offset, size)


@dataclass
class _ForwardReader:
    """Reads a stream that cannot seek. A worker's chunks ascend, so it decodes a file once."""

    stream: FileStream
    blocks: Iterator[bytes]
    position: int = 0
    held: bytearray = field(default_factory=bytearray)
    """The bytes from `position` on."""

    def read(self, offset: int, size: int) -> bytes:
        while True:
            passed = min(offset - self.position, len(self.held))
            del self.held[:passed]
            self.position += passed
            if self.position == offset and len(self.held) >= size:
                return bytes(self.held[:size])
            if (block := next(self.blocks, None)) is None:
                raise RunError(f"{self.stream.path} is shorter than it was; run this again")
            self.held += block


_reader: _ForwardReader | None = None
