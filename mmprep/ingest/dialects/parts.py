"""A turn's typed parts, as Hugging Face, OpenAI, Qwen, XTuner and mmprep itself write them."""

from typing import Any, get_args

from mmprep.errors import BadSample
from mmprep.ingest.dialects.blocks import BY_TYPE, present
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.grounding import PART_TYPES, read_grounding_part
from mmprep.ingest.dialects.media import (
    ListedMedia,
    MediaPlaceholder,
    recording_of,
    split_placeholders,
    video_of,
)
from mmprep.ingest.dialects.selection import SELECTING_KEYS, count_of, select
from mmprep.ingest.values import bad_record, brief, is_number, structured, text_of
from mmprep.sample import MEDIA_TYPES, AnyMedia, Media, Purpose, Text

_KINDS = {
    name: kind
    for kind in (*MEDIA_TYPES, "text")
    for name in (kind, f"{kind}_url", f"input_{kind}", f"output_{kind}")
}
_NATIVE = ("path", "frames", "channels")
_XTUNER = ("<IMG_CONTEXT>", "<VIDEO_CONTEXT>")


def read_parts(
    parts: list[Any], is_prompt: bool, listed: ListedMedia, context: ParseContext
) -> list[Any]:
    """Of parts that have passed `plain_block`.

    Typed text is literal, unless a placeholder in it is what places some media.
    """
    content = [_part(part, context) for part in parts]
    texts = [part.text for part in content if isinstance(part, Text)]
    if not (is_prompt and context.placeholders and any("<" in text for text in texts)):
        return content
    media = [part for part in content if isinstance(part, Media)]
    if not media:
        search = listed and not any(isinstance(part, MediaPlaceholder) for part in content)
        return _split(content, listed, context) if search else content
    if any(isinstance(part, dict) and any(map(part.get, _NATIVE)) for part in parts):
        return content  # mmprep's own form, in which order alone counts.

    by_kind: ListedMedia = {}
    for item in media:
        by_kind.setdefault(item.kind, []).append(item)  # type: ignore[arg-type]
    pieces = _split([part for part in content if not isinstance(part, Media)], by_kind, context)
    marked = [part.kind for part in pieces if isinstance(part, MediaPlaceholder)]
    if sorted(marked) == sorted(item.kind for item in media):
        return [
            by_kind[part.kind].pop(0) if isinstance(part, MediaPlaceholder) else part
            for part in pieces
        ]
    if any(mark in text for text in texts for mark in _XTUNER):
        raise BadSample(
            "placeholder_mismatch",
            f"a turn has {len(marked)} placeholder(s) but {len(media)} media part(s); make them "
            "agree in number and kind",
        )
    return content


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_KINDS, *PART_TYPES, *BY_TYPE)


def is_kind(name: Any) -> bool:
    """Whether it is the type of a text or of some media."""
    return isinstance(name, str) and name.lower() in _KINDS


_HOLD_CONTENT = {"type", "value", "path", "url", "index", *_KINDS}


def are_plain(content: Any) -> bool:
    """Whether it lists only parts that `plain_block` would leave as they are."""
    if type(content) is not list or not content:
        return False
    for part in content:
        if type(part) is not dict or not part.keys() <= _HOLD_CONTENT or None in part.values():
            return False
        if type(name := part.get("type")) is not str or name not in _KINDS:
            return False
    return True


def spelt_parts(text: str) -> list[Any] | None:
    """The parts whose JSON this text is. With other keys, such as a `bbox`, it is data."""
    if "type" not in text or not isinstance(value := structured(text), list | dict):
        return None
    parts = value if isinstance(value, list) else [value]
    keys = (
        present(p).keys() if isinstance(p, dict) and is_kind(p.get("type")) else {""} for p in parts
    )
    return parts if all(each <= _HOLD_CONTENT for each in keys) and _has_content(parts) else None


def _has_content(parts: list[dict[str, Any]]) -> bool:
    """`{"type": "video"}` alone is a likely answer to a question about types."""
    return any(len(present(part)) > 1 for part in parts)


def _split(content: list[Any], listed: ListedMedia, context: ParseContext) -> list[Any]:
    pieces = (
        split_placeholders(p.text, listed, context) if isinstance(p, Text) else [p] for p in content
    )
    return [part for piece in pieces for part in piece]


def _part(part: Any, context: ParseContext) -> Any:
    if isinstance(part, str):
        return Text(part)
    if not isinstance(part, dict):
        raise _unreadable(part)
    if len(part) == 2 and part.get("type") == "text" and type(text := part.get("text")) is str:
        return Text(text)
    fields = dict(part)
    if not (name := fields.pop("type", None)):
        keys = [key for key in fields if key in _KINDS]
        name = next(filter(fields.get, keys), keys[0] if keys else None)
    name = name if isinstance(name, str) else None
    result: Any
    if name is not None and name in PART_TYPES:
        result = read_grounding_part(name, fields, context)
    elif name is None or name not in _KINDS:
        raise _unreadable(part)
    elif _KINDS[name] == "text":
        others = fields.pop("alternatives", [])
        text = next(
            (fields.pop(key) for key in ("text", "value", "content") if key in fields), None
        )
        if text is None:
            raise bad_record(f"the text part {brief(part)} has no 'text'; add it")
        texts = [text, *(others if isinstance(others, list) else [others])]
        first, *rest = (text_of(text, "a text part") for text in texts)
        result = Text(first, tuple(rest))
    else:
        result = _media(name, fields, context)
        if fields.get("text") == f"<{result.kind}>":
            del fields["text"]
    if fields:
        shown = isinstance(result, Media | MediaPlaceholder)
        context.note_unused("media part" if shown else "part", fields)
        if shown and result.kind in ("video", "audio"):
            context.require_harmless("timed part", fields)
    return result


def _media(name: str, fields: dict[str, Any], context: ParseContext) -> AnyMedia | MediaPlaceholder:
    """Removes from `fields` those that it reads."""
    kind, is_native = _KINDS[name], "path" in fields
    for key in (name, f"{kind}_url", "source"):
        if isinstance(inner := fields.get(key), dict) and "bytes" not in inner:
            del fields[key]
            fields.update({k: v for k, v in inner.items() if v is not None and k != "type"})
    keys = ("path", name, kind, f"{kind}_url", "url", "frames", "value", "content")
    if key := next(filter(fields.get, keys), ""):
        value = fields.pop(key)
        for other in keys if fields else ():  # The same file under two keys.
            if fields.get(other) == value:
                del fields[other]
    elif kind == "audio" and isinstance(fields.get("channels"), list):
        key, value = "channels", fields.pop("channels")
    elif "data" in fields or "base64" in fields:
        value = {"bytes": fields.pop("data", None) or fields.pop("base64", None)}
        fields.pop("format", None), fields.pop("media_type", None)
    elif "file_id" in fields:
        raise bad_record(
            "a part names an uploaded file by 'file_id'; give its path or data instead"
        )
    elif "index" in fields:  # Of the record's list, in TRL's datasets.
        return MediaPlaceholder(kind, count_of(fields.pop("index"), "index", 0) + 1)
    else:
        return MediaPlaceholder(kind)

    media: AnyMedia
    if kind == "video":
        media = video_of(value, context)
        # Beside a video file, Qwen's `fps` is a rate to sample at, not that of the frames.
        rates = ["processed_fps", "sample_fps"] + ["fps"] * bool(is_native or media.frames)
        if (rate := next((fields.pop(k) for k in rates if k in fields), None)) is not None:
            if not (is_number(rate) and rate > 0):
                raise bad_record(f"a frame rate must be a number above 0, not {brief(rate)}")
            media.fps = float(rate)
    elif key == "channels":
        media = recording_of(value, context)
    else:
        media = context.media(MEDIA_TYPES[kind], value)
    if fields:
        context.drop_ignored(fields, SELECTING_KEYS)
        select(media, fields)
    if fields.get("purpose") in get_args(Purpose):
        media.purpose = fields.pop("purpose")
    if isinstance(fields.get("written"), str):
        media.written = fields.pop("written")
    return media


def _unreadable(part: Any) -> BadSample:
    return bad_record(
        f"cannot read the part {brief(part)}; write {{'type': 'text', 'text': ...}} or "
        "{'type': 'image', 'path': ...}, and likewise for video and audio"
    )
