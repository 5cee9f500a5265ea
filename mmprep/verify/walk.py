"""Reading a shard or a part once, by its own headers, from its start. It trusts no index."""

import io
import math
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mmprep import storage
from mmprep.format import dense
from mmprep.format.meta import Member, Meta
from mmprep.format.records import BLOCK, META, load_meta
from mmprep.verify.files import CHUNK

Arrays = dict[str, NDArray[Any]]
_EMPTY = bytes(BLOCK)


@dataclass(frozen=True)
class TarMember:
    file: str
    end: int
    """In the tar, after its padding."""
    size: int
    crc32: int
    data: bytes
    """Of media only the beginning, which holds the `.npy` header."""


@dataclass
class TarRecord:
    """The members that follow each other under one key."""

    key: str
    offset: int
    members: list[TarMember] = field(default_factory=list)


@dataclass(frozen=True)
class WalkedRecord:
    key: str
    offset: int
    size: int
    head_size: int
    meta: Meta | None
    arrays: Arrays | None
    """Its description and its token arrays, as far as they are whole."""
    problems: list[str]


class Walk(ABC):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = self.crc32 = 0
        """Of what has been read."""

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.size, self.crc32 = self.size + len(data), storage.crc32(data, self.crc32)
        return data

    @abstractmethod
    def __iter__(self) -> Iterator[WalkedRecord | str]:
        """Its records, and a message for each stretch that is none."""


class DenseWalk(Walk):
    """Where a header is lost, so is the rest."""

    def __iter__(self) -> Iterator[WalkedRecord | str]:
        while header := self._read(dense.HEADER.size):
            offset = self.size - len(header)
            magic, _, size, _, _, *place = dense.HEADER.unpack(header.ljust(dense.HEADER.size))
            if magic != dense.MAGIC or not len(header) == dense.HEADER.size < size:
                yield f"byte {offset:,} begins no document"
                while self._read(CHUNK):
                    pass
                return
            where = dense.record_key(*place), offset, size, size
            if record := dense.load_dense(header + self._read(size - len(header))):
                yield WalkedRecord(*where, record[0], dict(record[1]), [])
            else:
                yield WalkedRecord(*where, None, None, ["fails its checksum"])


class TarWalk(Walk):
    """It goes on after a stretch that is no member."""

    def __iter__(self) -> Iterator[WalkedRecord | str]:
        entry, lost, empty = None, False, 0
        while block := self._read(BLOCK):
            offset = self.size - len(block)
            if block == _EMPTY:
                empty += 1
                continue
            header = _header(block)
            key, _, name = header.name.partition(".") if header else ("", "", "")
            if not lost and (empty or not header):
                yield f"byte {offset - empty * BLOCK:,} begins no tar header"
                lost = True
            empty = 0
            if header is None or (lost and name != META):
                continue
            if entry and (entry.key != key or name == META):
                yield _opened(entry)
                entry = None
            entry, lost = entry or TarRecord(key, offset), False
            entry.members.append(self._member(name, header.size))
        if entry:
            yield _opened(entry)
        if empty < 2:
            yield "lacks the end of a tar"

    def _member(self, name: str, size: int) -> TarMember:
        kept, crc32, left = [], 0, size
        while left > 0 and (chunk := self._read(min(left, CHUNK))):
            if not name.startswith("media-"):
                kept.append(chunk)
            elif left == size:
                kept.append(chunk[: 2 * BLOCK])
            crc32, left = storage.crc32(chunk, crc32), left - len(chunk)
        self._read(-size % BLOCK)
        return TarMember(name, self.size, size - left, crc32, b"".join(kept))


def _header(block: bytes) -> tarfile.TarInfo | None:
    try:
        return tarfile.TarInfo.frombuf(block, "utf-8", "strict")
    except (tarfile.TarError, UnicodeError):
        return None


def _opened(entry: TarRecord) -> WalkedRecord:
    meta, arrays = _contents(entry, problems := list[str]())
    head = entry.members[: 1 + len(meta.members if meta else ())]
    sizes = entry.members[-1].end - entry.offset, head[-1].end - entry.offset
    return WalkedRecord(entry.key, entry.offset, *sizes, meta, arrays, problems)


def _contents(entry: TarRecord, problems: list[str]) -> tuple[Meta | None, Arrays | None]:
    first, *rest = entry.members
    if first.file != META or (meta := load_meta(first.data)) is None:
        problems.append(f"{META} {'fails its checksum' if first.file == META else 'is missing'}")
        return None, None
    found, whole = {member.file: member for member in rest}, set()
    held = [*meta.members.values()]
    held += [member for item in meta.media if not item.stored for member in item.members.values()]
    for member in held:
        if problem := _problem(member, found.get(member.file)):
            problems.append(f"{member.file} {problem}")
        else:
            whole.add(member.file)
    listed = [member.file for member in held]
    if found.keys() >= set(listed) and [member.file for member in rest] != listed:
        problems.append(f"its members are not those of {META}, in that order")
    if not all(member.file in whole for member in meta.members.values()):
        return meta, None
    if wrong := [member.file for member in meta.members.values() if member.dtype != "int32"]:
        problems.append(f"{wrong[0]} is not int32")
        return meta, None
    return meta, {name: _values(m, found[m.file].data) for name, m in meta.members.items()}


def _values(member: Member, data: bytes) -> NDArray[Any]:
    start = len(data) - 4 * math.prod(member.shape)
    return np.frombuffer(data, "<i4", offset=start).reshape(member.shape)


def _problem(member: Member, found: TarMember | None) -> str | None:
    if found is None:
        return "is missing"
    if found.size != member.size:
        return f"has {found.size:,} of its {member.size:,} bytes"
    if found.crc32 != member.crc32:
        return "fails its checksum"
    # Our loader goes by meta.json and others by the header, so the two must agree.
    file = io.BytesIO(found.data)
    try:
        np.lib.format.read_magic(file)
        shape, transposed, dtype = np.lib.format.read_array_header_1_0(file)
    except ValueError:
        return "is no .npy array"
    size = file.tell() + math.prod(shape) * dtype.itemsize
    if (shape, transposed, dtype.name, size) != (member.shape, False, member.dtype, member.size):
        return f"is {dtype.name} {list(shape)}, but {META} says {member.dtype} {list(member.shape)}"
    return None
