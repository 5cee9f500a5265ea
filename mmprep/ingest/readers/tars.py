"""WebDataset tars. Their media stays where it is, unless compression gives it no byte range."""

import os.path
import re
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from mmprep import storage
from mmprep.errors import BadSample, RunError
from mmprep.ingest import values
from mmprep.ingest.fields import FIELD_OF, MEDIA_FIELDS, TAR_KEY, plain_key
from mmprep.ingest.readers.base import (
    AnnotationFile,
    Chunk,
    Container,
    NumberedRecord,
    value_or_error,
)
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.readers.stream import as_utf8
from mmprep.ingest.values import KINDS, TarMedia, bad_record, decode_text, kind_of, too_large

_TEXT = ("txt", "text", "caption", "cls")
_NAME_MEMBERS = (*MEDIA_FIELDS, "messages", "src_video", "src_video_mask", "src_ref_images")
_PROSE = ("content", "value", "text")
_PREFERENCE = list(KINDS)


@dataclass
class _MemberGroup:
    """The members that share a name up to its first dot."""

    key: str
    members: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    """By the rest of the name."""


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
            file.seek(tar.offset)
    except (tarfile.TarError, ValueError, OverflowError):
        return groups[:-1], False
    end = file.read(1 << 20)
    whole = len(end) >= tarfile.BLOCKSIZE and not end.strip(b"\0")
    return groups if whole else groups[:-1], whole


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
                f"says {chunk.count:,}; correct that, or name the tar without them"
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
    def content(member: tarfile.TarInfo, limited: bool = True) -> bytes:
        if limited and member.size > values.MAX_RECORD_BYTES:
            raise too_large()
        file.seek(member.offset_data)
        return file.read(member.size)

    def media_of(name: str) -> TarMedia:
        if not (member := left.pop(name, None) or group.members[name]).size:
            raise BadSample("truncated_media", f"the member {member.name} is empty; fetch it again")
        moved = source.stream.compression or source.name != source.stream.path
        data = content(member, limited=False) if moved else None
        return TarMedia(f"{group.key}.{name}", source.name, member.offset_data, member.size, data)

    _require_plain(group)
    left, record = dict(group.members), dict[str, Any]()
    if "json" in left:
        value = parse_json(as_utf8(content(left.pop("json")), source.layout))
        record = value if isinstance(value, dict) else {"messages": value}
    for key, value in record.items():
        if FIELD_OF.get(plain_key(key)) in _NAME_MEMBERS:
            record[key] = _with_members(value, group, media_of, 0)

    from_members: dict[str, Any] = {}
    if left.keys() >= group.members.keys() - {"json"}:  # The JSON has placed none itself.
        for name, kind in _media(left).items():
            from_members.setdefault(kind, []).append(media_of(name))
    for name, member in left.items():
        if name.rpartition(".")[2] in _TEXT:
            text = decode_text(as_utf8(content(member), source.layout)).strip()
            from_members["caption" if name == "txt" else name] = text
        else:
            from_members[f".{name}"] = f"{member.size:,} bytes"
    # What the members give outranks what the JSON says of the same field.
    for key in list(record):
        meaning = FIELD_OF.get(plain_key(key), "").removesuffix("s")
        if from_members.get(meaning) and (value := record.pop(key)) != from_members[meaning]:
            record[f"json.{key}"] = value
    return {
        **record,
        **{k: v for k, v in from_members.items() if v or k not in record},
        TAR_KEY: group.key,
    }


def _require_plain(group: _MemberGroup) -> None:
    for member in group.members.values():
        if not member.isreg() or member.issparse():
            raise bad_record(f"the member {member.name!r} is no plain file; store it as one")
    stems = [name.removesuffix(".txt") for name in group.members if name.endswith(".txt")]
    if sum(f"{stem}.{suffix}" in group.members for stem in stems for suffix in KINDS) > 1:
        raise bad_record(
            f"{len(stems)} captioned items share the key {group.key!r}, since a key ends at the "
            "first dot of a name; rename them without further dots"
        )


def _with_members(
    value: Any, group: _MemberGroup, media_of: Callable[[str], TarMedia], depth: int
) -> Any:
    """With each name of a media member, whole or without the key, replaced by the member."""
    if isinstance(value, str) and kind_of(value):
        name = os.path.basename(value).lower()
        if name not in group.members:
            name = name.removeprefix(os.path.basename(group.key).lower() + ".")
        return media_of(name) if name in group.members else value
    if depth < 8 and isinstance(value, list):
        return [_with_members(item, group, media_of, depth + 1) for item in value]
    if depth < 8 and isinstance(value, dict):
        return {
            key: item
            if key in _PROSE and isinstance(item, str)
            else _with_members(item, group, media_of, depth + 1)
            for key, item in value.items()
        }
    return value


def _media(members: Collection[str]) -> dict[str, str]:
    """The kind of each member that is used. `k.0.jpg` and `k.1.jpg` are two items, but of `k.jpg`
    and `k.png` only one is, and an image beside a video is its thumbnail."""
    names = [name for name in members if name.rpartition(".")[2] in KINDS]
    chosen: dict[tuple[str, str], str] = {}
    for name in sorted(names, key=lambda name: _PREFERENCE.index(name.rpartition(".")[2])):
        item, _, suffix = name.rpartition(".")
        chosen.setdefault((item, KINDS[suffix].replace("video", "image")), name)
    used = [name for name in names if name in chosen.values()]
    if all(re.search(r"\d\.", name) for name in used):  # Otherwise in the order of the tar.
        used.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return {name: KINDS[name.rpartition(".")[2]] for name in used}


TAR = Container(_chunks, _read, holds_media=True)
