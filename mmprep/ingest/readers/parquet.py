"""Parquet, with or without embedded media."""

from collections.abc import Iterator, Sequence
from typing import Any

from mmprep.format.tables import open_table
from mmprep.ingest.readers.arrow import columns_of, rows_of, schema_decoder
from mmprep.ingest.readers.base import (
    BATCH_BYTES,
    CHUNK_BYTES,
    CHUNK_ROWS,
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    pick,
)


def parquet_columns(path: str) -> tuple[str, ...]:
    with open_table(path) as table:
        return columns_of(table.schema_arrow)


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    """`offset` is the row group, and `size` the rows of it that come before the chunk."""
    with open_table(source.stream.path) as table:
        metadata, first = table.metadata, 1
    for number in range(metadata.num_row_groups):
        rows = metadata.row_group(number).num_rows
        step = min(CHUNK_ROWS, _rows_in(CHUNK_BYTES, metadata.row_group(number)))
        for start in range(0, rows, step):
            yield Chunk(source, first + start, min(step, rows - start), number, start)
        first += rows


def _rows_in(size: int, group: Any) -> int:
    return max(1, int(size * group.num_rows // max(1, group.total_byte_size)))


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    return pick(enumerate(_values(chunk), chunk.first), rows)


def _values(chunk: Chunk) -> Iterator[Any]:
    with open_table(chunk.source.stream.path) as table:
        size = min(1024, _rows_in(BATCH_BYTES, table.metadata.row_group(chunk.offset)))
        skip, columns = chunk.size, list(chunk.source.columns or ())
        decode = schema_decoder(table.schema_arrow)
        for batch in table.iter_batches(size, [chunk.offset], columns, use_threads=False):
            if skip < len(batch):
                yield from rows_of(batch.slice(skip), decode)
            skip = max(0, skip - len(batch))


PARQUET = Container(_chunks, _read, holds_media=True)
