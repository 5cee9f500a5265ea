"""WebDataset tars. Their media stays where it is, unless compression gives it no byte range."""

import errno
import os.path
import re
import tarfile
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.ingest.fields import FIELD_OF, TAR_KEY, TEXT_FIELDS
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.readers.members import CAPTIONS, RecordFiles, stems_of
from mmprep.ingest.values import KINDS, TarMedia, bad_record
from mmprep.media.source import range_checksum
from mmprep.query.lookup import plain_key

_ANNOTATIONS = ("json", "text", *CAPTIONS)


@dataclass
class _MemberGroup:
    """The members that share a key, which is their name up to a dot: usually the first."""

    key: str
    members: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    """By the rest of the name, in lower case."""
    dotted: dict[str, str] = field(default_factory=dict)
    """Each such rest that holds further dots, and its spelling."""


def _owners(names: Collection[str]) -> dict[str, str]:
    """Each annotation that has media of its own, and the part of the name that they share.

    >>> _owners(["0.jpg", "0.json", "1.left.png", "1.txt", "2.jpg", "2.jpg.txt", "en.txt"])
    {'0.json': '0', '1.txt': '1', '2.jpg.txt': '2'}
    """
    media = {name for name in names if name.rpartition(".")[2] in KINDS}
    stems = {stem for name in media for stem in list(stems_of(name)) or [""]}
    owners = {}
    for name in names:
        stem, _, suffix = name.rpartition(".")
        if suffix in _ANNOTATIONS and (stem in stems or stem in media):
            owners[name] = stem.rpartition(".")[0] if stem in media else stem
    return owners


def _items(group: _MemberGroup) -> list[_MemberGroup]:
    """Several records, where the first dot lies within their keys: `shot.00.jpg`, `shot.00.json`,
    `shot.01.jpg`... That is so if media has annotations of its own, and none covers them all."""
    owners = _owners(group.members)
    annotations = [name for name in group.members if name.rpartition(".")[2] in _ANNOTATIONS]
    shared = {name for name in annotations if "." not in name}
    suffixes = {name.rpartition(".")[2] for name in owners if "." in name}
    stems = set(owners.values())
    # An annotation without media is a field, as in `k.answer.txt`, or an item that has lost it.
    loose = [n for n in annotations if "." in n and stems.isdisjoint([*stems_of(n), ""])]
    if (
        not suffixes
        or not shared <= owners.keys()
        or (shared and stems != {""} and shared.isdisjoint(suffixes))
        or not all(re.search(r"\d", name) for name in loose)
    ):
        return [group]
    items: dict[str, _MemberGroup] = {}
    for name, member in group.members.items():
        spelt = group.dotted.get(name, name)
        stem = next(filter(stems.__contains__, stems_of(name)), None)
        if stem is None:
            stem = "" if "" in stems and not re.search(r"\d.*\.", name) else name.rpartition(".")[0]
        *steps, spelt = spelt.split(".", stem.count(".") + 1 if stem else 0)
        item = items.setdefault(stem, _MemberGroup(".".join([group.key, *steps])))
        rest = spelt.lower()
        if name in owners and (suffix := rest.rpartition(".")[2]) not in item.members:
            whole = f"{stem}.{suffix}".removeprefix(".")
            rest = rest if whole != name and whole in group.members else suffix  # `k.jpg.txt`
        item.members[rest] = member
        if "." in rest:
            item.dotted[rest] = spelt
    return list(items.values())


def is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


@contextmanager
def _seekable(source: AnnotationFile) -> Iterator[IO[bytes]]:
    if not source.stream.compression:
        with storage.open_file(source.stream.path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as plain:
        plain.writelines(source.stream.blocks())
        plain.seek(0)
        yield plain


def _scan(file: IO[bytes]) -> tuple[list[_MemberGroup], bool]:
    """The records in order, and whether the tar is whole. tarfile itself just stops at damage."""
    groups, latest, files = (
        list[_MemberGroup](),
        dict[str, _MemberGroup](),
        dict[str, tarfile.TarInfo](),
    )
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as tar:
            for member in tar:
                if member.size < 0 or tar.offset <= member.offset:  # tarfile would go in circles.
                    raise tarfile.ReadError
                folder, name = os.path.split(member.name.removeprefix("./"))
                stem, dot, rest = name.lower().partition(".")
                files[member.name] = (
                    files.get(member.linkname, member) if member.islnk() else member
                )
                if member.isdir() or not (stem and dot):
                    continue
                key = os.path.join(folder, name.partition(".")[0])
                # Unlike WebDataset's own reader, this one does not need a key's members adjacent.
                if key not in latest or rest in latest[key].members:
                    groups.append(_MemberGroup(key))
                    latest[key] = groups[-1]
                latest[key].members[rest] = files[member.name]
                if "." in rest:
                    latest[key].dotted[rest] = name.partition(".")[2]
            file.seek(tar.offset)
        end = file.read(1 << 20)
        whole = len(end) >= tarfile.BLOCKSIZE and not end.strip(b"\0")
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError):
        whole = False  # tarfile believes any size that a header gives.
    except OSError as error:
        if error.errno != errno.EINVAL:  # It also seeks to any place.
            raise
        whole = False
    groups = groups if whole else groups[:-1]
    return [
        item for group in groups for item in (_items(group) if group.dotted else [group])
    ], whole


def _chunks(source: AnnotationFile) -> Iterator[Chunk]:
    if source.declared:
        yield Chunk(source, 1, source.declared)
        return
    with _seekable(source) as file:
        groups, whole = _scan(file)
    if not whole:
        raise RunError(
            f"{source.name}:{len(groups) + 1}: the tar is cut short or damaged here, which hides "
            "an unknown number of records; fetch it again, or leave it out"
        )
    yield Chunk(source, 1, len(groups))


def _read(chunk: Chunk, rows: Sequence[int]) -> Iterator[NumberedRecord]:
    source = chunk.source
    with _seekable(source) as file:
        groups, whole = _scan(file)
        if len(groups) > chunk.count:
            raise RunError(
                f"{source.name} holds {len(groups):,} records, but its index or its _stats.json "
                f"says {chunk.count:,}; correct that, or remove the count"
            )
        problem = "ends" if whole else "is cut short or damaged"
        lost = BadSample(
            "truncated_media",
            f"the tar {problem} after {len(groups):,} of the {chunk.count:,} records that are "
            "declared for it; fetch it again",
        )
        for row in rows:
            yield (
                row + 1,
                value_or_error(_record, groups[row], file, source) if row < len(groups) else lost,
            )


def _record(group: _MemberGroup, file: IO[bytes], source: AnnotationFile) -> dict[str, Any]:
    def read(name: str) -> bytes:
        file.seek(members[name].offset_data)
        return file.read(members[name].size)

    def media(name: str) -> TarMedia:
        if not (member := members[name]).size:
            raise BadSample("truncated_media", f"the member {member.name} is empty; fetch it again")
        place = f"{group.key}.{name}", source.name, member.offset_data, member.size
        if source.stream.compression or source.name != source.stream.path:
            return TarMedia(*place, read(name))
        return TarMedia(*place, None, range_checksum(file, member.offset_data, member.size))

    members = group.members
    for member in members.values():
        if not member.isreg() or member.issparse():
            raise bad_record(f"the member {member.name!r} is no plain file; store it as one")
    files = RecordFiles(group.key, members, lambda name: members[name].size, read, media)
    record = files.record(source.layout)
    if group.dotted:
        _require_one_item(group, record)
    record[TAR_KEY] = group.key
    return record


def _require_one_item(group: _MemberGroup, record: dict[str, Any]) -> None:
    """For members with annotations of their own, which `_items` could not tell apart."""
    own = [name for name in _owners(group.members) if "." in name]
    has_text = any(FIELD_OF.get(plain_key(key)) in TEXT_FIELDS for key in record)
    captions = [name for name in own if not name.endswith(".json")]
    if len(captions) > 1 or (len(own) > len(captions) and not has_text):
        raise bad_record(
            f"{group.key}.{own[0]} describes only some of the members that share the key "
            f"{group.key!r}, so they may be one sample or several; rename them without further "
            f"dots, or put all their text into {group.key}.json"
        )


TAR = Container(_chunks, _read, holds_media=True)
