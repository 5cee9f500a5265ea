"""Which part of a file is shown: a range of its bytes, a clip, a page or a channel."""

from typing import Any

from mmprep.ingest.values import as_number, bad_record, brief, seconds, structured, text_of
from mmprep.sample import Audio, Image, Media, TimeRange, Video

_EDGES = (("start", "end"), ("start_time", "end_time"))
SELECTING_KEYS = frozenset(
    ["clip", "offset", "duration", "page", "channel", *(key for keys in _EDGES for key in keys)]
    + [f"{kind}_{edge}" for kind in ("video", "audio") for edge in _EDGES[0]]
)


def clip_of(value: Any) -> TimeRange:
    """
    >>> clip_of("['0:01:00.5', '0:01:02']"), clip_of([2, None])
    ((60.5, 62.0), (2.0, None))
    """
    match structured(value):
        case [first, last] if (start := seconds(first)) is not None and start >= 0:
            if last is None or ((end := seconds(last)) is not None and end > start):
                return start, None if last is None else end
    raise bad_record(
        f"a clip must be [start, end] in seconds, not {brief(value)}; correct it, or add --ignore "
        "with its key if the field means something else"
    )


def segment_of(offset: Any, duration: Any) -> TimeRange:
    """As in NeMo, a duration of 0 or none at all means the rest of the file."""
    start, length = seconds(offset), seconds(duration or 0)
    if start is None or length is None or min(start, length) < 0:
        raise bad_record(
            f"'offset' and 'duration' must be seconds, not {brief(offset)} and {brief(duration)}; "
            "correct them, or add --ignore offset if it means something else"
        )
    return start, start + length if length else None


def count_of(value: Any, key: str, first: int) -> int:
    if (number := as_number(value)) is None or number % 1 or not first <= number < 1e6:
        hint = "; add --column page_index=KEY if pages count from 0" if first else "; correct it"
        raise bad_record(
            f"{key!r} must be a whole number from {first}, not {brief(value)}{hint}, or add "
            "--ignore with its key if the field means something else"
        )
    return int(number)


def select(media: Media, fields: dict[str, Any]) -> None:
    """From the keys of a part, or of an object with a `path`. Removes those that it reads."""
    _select_bytes(media, fields)
    if isinstance(media, Image) and "page" in fields:
        media.page = count_of(fields.pop("page"), "page", 1)
    if isinstance(media, Audio) and "channel" in fields:
        media.channel = count_of(fields.pop("channel"), "channel", 0)
    if not isinstance(media, Video | Audio):
        return
    if "clip" in fields:
        media.clip = clip_of(fields.pop("clip"))
    elif "offset" in fields and "size" not in fields:
        media.clip = segment_of(fields.pop("offset"), fields.pop("duration", None))
    else:
        for first, last in ((f"{media.kind}_start", f"{media.kind}_end"), *_EDGES):
            if first in fields or last in fields:
                start, end = fields.pop(first, 0), fields.pop(last, None)
                media.clip = clip_of([start, end]) if start or end is not None else None
                break


def _select_bytes(media: Media, fields: dict[str, Any]) -> None:
    # Without a size it is seconds, unless it points into a Kaldi archive.
    in_bytes = "size" in fields or media.path.endswith(".ark")
    if type(offset := fields.get("offset")) is not int or not in_bytes:
        return
    media.offset, media.size = fields.pop("offset"), fields.pop("size", None)
    media.digest = text_of(fields.pop("digest", ""), "a digest") or None
    if type(fields.get("crc32")) is int and 0 <= fields["crc32"] < 1 << 32:
        media.crc32 = fields.pop("crc32")
    sized = media.size is None or (type(media.size) is int and 0 < media.size < 1 << 62)
    if not (sized and 0 <= offset < 1 << 62):
        raise bad_record("a part's 'offset' and 'size' must be numbers of bytes; correct them")
