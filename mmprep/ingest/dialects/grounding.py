"""Boxes and points: a record's `box` and `point`, typed parts, and ms-swift's `objects`."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from mmprep.errors import BadSample
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.settings import BoxLayout
from mmprep.ingest.values import bad_record, brief, numbers, structured, text_of
from mmprep.sample import Box, Image, Part, Points, Sample, Text, Units, Video

PART_TYPES = {"box": "box", "bbox": "box", "point": "points", "points": "points"}
_FULL = {"0-1": 1, "0-1000": 1000}
_SLACK = 0.01
"""Of the picture's side. Annotations are often rounded outwards."""
_TAG = re.compile(r"(<ref-object>|<bbox>)")
_JSON_VALUE = re.compile(r'"\s*:\s*"\Z')
_SWIFT_UNITS = {"real": "pixels", "norm1": "0-1", "norm1000": "0-1000"}


def read_grounding_part(name: str, fields: dict[str, Any], context: ParseContext) -> Box | Points:
    """A typed part. Removes from `fields` those that it reads."""
    kind = PART_TYPES[name]
    keys = (name, *(key for key, part_kind in PART_TYPES.items() if part_kind == kind))
    value = next((fields.pop(key) for key in keys if key in fields), None)
    of, units, label = fields.pop("of", 0), fields.pop("units", None), fields.pop("label", None)
    if kind == "box":
        return read_box(value, context, label, of, units, fields.pop("layout", None))
    return read_points(value, context, label, of, units)


def read_box(
    value: Any,
    context: ParseContext,
    label: Any = None,
    of: Any = 0,
    units: Any = None,
    layout: Any = None,
    check: bool = True,
) -> Box:
    """Without `check`, the corners are kept even if they are inside out or fit no units."""
    by_flag = not layout
    layout = _one_of(layout or context.box_layout or "xyxy", BoxLayout, "layout")
    x, y, right, bottom = given = numbers(value, 4, _LAYOUTS[layout])
    if layout == "cxcywh":
        x, y = round(x - right / 2, 12), round(y - bottom / 2, 12)
    if layout != "xyxy":
        right, bottom = round(x + right, 12), round(y + bottom, 12)
    if not check:
        return Box((x, y, right, bottom))
    if x > right or y > bottom:
        if layout != "xyxy":
            fix = "give a positive width and height"
        elif by_flag:
            fix = "declare --box-layout xywh if those are width and height"
        else:
            fix = "give its corners as [x1, y1, x2, y2]"
        raise bad_record(f"the box {given} is inside out; {fix}")
    corners = x, y, right, bottom
    return Box(corners, _picture(of), _units(corners, units, context), _label(label))


_LAYOUTS = {
    "xyxy": "a box must be [x1, y1, x2, y2]",
    "xywh": "a box must be [x, y, width, height]",
    "cxcywh": "a box must be [centre x, centre y, width, height]",
}


def read_points(
    value: Any,
    context: ParseContext,
    label: Any = None,
    of: Any = 0,
    units: Any = None,
    check: bool = True,
) -> Points:
    """Without `check`, points must be lists, and any flags and coordinates are kept."""
    value = structured(value)
    rows = value if isinstance(value, list) else [value]
    if check and rows and all(isinstance(row, dict) for row in rows):
        value = rows = [[row.get("x"), row.get("y")] for row in rows]
    found = [_point(row) for row in (rows if rows and isinstance(rows[0], list) else [value])]
    if not check:
        return Points(found)
    if any(flag not in (0, 1) for *_, flag in found):
        raise bad_record(f"a point must be [x, y], or [x, y, 0 or 1], not in {brief(value)}")
    coordinates = [number for x, y, _ in found for number in (x, y)]
    return Points(found, _picture(of), _units(coordinates, units, context), _label(label))


def _point(row: Any) -> tuple[float, float, int]:
    flagged = [*row, 1] if isinstance(row, list) and len(row) == 2 else row
    x, y, flag = numbers(flagged, 3, "a point must be [x, y, flag]")
    return x, y, int(flag)


def _one_of(value: Any, kind: Any, what: str) -> Any:
    if value not in get_args(kind):
        raise bad_record(f"a part's {what!r} is {brief(value)}; give one of {get_args(kind)}")
    return value


def _picture(of: Any) -> int:
    if type(of) is not int or not 0 <= of < 1e9:
        raise bad_record(f"a box or point must count its picture from 0, not as {brief(of)}")
    return of


def _label(label: Any) -> str | None:
    return None if label is None else text_of(label, "a label") or None


def _units(coordinates: Sequence[float], declared: Any, context: ParseContext) -> Units:
    """The units, if the coordinates fit them. Pixels can be bounded only after decoding."""
    units: Units = _one_of(declared or context.box_units or "pixels", Units, "units")
    low, high = min(coordinates), max(coordinates)
    full, stated_by = _FULL.get(units), "the record's units" if declared else "--box-units"
    if (low < -_SLACK * full or high > (1 + _SLACK) * full) if full else low < -1:
        problem = f"lie outside the picture in the units {units!r}; correct them, or {stated_by}"
    elif units != "0-1" and high <= 1 and any(number % 1 for number in coordinates):
        fix = "correct the record's units" if declared else "declare --box-units 0-1"
        problem = f"are read as {units!r}, but look like fractions; {fix}"
    else:
        return units
    raise bad_record(f"the coordinates {brief(list(coordinates))} {problem}")


def place_objects(objects: Any, sample: Sample, context: ParseContext) -> bool:
    """ms-swift's tags take the `ref` and `bbox` lists in order. Says whether there are any."""
    turns = [*sample.messages, *(sample.chosen or ()), *(sample.rejected or ())]
    parts = [part for turn in turns for part in turn.content]
    tags = [tag for part in parts if type(part) is Text for tag in _TAG.findall(part.text)]
    if not tags:
        return False
    objects = structured(objects)
    lists = [
        objects.get(key) or [] if isinstance(objects, dict) else None
        for key in ("ref", "bbox", "image_id")
    ]
    match lists:
        case [list(refs), list(boxes), list(images)]:
            context.note_unused("objects", objects, ("ref", "bbox", "image_id", "bbox_type"))
        case _:
            raise bad_record(f"'objects' must hold the lists ref and bbox, not {brief(objects)}")
    for tag, entries in (("<ref-object>", refs), ("<bbox>", boxes)):
        if tags.count(tag) != len(entries):
            raise BadSample(
                "placeholder_mismatch",
                f"the turns have {tags.count(tag)} {tag} but 'objects' lists {len(entries)}; make "
                "them agree",
            )
    kind = objects.get("bbox_type")
    if (units := kind and _SWIFT_UNITS.get(str(kind))) is None and kind:
        raise bad_record(f"unknown 'bbox_type' {brief(kind)}; use one of {', '.join(_SWIFT_UNITS)}")
    pictures = [part for part in parts if isinstance(part, Image | Video)]
    stills = [of for of, part in enumerate(pictures) if isinstance(part, Image)]

    def marks() -> Iterator[Box | Points]:
        for number, value in enumerate(boxes):
            if (image := _picture(images[number] if number < len(images) else 0)) >= len(stills):
                raise bad_record(f"a box is in image {image}, of {len(stills)}; count them from 0")
            if isinstance(value, list) and len(value) == 2:
                yield read_points(value, context, None, stills[image], units)
            else:
                yield read_box(value, context, None, stills[image], units, "xyxy")

    names, found = (text_of(ref, "a 'ref'") for ref in refs), marks()
    for turn in turns:
        turn.content = [new for part in turn.content for new in _placed(part, names, found)]
    return True


def _placed(part: Part, names: Iterator[str], marks: Iterator[Box | Points]) -> list[Part]:
    """A name is the label of the boxes that directly follow it. Without any, it is text."""
    if type(part) is not Text or not _TAG.search(part.text):
        return [part]
    pieces = list(filter(None, _TAG.split(part.text)))
    placed: list[Part] = []
    label = None
    for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
        if piece == "<bbox>":
            placed.append(mark := next(marks))
            mark.label = label or None
        elif piece == "<ref-object>" and after == "<bbox>":
            label = next(names)
        elif piece == "<ref-object>" and _JSON_VALUE.search(before[-20:]):
            label = None
            add_text(placed, json.dumps(next(names), ensure_ascii=False)[1:-1])
        else:
            label = None
            add_text(placed, next(names) if piece == "<ref-object>" else piece)
    return placed


def add_text(parts: list[Any], text: str) -> None:
    """Joined to any text before it, since some chat templates put a separator between parts."""
    if parts and type(parts[-1]) is Text:
        parts[-1] = Text(parts[-1].text + text)
    elif text:
        parts.append(Text(text))
