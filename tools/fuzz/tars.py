"""The grouping and the byte ranges of a tar's members, against `tarfile`."""

import gzip
import io
import json
import tarfile
from pathlib import Path
from posixpath import normpath
from random import Random
from typing import Any

from mmprep.errors import BadSample
from mmprep.ingest.values import KINDS, TarMedia
from tools.fuzz.common import read, text

_FIELDS = [(0, 100), (124, 12), (156, 1), (157, 100), (257, 8), (345, 155), (482, 13)]
"""Where a header has its name, size, type, link, magic, prefix and sparse fields."""
_VALUES = [b"\xff" * 12, b"\x80" + b"\x7f" * 11, b"-0000001000", b"77777777777", b"1", b"", b"."]
_VALUES += [
    b"\xff" * 10 + b"\xfe",
    b"00000002000",
    b"a/",
    *(bytes([kind]) for kind in b"0125xgLKS"),
]


def _items(draw: Random) -> dict[str, dict[str, bytes]]:
    """By key, its members. Each holds its own name, so that a mix-up shows."""
    items, note = {}, draw.choice(["txt", "json"])
    for number in range(draw.randint(1, 5)):
        folder = draw.choice(["", "", "d.x/", "é" * draw.choice([1, 60]) + "/"])
        key = f"{folder}k{text(draw, ['.1', '.V2', 'a', ' '], 3)}_{number}"
        media = f"{key}.{draw.choice(['jpg', 'PNG', 'wav'])}"
        caption = key if note == "txt" else json.dumps({"caption": key})
        items[key] = {
            media: media.encode() * draw.randint(1, 40),
            f"{key}.{note}": caption.encode(),
        }
    return items


def _written(draw: Random, members: list[tuple[str, bytes]]) -> tuple[bytes, list[int]]:
    """And where its headers are."""
    file, starts, prefix = io.BytesIO(), [], draw.choice(["", "./"])
    kind = draw.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
    with tarfile.open(fileobj=file, mode="w", format=kind, encoding="utf-8") as tar:
        for name, content in members:
            member = tarfile.TarInfo(prefix + name)
            member.size = len(content)
            starts.append(tar.offset)
            tar.addfile(member, io.BytesIO(content))
        size = tar.offset + 1024
    return file.getvalue()[:size], starts


def _damaged(draw: Random, data: bytes, starts: list[int]) -> bytes:
    start, changed = draw.choice(starts), bytearray(data)
    match draw.randrange(6):
        case 0:
            return data[: draw.choice([start, draw.randrange(len(data))])]
        case 1:
            changed[start : start + 512] = draw.choice([b"", bytes(512), data[:512]])
        case 2:
            changed[start + draw.randrange(600)] = draw.randrange(256)
        case _:  # With a checksum that agrees.
            at, width = draw.choice(_FIELDS)
            changed[start + at : start + at + width] = draw.choice(_VALUES).ljust(width, b"\0")[
                :width
            ]
            changed[start + 148 : start + 156] = b" " * 8
            changed[start + 148 : start + 155] = b"%06o\0" % sum(changed[start : start + 512])
    return bytes(changed)


def _media(record: dict[str, Any], data: bytes) -> list[tuple[str, bytes]]:
    lists = (value for value in record.values() if isinstance(value, list))
    found = [item for items in lists for item in items if isinstance(item, TarMedia)]
    return [(normpath(m.name.lower()), m.data or data[m.offset : m.offset + m.size]) for m in found]


def case(draw: Random, folder: Path) -> str:
    items = _items(draw)
    members = [member for item in items.values() for member in item.items()]
    if draw.random() < 0.3:
        draw.shuffle(members)
    data, starts = _written(draw, members)
    if not (valid := draw.random() < 0.3):
        data = _damaged(draw, data, starts)
    stored = gzip.compress(data, 1, mtime=0) if draw.random() < 0.2 else data
    if (numbered := read(draw, folder / "a.tar", stored)) is None:
        assert not valid, list(items)
        return "refused"
    records = [record for _, record in numbered if not isinstance(record, BadSample)]
    if valid:
        expected = {(key, key, next(iter(item.values()))) for key, item in items.items()}
        found = [(r["__key__"], r["caption"], *(c for _, c in _media(r, data))) for r in records]
        assert sorted(found) == sorted(expected), (list(items), numbered)
        return "valid"
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8", errors="replace") as tar:
        theirs = [
            (normpath(member.name.lower()), tar.extractfile(member).read())
            for member in tar
            if member.isreg()
            and member.name.lower().rpartition(".")[2] in KINDS
            and not member.issparse()
        ]
    ours = [item for record in records for item in _media(record, data)]
    assert set(ours) <= set(theirs), (list(items), numbered)
    if len(records) < len(numbered):
        return "with rejects"
    assert sorted(ours) == sorted(theirs), (list(items), numbered)
    return "read alike"
