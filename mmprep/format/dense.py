"""One document of an encoded part: a header, its description as JSON, and its token arrays.

Parts are read only by mmprep. As tar members, a short conversation would take four times the space.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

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


class _Description(msgspec.Struct, omit_defaults=True, gc=False):
    document: Document
    media: list[MediaItem] = []
    arrays: dict[str, tuple[int, ...]] = {}
    """Those besides ids and labels, each with its axes before that of the tokens."""


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Description).decode


TokenArrays = Mapping[str, NDArray[Any]]


class DenseTokens(TokenArrays):
    """A record's arrays by name, made of its rows only when one is asked for."""

    def __init__(self, rows: NDArray[np.int32], axes: Mapping[str, tuple[int, ...]]) -> None:
        self.rows, self.axes = rows, axes

    @cached_property
    def _arrays(self) -> TokenArrays:
        ids, start = self.rows[0] >> 1, 1
        arrays = {"input_ids": ids, "labels": np.where(self.rows[0] & 1, ids, IGNORE)}
        for name, axes in self.axes.items():
            arrays[name] = self.rows[start : (start := start + math.prod(axes))].reshape(*axes, -1)
        return arrays

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return 2 + len(self.axes)


def length_of(tokens: TokenArrays) -> int:
    return int(tokens.rows.shape[1]) if type(tokens) is DenseTokens else len(tokens["input_ids"])


def concatenated(documents: Sequence[TokenArrays]) -> TokenArrays:
    """Their arrays end to end. For short documents, one step is far quicker than one for each."""
    first = documents[0]
    if type(first) is DenseTokens:
        order = list(first.axes)
        rows = [d.rows for d in documents if type(d) is DenseTokens and list(d.axes) == order]
        if len(rows) == len(documents):
            return DenseTokens(np.concatenate(rows, axis=1), first.axes)
    return {name: np.concatenate([d[name] for d in documents], axis=-1) for name in first}


def record_key(part: int, row: int) -> str:
    return "%06d-%06d" % (part, row)  # noqa: UP031 - twice as fast


def dump_dense(meta: Meta, tokens: TokenArrays, part: int, row: int) -> tuple[bytes, int]:
    """Also gives its checksum. A label is its id or `IGNORE`, so it takes just the lowest bit."""
    ids, (document,) = tokens["input_ids"], meta.documents
    values, axes = [ids + ids + (tokens["labels"] != IGNORE)], {}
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


def load_dense(data: storage.Bytes) -> tuple[Meta, DenseTokens, str, int] | None:
    """Its description, tokens, key and checksum, given just its bytes. None if it is damaged."""
    try:
        magic, checksum, _, text, length, part, row = HEADER.unpack_from(data)
        if magic != MAGIC or storage.crc32(data[_CHECKED_FROM:]) != checksum:
            return None
        described = _decode(data[HEADER.size : HEADER.size + text])
        rows = np.frombuffer(data, _INT32, -1, HEADER.size + text).reshape(-1, length)
    except (struct.error, ValueError):  # Also msgspec's errors.
        return None
    meta = Meta([described.document], described.media, {})
    return meta, DenseTokens(rows, described.arrays), record_key(part, row), checksum
