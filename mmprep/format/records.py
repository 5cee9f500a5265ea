"""One WebDataset sample in a tar: `meta.json`, the token arrays, then the media in token order.

Shards have this form, and so have older encoded parts; newer ones are `dense`. An item's members
may lie in a folder's `media_store` instead, in the same form, so `pack` copies them as they are.
"""

import io
import math
import struct
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.errors import RunError
from mmprep.format import dense
from mmprep.format.manifest import REMAKE
from mmprep.format.meta import MediaItem, Member, Meta

BLOCK = 512
META = "meta.json"
_decode_meta = msgspec.json.Decoder(Meta).decode
_CHECK = b'{"crc32":"%08x",'
"""How `meta.json` begins: with the CRC32 of the rest of it, as a field that any reader can skip."""
_CHECK_SIZE = len(_CHECK % 0)

_HEADER = struct.Struct("100s24s12s12s8s356s")
_, _OWNER, _, _TIME, _, _KIND = _HEADER.unpack(tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT))
_BLANK_SUM = sum(_OWNER + _TIME + b" " * 8 + _KIND)


def dump_meta(meta: Meta) -> bytes:
    rest = msgspec.json.encode(meta)[1:]
    return _CHECK % storage.crc32(rest) + rest


def _checksum_in(meta: bytes | memoryview) -> int:
    return int(bytes(meta[_CHECK_SIZE - 10 : _CHECK_SIZE - 2]), 16)


def load_meta(data: bytes | memoryview) -> Meta | None:
    """None if it is damaged."""
    if data[:_CHECK_SIZE] != _CHECK % storage.crc32(data[_CHECK_SIZE:]):
        return None
    try:
        return _decode_meta(data)
    except (msgspec.DecodeError, UnicodeError):
        return None


def _padded(size: int) -> int:
    return size + -size % BLOCK


def media_size(item: MediaItem) -> int:
    """The bytes of its members in a tar, with their headers."""
    return sum(BLOCK + _padded(member.size) for member in item.members.values())


def arrays_in(data: memoryview, item: MediaItem) -> dict[str, NDArray[Any]]:
    """Given the bytes of its members in a tar."""
    arrays, position = {}, 0
    for name, member in item.members.items():
        count, end = math.prod(member.shape), position + BLOCK + member.size
        start = end - count * np.dtype(member.dtype).itemsize
        arrays[name] = np.frombuffer(data[start:end], member.dtype).reshape(member.shape)
        position += BLOCK + _padded(member.size)
    return arrays


def media_file(number: int, name: str) -> str:
    return f"media-{number:05d}-{name}.npy"


@lru_cache(maxsize=1 << 14)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, str]:
    """Also gives the type's name. Both take numpy longer than a short array takes to write."""
    buffer = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue(), dtype.name


@dataclass(frozen=True)
class ArrayMember:
    """A member that is still in memory."""

    member: Member
    header: bytes
    data: memoryview

    @classmethod
    def of(cls, file: str, array: NDArray[Any]) -> "ArrayMember":
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        header, dtype = _npy_header(array.dtype, array.shape)
        data = array.reshape(-1).view(np.uint8).data
        checksum = storage.crc32(data, storage.crc32(header))
        member = Member(file, array.shape, dtype, len(header) + len(data), checksum)
        return cls(member, header, data)

    def write(self, out: storage.Writer) -> None:
        out.write_known((self.header, self.data), self.member.crc32)


@dataclass(frozen=True)
class CopiedMember:
    """A member that lies in another tar."""

    member: Member
    path: str
    offset: int

    def write(self, out: storage.Writer) -> None:
        self._require(out.copy(self.path, self.offset, self.member.size))

    def fetched(self) -> ArrayMember:
        data = storage.read_range(self.path, self.offset, self.member.size)
        self._require(storage.crc32(data))
        return ArrayMember(self.member, b"", memoryview(data))

    def _require(self, checksum: int) -> None:
        if checksum != self.member.crc32:
            raise _damaged(self.path, f"media tensor at byte {self.offset:,}")


def fetched_together(members: Sequence[CopiedMember]) -> Iterable[ArrayMember | CopiedMember]:
    """From object storage, where asking for one after another would mostly be waiting."""
    remote = next((copied.path for copied in members if storage.is_remote(copied.path)), None)
    return storage.each(CopiedMember.fetched, members, remote) if remote else members


def token_members(arrays: Mapping[str, NDArray[Any]]) -> dict[str, ArrayMember]:
    return {
        name: ArrayMember.of(f"{name}.npy", array.astype(np.int32))
        for name, array in arrays.items()
    }


def _write_header(out: storage.Writer, name: str, size: int) -> None:
    """As `tarfile` writes it, but several times faster. Its time and owner are zero."""
    fields = name.encode(), b"%011o" % size
    assert len(fields[0]) <= 100 and len(fields[1]) == 11, (
        "USTAR holds no longer name or larger file"
    )
    out.write(_HEADER.pack(fields[0], _OWNER, fields[1], _TIME, _header_sum(*fields), _KIND))


def _header_sum(name: bytes, size: bytes) -> bytes:
    return b"%06o\0 " % (_BLANK_SUM + sum(name) + sum(size))


def write_members(
    out: storage.Writer, key: str, members: Iterable[ArrayMember | CopiedMember]
) -> None:
    for source in members:
        _write_header(out, f"{key}.{source.member.file}", source.member.size)
        source.write(out)
        out.write(bytes(-out.size % BLOCK))


def write_file(out: storage.Writer, name: str, data: bytes) -> None:
    _write_header(out, name, len(data))
    out.write(data + bytes(-len(data) % BLOCK))


def read_file(data: memoryview, path: str) -> memoryview:
    """What `write_file` was given."""
    return data[BLOCK : BLOCK + _meta_size(data, path)]


def write_head(out: storage.Writer, key: str, meta: Meta, tokens: Iterable[ArrayMember]) -> int:
    """All of a record but its media, which `write_members` appends. Returns its `checksum`."""
    write_file(out, f"{key}.{META}", data := dump_meta(meta))
    write_members(out, key, tokens)
    return _checksum_in(data)


def end_tar(out: storage.Writer) -> None:
    out.write(bytes(2 * BLOCK))


def members_of(meta: Meta) -> Iterator[Member]:
    yield from meta.members.values()
    for item in meta.media:
        yield from item.members.values()


@dataclass
class Record:
    """An encoded document or a pack, and where its members lie."""

    path: str
    offset: int
    meta: Meta
    offsets: dict[str, int]
    """By member file, from the record's first byte, as if it held all its media."""
    tokens: dense.TokenArrays = field(default_factory=dict)
    """Its token arrays, if `read` or `load` gave it."""
    key: str = ""
    checksum: int = 0
    """That of `meta.json`, which holds those of all the other members, or of a dense record."""

    @classmethod
    def read(cls, path: str, offset: int, size: int | None = None) -> Self:
        """So many of its bytes are read and checked; of a pack, by default those before media."""
        data = storage.read_range(path, offset, size or read_head_size(path, offset))
        return cls.load(data, path, offset)

    @classmethod
    def load(cls, data: storage.Bytes, path: str, offset: int) -> Self:
        """With its token arrays."""
        if path.endswith(dense.SUFFIX):
            if (found := dense.load_dense(data)) is None:
                raise _damaged(path, f"record at byte {offset:,}")
            meta, tokens, key, checksum = found
            offsets = _offsets(meta, 0) if meta.media else {}
            return cls(path, offset, meta, offsets, tokens, key, checksum)
        record = cls.parse(data := memoryview(data), path, offset)
        record.tokens = {
            name: np.frombuffer(data[record.values(member)], "<i4").reshape(member.shape)
            for name, member in record.meta.members.items()
        }
        return record

    @classmethod
    def parse(cls, data: memoryview, path: str, offset: int) -> Self:
        """From all its bytes or only the first, checking each member that `data` holds."""
        size = _meta_size(data, path)
        if (meta := load_meta(data[BLOCK : BLOCK + size])) is None:
            raise _damaged(path, META)
        offsets = _offsets(meta, BLOCK + _padded(size))
        for member in members_of(meta):
            start = offsets[member.file]
            held = data[start : start + member.size]
            if start - BLOCK < len(data) and storage.crc32(held) != member.crc32:
                raise _damaged(path, member.file)
        key = bytes(data[:100]).partition(b".")[0].decode()
        return cls(path, offset, meta, offsets, key=key, checksum=_checksum_in(data[BLOCK:]))

    def values(self, member: Member) -> slice:
        """The bytes of a member's array, without its `.npy` header."""
        end = self.offsets[member.file] + member.size
        return slice(end - math.prod(member.shape) * np.dtype(member.dtype).itemsize, end)

    def start_of(self, item: MediaItem) -> int:
        """Of the header of its first member."""
        return next((self.offsets[member.file] - BLOCK for member in item.members.values()), 0)

    @property
    def size(self) -> int:
        """With all its media."""
        ends = (self.offsets[m.file] + _padded(m.size) for m in members_of(self.meta))
        return max(ends, default=0)


def _offsets(meta: Meta, position: int) -> dict[str, int]:
    """Of its members, if the first one's header lies at `position`."""
    offsets = {}
    for member in members_of(meta):
        offsets[member.file] = position + BLOCK
        position += BLOCK + _padded(member.size)
    return offsets


def _meta_size(data: memoryview, path: str) -> int:
    """From a header as `_write_header` gives it. `tarfile` would take ten times as long."""
    with suppress(struct.error, ValueError):
        name, owner, size, time, checksum, kind = _HEADER.unpack(data[:BLOCK])
        if (owner, time, kind) == (_OWNER, _TIME, _KIND) and checksum == _header_sum(name, size):
            return int(size[:-1], 8)
    raise _damaged(path, META)


def read_opening(path: str, offset: int) -> bytearray:
    """A record up to the end of its `meta.json`."""
    size = _meta_size(memoryview(storage.read_range(path, offset, BLOCK)), path)
    return storage.read_range(path, offset, BLOCK + size)


def read_head_size(path: str, offset: int) -> int:
    """A record's bytes before its media."""
    record = Record.parse(memoryview(read_opening(path, offset)), path, offset)
    return max(record.offsets[member.file] + member.size for member in record.meta.members.values())


def _damaged(path: str, file: str) -> RunError:
    return RunError(f"{path} is damaged: a {file} fails its check; {REMAKE}")
