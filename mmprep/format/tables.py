"""Parquet files, through `storage`."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format.manifest import REMAKE

ROW_GROUP = 1024
"""Small, since an encode part reads only its own few rows."""


class _NoPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ImportError(name)


def forgo_pandas() -> None:
    """Keep Arrow from importing pandas to look for its types. Only for a process of our own.

    Where pandas is installed, this saves each process 0.2 s and 39 MiB: a quarter of the time
    and memory of ingesting 1,000 records.
    """
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])  # It looks only once.
    finally:
        sys.meta_path.remove(finder)


def dump_table(table: pa.Table, varied: Collection[str] = (), group: int = ROW_GROUP) -> memoryview:
    """`varied` are columns whose values seldom repeat, so that a dictionary only costs time."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=group,
        compression="zstd",
        use_dictionary=[name for name in table.column_names if name not in varied],
        write_statistics=False,
        write_page_checksum=True,
    )
    return memoryview(sink.getvalue())


@contextmanager
def open_table(path: str, data: bytes | None = None) -> Iterator[pq.ParquetFile]:
    """`data` are the file's bytes, if they have been read."""
    with storage.open_file(path) if data is None else pa.BufferReader(data) as file:
        try:
            yield pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise RunError(
                f"{path} is damaged ({str(error).strip()}); restore it or make it again"
            ) from None


def read_table(
    path: str,
    columns: list[str] | None = None,
    rows: int | None = None,
    data: bytes | None = None,
    optional: Collection[str] = (),
) -> pa.Table:
    """Of a table that a stage wrote. `rows` are as many as its manifest lists.

    An `optional` column is left out if the table lacks it.
    """
    with open_table(path, data) as file:
        table = file.read(columns, use_threads=False)
        require_shape(path, table, [name for name in columns or () if name not in optional], rows)
    return table


def require_shape(path: str, table: pa.Table, columns: list[str], rows: int | None = None) -> None:
    """Parquet has checksums for its values, but not for its columns' names or its counts."""
    if lacking := set(columns) - set(table.column_names):
        raise RunError(f"{path} is damaged: it has no column {min(lacking)!r}; {REMAKE}")
    if rows not in (None, len(table)):
        raise RunError(
            f"{path} has {len(table):,} rows, but the manifest beside it lists {rows:,}; {REMAKE}"
        )
