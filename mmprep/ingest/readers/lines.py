"""Files with one record a line. Any of the three kinds of line end will do."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mmprep.ingest import values
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.readers.stream import FileStream
from mmprep.ingest.values import decode_text, too_large


def whole_lines(stream: FileStream) -> Iterator[tuple[int, bytes | None]]:
    """The stream in pieces that end where lines do, and their sizes.

    A line that is too long is a piece of its own, None, and is never held in memory.
    """
    rest, dropped = bytearray(), 0
    for block in stream.blocks():
        # A carriage return at the very end may be half of a line end.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
        first = len(block[:end].splitlines(keepends=True)[0]) if end and (rest or dropped) else 0
        if dropped + len(rest) + (first if end else len(block)) > values.MAX_RECORD_BYTES:
            dropped, rest = dropped + len(rest), bytearray()
            if not end:
                dropped += len(block)
                continue
            yield dropped + first, None
            dropped, block, end = 0, block[first:], end - first
        if end:
            yield len(rest) + end, bytes(rest) + block[:end]
            rest.clear()
        rest += block[end:]
    if dropped or rest:
        yield (dropped, None) if dropped else (len(rest), bytes(rest))


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    first, offset = 1, 0
    for size, data in whole_lines(source.stream):
        lines = [b"?"] if data is None else data.splitlines()
        count = sum(map(bool, map(bytes.strip, lines)))
        yield Chunk(source, first, count, offset, size, too_large=data is None)
        first, offset = first + len(lines), offset + size


def by_line(parse: Callable[[bytes, AnnotationFile], Any]) -> Container:
    def read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
        if chunk.too_large:
            yield chunk.first, too_large()
            return
        lines = enumerate(chunk.data().splitlines(), chunk.first)
        numbered = [(number, line) for number, line in lines if line.strip()]
        for row in rows:
            number, line = numbered[row]
            yield number, value_or_error(parse, line, chunk.source)

    return Container(_chunks, read)


TEXT = by_line(lambda line, _: {"text": decode_text(line).lstrip("\ufeff").strip()})
