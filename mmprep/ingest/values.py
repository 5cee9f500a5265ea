"""The values in records: their limits, and reading them as text, numbers, lists and file names."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from msgspec import Struct

from mmprep.errors import BadSample
from mmprep.query.values import bad_record as bad_record
from mmprep.query.values import brief as brief
from mmprep.query.values import decode_json as decode_json
from mmprep.query.values import is_missing as is_missing
from mmprep.query.values import structured as structured

MAX_RECORD_BYTES = 64 << 20
"""The largest record of a text file or a pickle, including any base64 media."""
MAX_DEPTH = 100
"""How deeply lists and objects may be nested."""


class TarMedia(Struct):
    """A record's value that stands for a media member of its tar."""

    name: str
    tar: str
    offset: int
    size: int
    data: bytes | None
    """The content, if the tar has no byte ranges to refer to."""
    crc32: int | None = None


def too_large() -> BadSample:
    return BadSample(
        "too_large",
        f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB; split it, or move its media "
        "into files",
    )


def too_deep() -> BadSample:
    return BadSample("too_large", f"the record is nested over {MAX_DEPTH} levels deep; flatten it")


def not_unicode() -> BadSample:
    return BadSample(
        "bad_json", "the text holds half of a surrogate pair, such as a cut emoji; remove it"
    )


def decode_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        near = data[max(0, error.start - 20) : error.start + 20].decode(errors="replace")
        raise BadSample(
            "bad_encoding",
            f"the text near {near!r} is not UTF-8, nor in the file's stated encoding; "
            "name the right one, as in --encoding cp1252",
        ) from None


Fields = dict[str, Any]
"""A record's values by the names in `fields.py`. None of them is missing."""

_NESTED = (dict, list, tuple)
_KEPT_IN_JSON = (str, int, *_NESTED)


def is_turns(value: Any) -> bool:
    """Whether it is a turn or a list of turns."""
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(
        isinstance(turn, dict) and {"role", "from"} & set(map(str.lower, turn)) for turn in turns
    )


def normalise(value: Any, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy in which `convert` has replaced each value, outermost first. Tuples become lists.

    >>> normalise({"a": (b"x", [b"y"])}, lambda v: v.decode() if isinstance(v, bytes) else v)
    {'a': ['x', ['y']]}
    """
    if not isinstance(value := convert(value), _NESTED):
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {key: normalise(item, convert, depth + 1) for key, item in value.items()}
    return [normalise(item, convert, depth + 1) for item in value]


def json_value(value: Any) -> Any:
    """As JSON can hold it: for extra fields, and whatever else is stored without being read."""
    return normalise(value, _for_json, depth=2)  # It lies inside a field of a sample.


def _for_json(value: Any) -> Any:
    if value is None or isinstance(value, _KEPT_IN_JSON):
        return value
    match value:
        case float():
            return value if math.isfinite(value) else None
        case bytes():
            return f"{len(value):,} bytes"
        case TarMedia():
            return value.name
    return str(value)  # Parquet's dates, times and decimals.


def text_of(value: Any, what: str) -> str:
    if isinstance(value, bytes):
        return decode_text(value)
    if type(value) is int and abs(value) < 1e100:
        return str(value)  # Unlike a fraction, it has only one spelling.
    if not isinstance(value, str):
        raise bad_record(f"{what} must be text, not {brief(value)}; put it in quotes")
    return value


def numbers(value: Any, count: int, what: str) -> list[float]:
    value = structured(value)
    if not (isinstance(value, list) and len(value) == count and all(map(is_number, value))):
        raise bad_record(f"{what}, not {brief(value)}; correct it")
    return [float(number) for number in value]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e15


def as_number(value: Any) -> float | None:
    """A number, also as a table's cell spells it. True and false are none."""
    if type(value) is not float:
        if type(value) not in _NUMERIC or (type(value) is str and value[:1].isalpha()):
            return None
        try:
            value = float(value)
        except (ValueError, OverflowError):
            return None
    return value if abs(value) < 1e15 else None


_NUMERIC = (int, str, Decimal)
_TRUTHS: dict[object, bool] = {"true": True, "false": False, 1: True, 0: False}


def truth(value: Any) -> bool | None:
    """
    >>> [truth(value) for value in (True, "False", 0, "1.0", 0.5, "no idea")]
    [True, False, False, True, None, None]
    """
    if type(value) is bool:
        return value
    if type(value) is str and value.strip().isalpha():
        return _TRUTHS.get(value.strip().lower())
    return _TRUTHS.get(as_number(value))


_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d(?:\.\d{1,9})?)")


def seconds(value: Any) -> float | None:
    """
    >>> [seconds(value) for value in (2, "2.5", "2.5s", "1:01:02.5", "2020-01-01")]
    [2.0, 2.5, 2.5, 3662.5, None]
    """
    if not isinstance(value, str):
        return as_number(value)
    if clock := _CLOCK.fullmatch(value.strip()):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3])
    return as_number(value.removesuffix("s"))


def text_list(value: Any) -> Any:
    """A list of texts that was saved as one, as pandas saves lists. Anything else as it is."""
    items = structured(value)
    return items if isinstance(items, list) and all(type(i) is str for i in items) else value


KINDS = {
    **dict.fromkeys(["mp4", "mkv", "webm", "avi", "mov", "m4v", "mpg", "mpeg", "flv"], "video"),
    **dict.fromkeys(["ts", "ogv", "wmv", "3gp"], "video"),
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "bmp", "tiff", "tif", "avif", "gif"], "image"),
    **dict.fromkeys(["jp2", "ppm", "jfif"], "image"),
    **dict.fromkeys(["wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "sph"], "audio"),
    **dict.fromkeys(["pt", "pth"], "tensor"),
}
"""Media kinds by suffix, in order of preference for a tar that holds one item in two formats."""


def suffix_of(path: str) -> str:
    """
    >>> suffix_of("https://example.org/a.b/c.JPG?size=2.5"), suffix_of("a.b/c")
    ('jpg', '')
    """
    if "://" in path:
        path = path.partition("?")[0].partition("#")[0]
    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
    return suffix.strip().lower() if dot else ""


def kind_of(path: str) -> str | None:
    return KINDS.get(suffix_of(path))
