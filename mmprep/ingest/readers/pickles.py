"""Pickle shards, such as VILA's of MMC4 and COYO. Nothing in one is ever imported or called."""

import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from mmprep.errors import RunError
from mmprep.ingest import values
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.values import bad_record, brief, normalise, not_unicode, too_large

# Protocol 2 has no way to write bytes but as one of these calls.
_BYTES = {
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),
    ("__builtin__", "bytes"): lambda: b"",
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _BYTES:
            return _BYTES[module, name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


def _load(source: AnnotationFile) -> list[Any]:
    file = io.BytesIO(source.stream.whole())
    try:
        records = _DataUnpickler(file).load()
    except Exception as error:  # Any error is possible from a damaged pickle.
        raise RunError(
            f"{source.name} cannot be read: {str(error) or type(error).__name__:.200}. "
            "Save it as lists, dicts, text, bytes and numbers, or as JSON Lines"
        ) from None
    if not isinstance(records, list) or file.read(1):
        raise RunError(f"{source.name} is not just one list of records; save it as one")
    return records


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    yield Chunk(source, 1, source.declared or len(_load(source)))


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    records = _load(chunk.source)
    if len(records) != chunk.count:
        raise RunError(
            f"{chunk.source.name} holds {len(records):,} records, but the .count file beside it "
            f"says {chunk.count:,}; fetch both again, or remove the .count file"
        )
    for row in rows:
        yield row + 1, value_or_error(_checked, records[row])


def _checked(record: Any) -> Any:
    """A copy of limited size: a pickle can repeat a value without bounds, or nest it in itself."""
    room = values.MAX_RECORD_BYTES

    def check(value: Any) -> Any:
        nonlocal room
        room -= 64 + (len(value) if isinstance(value, str | bytes | bytearray) else 0)
        if room < 0:
            raise too_large()
        match value:
            case dict() if all(isinstance(key, str) for key in value):
                return {check(key): item for key, item in value.items()}
            case bytes() | bytearray():
                return bytes(value)
            case str() if not value.isascii() and value.encode(errors="replace").decode() != value:
                raise not_unicode()
            case None | str() | float() | list() | tuple():
                return value
            case int() if value.bit_length() < 4096:
                return value
        raise bad_record(f"{brief(value)} has no form in JSON; convert or remove it")

    return normalise(record, check)


PICKLE = Container(_chunks, _read, holds_media=True)
