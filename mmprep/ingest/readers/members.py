"""Files that share a name, in a tar or a folder, become one record: `k.jpg`, `k.txt`, `k.json`.

A member is known by the rest of its name after the key, in lower case.
"""

import os.path
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from mmprep.ingest import values
from mmprep.ingest.fields import FIELD_OF, MEDIA_FIELDS
from mmprep.ingest.readers.json_files import parse_json
from mmprep.ingest.readers.stream import as_utf8
from mmprep.ingest.values import KINDS, decode_text, kind_of, too_large
from mmprep.query.lookup import plain_key

CAPTIONS = ("txt", "caption", "lab")
"""The members that are the caption. Of several, the first is."""
_TEXT = (*CAPTIONS, "text", "cls")
_NAME_MEMBERS = (*MEDIA_FIELDS, "messages", "src_video", "src_video_mask", "src_ref_images")
_PROSE = ("content", "value", "text")
_PREFERENCE = list(KINDS)


def stems_of(name: str) -> Iterator[str]:
    """What the key of a file may be, longest first.

    >>> list(stems_of("a.b.txt"))
    ['a.b', 'a']
    """
    while name := name.rpartition(".")[0]:
        yield name


@dataclass
class RecordFiles:
    key: str
    names: Collection[str]
    size: Callable[[str], int]
    read: Callable[[str], bytes]
    media: Callable[[str], Any]
    """The value that stands for a media member in the record."""

    def record(self, encoding: str | None) -> dict[str, Any]:
        def text(name: str) -> bytes:
            if self.size(name) > values.MAX_RECORD_BYTES:
                raise too_large()
            return as_utf8(self.read(name), encoding)

        def take(name: str) -> Any:
            left.pop(name, None)
            return self.media(name)

        left, record = dict.fromkeys(self.names), dict[str, Any]()
        if "json" in left:
            del left["json"]
            value = parse_json(text("json"))
            record = value if isinstance(value, dict) else {"messages": value}
        unplaced = len(left)
        for key, value in record.items():
            if FIELD_OF.get(plain_key(key)) in _NAME_MEMBERS:
                record[key] = self._with_members(value, take, 0)

        from_members: dict[str, Any] = {}
        if len(left) == unplaced:  # The JSON has placed none itself.
            for name, kind in _media(left).items():
                from_members.setdefault(kind, []).append(take(name))
        caption = next(filter(left.__contains__, CAPTIONS), None)
        for name in left:
            if name.rpartition(".")[2] in _TEXT:
                field = "caption" if name == caption else f".{name}" if name in CAPTIONS else name
                from_members[field] = decode_text(text(name)).strip()
            else:
                from_members[f".{name}"] = f"{self.size(name):,} bytes"
        # What the members give outranks what the JSON says of the same field.
        for key in list(record):
            meaning = FIELD_OF.get(plain_key(key), "").removesuffix("s")
            if from_members.get(meaning) and (value := record.pop(key)) != from_members[meaning]:
                record[f"json.{key}"] = value
        return {**record, **{k: v for k, v in from_members.items() if v or k not in record}}

    def _with_members(self, value: Any, take: Callable[[str], Any], depth: int) -> Any:
        """With each name of a media member, whole or without the key, replaced by the member."""
        if isinstance(value, str) and kind_of(value):
            name = os.path.basename(value).lower()
            if name not in self.names:
                name = name.removeprefix(os.path.basename(self.key).lower() + ".")
            return take(name) if name in self.names else value
        if depth < 8 and isinstance(value, list):
            return [self._with_members(item, take, depth + 1) for item in value]
        if depth < 8 and isinstance(value, dict):
            return {
                key: item
                if key in _PROSE and isinstance(item, str)
                else self._with_members(item, take, depth + 1)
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
