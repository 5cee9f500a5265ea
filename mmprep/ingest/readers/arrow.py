"""Arrow files, such as those of `save_to_disk`, and the rows of any Arrow data.

Rows are decoded by the features that the `datasets` library records in a table's schema.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import pyarrow as pa

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.ingest.readers.base import (
    BATCH_BYTES,
    CHUNK_BYTES,
    CHUNK_ROWS,
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    pick,
    value_or_error,
)
from mmprep.ingest.values import bad_record, brief

FeatureDecoder = Callable[[Any], Any]


def columns_of(schema: pa.Schema) -> tuple[str, ...]:
    # pandas saves its row numbers under such names.
    return tuple(name for name in schema.names if not name.startswith("__index_level_"))


def schema_decoder(schema: pa.Schema) -> FeatureDecoder | None:
    with suppress(KeyError, TypeError, msgspec.DecodeError):
        return feature_decoder(
            msgspec.json.decode(schema.metadata[b"huggingface"])["info"]["features"]
        )
    return None


def feature_decoder(feature: Any) -> FeatureDecoder | None:
    """Turns class numbers into names, and JSON text into values. None if there are neither.

    >>> label = {"_type": "ClassLabel", "names": ["cat", "dog"]}
    >>> feature_decoder({"a": {"_type": "List", "feature": label}})({"a": [1, -1]})
    {'a': ['dog', None]}
    """
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            return _each(lambda value: _class_name(value, names))
        case {"_type": "Json"}:
            return _each(_json)
        case {"_type": str(), "feature": inner} | [inner]:
            return feature_decoder(inner)
        case {"_type": str()}:
            return None
        case dict() if found := {
            k: decode for k, v in feature.items() if (decode := feature_decoder(v))
        }:
            return _each(lambda row: {k: found[k](v) if k in found else v for k, v in row.items()})
    return None


def _each(decode: FeatureDecoder) -> FeatureDecoder:
    """Apply `decode` inside lists at any level: a list of objects may be an object of lists."""

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return None if value is None else decode(value)

    return apply


def _class_name(value: Any, names: list[Any]) -> Any:
    if type(value) is not int:
        return value
    if value >= len(names):
        raise bad_record(f"there is no class {value} among {brief(names)}; correct the label")
    return names[value] if value >= 0 else None  # Test sets hide their labels as -1.


def _json(value: Any) -> Any:
    with suppress(TypeError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(value)
    return value


def rows_of(
    batch: pa.RecordBatch | pa.Table, decode: FeatureDecoder | None
) -> list[Any | BadSample]:
    try:
        rows: list[Any] = batch.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) > 1:
            return [row for i in range(len(batch)) for row in rows_of(batch.slice(i, 1), decode)]
        return [bad_record(f"a value cannot be read ({error!s:.200}); mend or remove the row")]
    # A struct gives every tool call the arguments of all the others, as nulls.
    for column in batch.schema:
        if "arguments: struct" in str(column.type) or "parameters: struct" in str(column.type):
            for row in rows:
                row[column.name] = _without_nulls(row[column.name])
    return [value_or_error(decode, row) for row in rows] if decode else rows


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


_FILE = b"ARROW1\0\0"
"""What follows this is a stream too."""
_MESSAGE = b"\xff\xff\xff\xff"
_END = _MESSAGE + bytes(4)


def is_arrow(head: bytes) -> bool:
    return head.startswith((_FILE, _MESSAGE))


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, pa.RecordBatchReader]]:
    """A local file is mapped, so that passing over a batch does not read it."""
    with storage.open_file(path) if storage.is_remote(path) else pa.memory_map(path) as file:
        try:
            if file.read(len(_FILE)) != _FILE:
                file.seek(0)
            yield file, pa.ipc.open_stream(file)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise _damaged(path, str(error).strip()) from None


def _damaged(path: str, cause: str) -> RunError:
    return RunError(f"{path} is cut short or damaged ({cause}); fetch it again")


def arrow_columns(path: str) -> tuple[str, ...]:
    with _opened(path) as (_, reader):
        return columns_of(reader.schema)


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    """`offset` is where a batch begins, and `size` the rows from there to the chunk."""
    with _opened(source.stream.path) as (file, reader):
        # Dictionaries lie between the batches, so that no batch can be read by itself.
        seekable = not any("dictionary<" in str(column.type) for column in reader.schema)
        start = offset = file.tell()
        first, skip, count, size = 1, 0, 0, 0.0
        for batch in reader:
            each, left = (file.tell() - start) / max(1, len(batch)), len(batch)
            while left:
                if not count and seekable:
                    offset, skip = start, len(batch) - left
                taken = min(left, CHUNK_ROWS - count, int((CHUNK_BYTES - size) / each) + 1)
                left, count, size = left - taken, count + taken, size + taken * each
                if count == CHUNK_ROWS or size >= CHUNK_BYTES:
                    yield Chunk(source, first, count, offset, skip)
                    first, skip, count, size = first + count, skip + count, 0, 0.0
            start = file.tell()
        file.seek(file.tell() - len(_END))
        if file.read(len(_END)) != _END:
            raise _damaged(source.name, "it has no end mark")
        yield Chunk(source, first, count, offset, skip)


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    return pick(enumerate(_values(chunk), chunk.first), rows)


def _values(chunk: Chunk) -> Iterator[Any]:
    with _opened(chunk.source.stream.path) as (file, reader):
        skip, decode = chunk.size, schema_decoder(reader.schema)
        file.seek(chunk.offset)
        for batch in reader:
            if skip < len(batch):
                batch.validate(full=True)  # Arrow trusts a file's offsets.
                batch = batch.select(list(chunk.source.columns or ()))
                step = max(1, min(1024, BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
                for start in range(skip, len(batch), step):
                    yield from rows_of(batch.slice(start, step), decode)
            skip = max(0, skip - len(batch))


ARROW = Container(_chunks, _read, holds_media=True)
