"""One document of an encoded part: a header, its description as JSON, and its token arrays.

Parts are read only by mmprep. As tar members, a short conversation would take four times the space.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format.meta import IGNORE, Document, MediaItem, Meta

SUFFIX = ".bin"
MAGIC = b"mmpd"
HEADER = struct.Struct("<4s6I")
"""`MAGIC`, the CRC32 of all after it, the record's size and its JSON's, tokens, part and row."""
_CHECKED_FROM = 8
_FIELDS = struct.Struct("<5I")
_INT32 = np.dtype("<i4")
_ONE, _IGNORE = np.array(1, _INT32), np.array(IGNORE, _INT32)
"""As arrays, which numpy need not convert for each document."""


class _Description(msgspec.Struct, omit_defaults=True):
    document: Document
    media: list[MediaItem] = []
    arrays: dict[str, tuple[int, ...]] = {}
    """Those besides ids and labels, each with its axes before that of the tokens."""


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Description).decode


class DenseRecord(NamedTuple):
    meta: Meta
    """It lists no `members`."""
    tokens: dict[str, NDArray[np.int32]]
    key: str
    checksum: int


def record_key(part: int, row: int) -> str:
    return f"{part:06d}-{row:06d}"


def dump_dense(
    meta: Meta, tokens: Mapping[str, NDArray[Any]], part: int, row: int
) -> tuple[bytes, int]:
    """Also gives its checksum. A label is its id or `IGNORE`, so it takes just the lowest bit."""
    ids, (document,) = tokens["input_ids"], meta.documents
    values, axes = [ids + ids + (tokens["labels"] != _IGNORE)], {}
    for name, array in tokens.items():
        if name not in ("input_ids", "labels"):
            values.append(array)
            axes[name] = array.shape[:-1]
    text = _encode(_Description(document, meta.media, axes))
    text += b" " * (-len(text) % 4)
    body = b"".join([text, *[array.astype(_INT32).tobytes() for array in values]])
    checked = _FIELDS.pack(HEADER.size + len(body), len(text), len(ids), part, row) + body
    checksum = storage.crc32(checked)
    return MAGIC + checksum.to_bytes(4, "little") + checked, checksum


def load_dense(data: storage.Bytes) -> DenseRecord | None:
    """Given just its bytes. None if it is damaged."""
    try:
        magic, checksum, _, text, length, part, row = HEADER.unpack_from(data)
        if magic != MAGIC or storage.crc32(data[_CHECKED_FROM:]) != checksum:
            return None
        described = _decode(data[HEADER.size : HEADER.size + text])
        values = np.frombuffer(data, _INT32, offset=HEADER.size + text)
        marked, end = values[:length], length
        ids = marked >> _ONE
        tokens = {"input_ids": ids, "labels": np.where(marked & _ONE, ids, _IGNORE)}
        for name, axes in described.arrays.items():
            start, end = end, end + math.prod(axes) * length
            tokens[name] = values[start:end].reshape(*axes, length)
    except (struct.error, ValueError):  # Also msgspec's errors.
        return None
    meta = Meta([described.document], described.media, {})
    return DenseRecord(meta, tokens, record_key(part, row), checksum)
