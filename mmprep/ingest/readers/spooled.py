"""Records from Python, kept in a file for the workers: each is its length, then MessagePack."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import msgspec

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.ingest.readers.base import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    pick,
)
from mmprep.ingest.values import bad_record, not_unicode

MAGIC = b"\x89mmprep records\n"
_LENGTH = 8


def write_records(records: Iterable[Any | BadSample], file: IO[bytes]) -> None:
    file.write(MAGIC)
    for record in records:
        try:
            data = _encoded(record)
        except UnicodeEncodeError:
            data = _encoded(not_unicode())
        except OverflowError:
            data = _encoded(bad_record("a number needs over 64 bits; give it as text"))
        file.write(len(data).to_bytes(_LENGTH, "little"))
        file.write(data)


def _encoded(record: Any) -> bytes:
    """A reject's reason and message, or else no reason and the record."""
    bad = isinstance(record, BadSample)
    return msgspec.msgpack.encode([record.reason, record.message] if bad else [None, record])


def _extents(file: IO[bytes], offset: int) -> Iterator[tuple[int, int]]:
    """Each record's end and size, with the file at its start."""
    file.seek(offset)
    while size := int.from_bytes(file.read(_LENGTH), "little"):
        yield (offset := offset + _LENGTH + size), size
        file.seek(offset)


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    first, count, offset = 1, 0, len(MAGIC)
    with storage.open_file(source.stream.path) as file:
        for end, _ in _extents(file, offset):
            count += 1
            if count == CHUNK_ROWS or end - offset >= CHUNK_BYTES:
                yield Chunk(source, first, count, offset)
                first, count, offset = first + count, 0, end
    yield Chunk(source, first, count, offset)


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    with storage.open_file(chunk.source.stream.path) as file:
        for number, (_, size) in pick(enumerate(_extents(file, chunk.offset), chunk.first), rows):
            reason, value = msgspec.msgpack.decode(file.read(size))
            yield number, BadSample(reason, value) if reason else value


SPOOLED = Container(_chunks, _read)
