"""Records that Python gives: generators, lists, and the tables of `datasets`, Arrow and pandas."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep.errors import BadSample
from mmprep.ingest.locate.embedded import image_file, pixels_file, wav_bytes
from mmprep.ingest.readers.arrow import feature_decoder, rows_of, schema_decoder
from mmprep.ingest.readers.base import value_or_error
from mmprep.ingest.values import bad_record, normalise, too_deep

_BATCH = 64


def _is(value: object, module: str, name: str) -> bool:
    """Without importing a library that the caller does not use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def rows_in(table: Iterable[Any]) -> Iterator[Any]:
    """The media of `datasets` stays as it is stored, unless a transform needs it decoded."""
    given: Any = table
    if _is(given, "datasets", "Dataset") and given.format["type"] != "custom":
        shown = None if given.format["output_all_columns"] else given.format["columns"]
        decode = feature_decoder(given.features.to_dict())
        for batch in given.with_format("arrow", columns=shown).iter(_BATCH):
            yield from rows_of(batch, decode)
    elif _is(given, "datasets", "IterableDataset") and given.features:
        decode = feature_decoder(given.features.to_dict())
        for row in given.with_format(None).decode(False):
            yield value_or_error(decode, row) if decode else row
    elif isinstance(given, pa.Table):
        for batch in given.to_batches(_BATCH):
            yield from rows_of(batch, schema_decoder(given.schema))
    elif _is(given, "pandas", "DataFrame"):
        for row in given.astype(object).where(given.notna(), None).itertuples(False, None):
            yield dict(zip(given.columns, row, strict=True))
    else:
        yield from given


def storable(record: Any) -> Any | BadSample:
    """The record with only values that a file can hold, or else why it cannot be stored."""
    if isinstance(record, BadSample):
        return record
    try:
        return value_or_error(normalise, record, stored_value)
    except RecursionError:  # An object that only ever converts to another like itself.
        return too_deep()


def stored_value(value: Any) -> Any:
    """One value as a built-in type. Media becomes Hugging Face's {bytes, path}."""
    if value is None or type(value) in (str, int, float, bool, bytes, list):
        return value
    match value:
        case {"array": array, "sampling_rate": rate} if array is not None:
            sound = {"array": _array(array), "sampling_rate": normalise(rate, stored_value)}
            return {"bytes": wav_bytes(sound), "path": "sound.wav"}
        case Mapping():
            return {str(key): item for key, item in value.items()}
        case list() | tuple():
            return value
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case str():
            return "".join(value)  # `str` of an enum's member would be its name.
        case os.PathLike():
            return os.fsdecode(value)
        case _ if _is(value, "PIL.Image", "Image"):
            return image_file(value)
        case _ if hasattr(value, "_hf_encoded"):  # A decoder of sound or video from `datasets`.
            return stored_value(value._hf_encoded)
        case _ if hasattr(value, "__array__"):
            array = np.asarray(_array(value))
            is_picture = array.dtype == np.uint8 and array.ndim in (3, 4)
            return pixels_file(array) if is_picture else stored_value(array.tolist())
        case _ if dataclasses.is_dataclass(value):
            return stored_value({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
        case int() | float():
            return value.real
        case _ if type(value).__module__.partition(".")[0] in _KEPT_AS_TEXT:
            return str(value)
    raise bad_record(
        f"the record holds a {type(value).__name__}, which has no stored form; convert or remove it"
    )


_KEPT_AS_TEXT = ("datetime", "decimal", "uuid", "pandas")
"""Modules whose values are kept as their text."""


def _array(value: Any) -> Any:
    if _is(value, "torch", "Tensor"):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    return value
