"""The media that a record lists beside its text, and its clips, boxes and points."""

from typing import Any

from mmprep.ingest.limits import bad_record, brief
from mmprep.ingest.references import Member, Reading
from mmprep.ingest.suffixes import kind_of, suffix_of
from mmprep.ingest.values import Fields, is_number, numbers, structured
from mmprep.sample import MEDIA_TYPES, AnyMedia, Audio, Box, Image, Points, TimeRange, Video

Listed = dict[str, list[AnyMedia]]
"""By kind, with `speech` as a kind of its own."""

_KINDS = {
    **{field: kind for kind in MEDIA_TYPES for field in (kind, f"{kind}s")},
    "speech": "speech",
}
_UNTYPED = (("file", "image"), ("url", "image"), ("contenturl", "video"))
"""Fields whose media is of the kind that its name shows, or else of this one."""


def items_of(value: Any) -> list[Any]:
    if type(value) is str and value[:1] != "[":
        return [value] if value else []
    value = structured(value)
    return value if isinstance(value, list) else [value]


def name_of(item: Any) -> str:
    """The file name of media in any form; empty if it has none."""
    name = item.get("path") if isinstance(item, dict) else item
    return name if isinstance(name, str) else name.name if isinstance(name, Member) else ""


def _is_frame(item: Any) -> bool:
    return kind_of(name := name_of(item)) == "image" and suffix_of(name) != "gif"


def video_of(item: Any, reading: Reading) -> Video:
    if isinstance(item, list) and item:
        return Video(frames=[reading.media(Image, frame) for frame in item])
    return reading.media(Video, item)


def by_suffix(item: Any, reading: Reading, default: str) -> AnyMedia:
    """For a field that can hold any kind."""
    if isinstance(item, list):
        return video_of(item, reading)
    name = name_of(item)
    kind = "video" if name.endswith("/") or suffix_of(name) == "npy" else kind_of(name) or default
    return reading.media(MEDIA_TYPES[kind], item)


def listed_media(fields: Fields, reading: Reading) -> Listed:
    listed: Listed = {}
    for field, value in fields.items():
        if (kind := _KINDS.get(field)) is None or not (items := items_of(value)):
            continue
        # Some converters write the same files under two keys.
        if field != kind and items == items_of(fields.get(kind)):
            continue
        media: list[AnyMedia] = listed.setdefault(kind, [])
        if kind == "video":
            groups = [items] if all(map(_is_frame, items)) else items
            media += [video_of(group, reading) for group in groups]
            continue
        for item in items:
            media.append(reading.media(MEDIA_TYPES.get(kind, Audio), item))
            if kind == "speech":
                media[-1].purpose = "speech"
    for key, default in _UNTYPED:
        if key in fields:
            for item in items_of(fields[key]):
                found = by_suffix(item, reading, default)
                listed.setdefault(found.kind, []).append(found)
    return listed


def clip_of(value: Any) -> TimeRange:
    match structured(value):
        case [start, end] if is_number(start) and start >= 0:
            if end is None or (is_number(end) and end > start):
                return float(start), None if end is None else float(end)
    raise bad_record(
        f"a clip must be [start, end] in seconds, not {brief(value)}; correct it, or add "
        "--column clip= if the field means something else"
    )


def apply_clip(value: Any, media: list[AnyMedia]) -> None:
    """To the videos, or else the sounds."""
    timed: list[Video | Audio] = [item for item in media if isinstance(item, Video)]
    timed = timed or [item for item in media if isinstance(item, Audio)]
    if not timed:
        raise bad_record("there is a 'clip' but no video or sound; add --column clip= to ignore it")
    for item in timed:
        item.clip = clip_of(value)


def box_of(value: Any) -> Box:
    left, top, right, bottom = numbers(value, 4, "a box must be [x1, y1, x2, y2]")
    return Box((left, top, right, bottom))


def points_of(value: Any) -> Points:
    rows = structured(value)
    if not (isinstance(rows, list) and rows and isinstance(rows[0], list)):
        rows = [rows]
    found = [
        numbers([*row, 1] if isinstance(row, list) and len(row) == 2 else row, 3, _POINT)
        for row in rows
    ]
    return Points([(x, y, int(flag)) for x, y, flag in found])


_POINT = "a point must be [x, y, flag]"
