"""A file's content as plain bytes or UTF-8, whatever its compression and encoding."""

import codecs
import json
import uuid
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Self

import pyarrow as pa

from mmprep import storage
from mmprep.errors import RunError, SettingsError

BLOCK_BYTES = 4 << 20
"""About the size of a chunk of a text file."""
HEAD_BYTES = 1 << 20
"""What detection looks at."""

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}


def _keep_invalid(error: UnicodeError) -> tuple[str, int]:
    """Undecodable bytes stay invalid as UTF-8, so that only their own record is rejected."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


_KEEP_INVALID = "mmprep.keep_invalid"
codecs.register_error(_KEEP_INVALID, _keep_invalid)


def _marked_encoding(data: bytes) -> tuple[str | None, int]:
    """The encoding that a byte-order mark names, and the mark's length.

    >>> _marked_encoding("a".encode("utf-16")), _marked_encoding("a".encode("utf-16-le"))
    (('utf-16', 2), (None, 0))
    """
    name = json.detect_encoding(data)
    mark = "".encode(name)  # Only the codecs that read a mark write one.
    return name if mark else None, len(mark)


def _unmarked_encoding(head: bytes) -> str:
    """UTF-8, unless most characters are Latin ones in UTF-32 or UTF-16.

    `json.detect_encoding` judges by the first character alone. That is ASCII in JSON, but need
    not be in a table or a text, so each character is put to it.
    """
    for width in (4, 2) if head else ():
        name = mode(json.detect_encoding(head[i : i + width]) for i in range(0, len(head), width))
        if name.startswith(f"utf-{8 * width}"):
            return name
    return "utf-8"


def as_utf8(data: bytes, encoding: str | None) -> bytes:
    """For a text that is held whole. A byte-order mark overrules `encoding`."""
    if not (encoding := _marked_encoding(data)[0] or encoding):
        return data
    return data.decode(encoding, _KEEP_INVALID).lstrip("\ufeff").encode(errors="surrogateescape")


@dataclass(frozen=True)
class FileStream:
    """A file's decompressed content, with text as UTF-8. Offsets count those bytes."""

    path: str
    compression: str | None = None
    encoding: str = "utf-8"
    mark_bytes: int = 0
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
        marked, mark_bytes = _marked_encoding(head := self.head(256))
        if marked:  # UTF-8 needs no decoder, and can then be read at any offset.
            return replace(self, encoding=marked.removesuffix("-sig"), mark_bytes=mark_bytes)
        name = codecs.lookup(encoding or _unmarked_encoding(head)).name
        if head and name in ("utf-16", "utf-32"):
            raise SettingsError(
                f"{self.path} has no byte-order mark, so --encoding {encoding} does not say how to "
                f"read it; give {name}-le or {name}-be"
            )
        return replace(self, encoding=name)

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
            for text in codecs.iterdecode(blocks, self.encoding, _KEEP_INVALID):
                yield text.encode(errors="surrogateescape")

    def _stored(self, size: int) -> Iterator[bytes]:
        with storage.open_file(self.path) as file:
            try:
                source = (
                    pa.CompressedInputStream(file, self.compression) if self.compression else file
                )
                mark = source.read(self.mark_bytes)
                if self.encoding != "utf-8":
                    yield mark  # The decoder takes the byte order from it.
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
            return bytes(storage.read_range(self.path, self.mark_bytes + offset, size))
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
