"""A conversation's turns, with their typed content parts and tool calls.

A turn has `role` and `content`, or `from` and `value`. Parts are read as Hugging Face, OpenAI,
Qwen, XTuner and mmprep itself write them.
"""

import json
from collections.abc import Sequence
from typing import Any, get_args

from mmprep.errors import BadSample
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.grounding import PART_TYPES, read_grounding_part
from mmprep.ingest.dialects.media import (
    ListedMedia,
    MediaPlaceholder,
    clip_of,
    split_placeholders,
    video_of,
)
from mmprep.ingest.fields import plain_key
from mmprep.ingest.values import bad_record, brief, is_number, json_value, structured, text_of
from mmprep.sample import MEDIA_TYPES, AnyMedia, Audio, Media, Purpose, Role, Text, Turn, Video

_NAMES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "answer"),
    "tool": ("tool", "observation", "function", "tool_response", "ipython"),
    "document": ("document", "pretrain"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_CALLS = ("function_call", "tool_call")
"""Speakers whose text is a call by the assistant."""
_PROMPTS = ("user", "tool", "document")
"""An answer or a system prompt that mentions <image> is only talking about it."""
_SWITCHES = ("train", "loss", "weight")


def read_turns(turns: Sequence[Any], listed: ListedMedia, context: ParseContext) -> list[Turn]:
    """Their content may still hold slots."""
    result = []
    for turn in turns:
        try:  # The usual turn: a known speaker, a text and nothing else.
            role = _ROLES[turn.get("from") or turn["role"]]
            text = turn.get("value") or turn["content"]
        except (KeyError, TypeError, AttributeError):
            break
        if type(text) is not str or len(turn) != 2:
            break
        placed = role in _PROMPTS and "<" in text
        result.append(
            Turn(role, split_placeholders(text, listed, context) if placed else [Text(text)])
        )
    else:
        return result
    fields = [_fields(turn) for turn in turns]
    names = [_speaker(turn_fields) for turn_fields in fields]
    roles = _roles(names, context)
    for i in range(len(result), len(turns)):
        result.append(_turn(fields[i], roles[i], names[i] in _CALLS, listed, context))
    return result


def _fields(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise bad_record(f"a turn must be an object with a role and content, not {brief(turn)}")
    return {plain_key(key): value for key, value in turn.items() if value is not None}


def _speaker(fields: dict[str, Any]) -> str:
    name = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(name, str):
        raise bad_record(f"a turn needs 'role' or 'from', but has the keys {brief(list(fields))}")
    return plain_key(name)


def _roles(names: Sequence[str], context: ParseContext) -> list[Role]:
    """Two speakers who take turns are the user and the assistant, whatever they are called."""
    known: dict[str, Role] = {**_ROLES, **dict.fromkeys(_CALLS, "assistant")}
    if unknown := [name for name in names if name not in known]:
        speakers = [name for name in names if known.get(name) != "system"]
        pair = dict(zip(speakers, _PAIR, strict=False))
        alternate = len(pair) == 2 and all(s == speakers[i % 2] for i, s in enumerate(speakers))
        if not alternate or any(known.get(name, role) != role for name, role in pair.items()):
            raise bad_record(f"unknown role {brief(unknown[0])}; use one of {', '.join(_NAMES)}")
        context.notes.add("two speakers of other names, read as user and assistant")
        known.update(pair)
    return [known[name] for name in names]


_PAIR: tuple[Role, Role] = ("user", "assistant")


def _turn(
    fields: dict[str, Any], role: Role, is_call: bool, listed: ListedMedia, context: ParseContext
) -> Turn:
    content = next((fields.pop(key) for key in ("content", "value", "text") if key in fields), None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if is_call:
        calls, content = calls or content, content if calls else None
    turn = Turn(role, [], _trains(fields), read_calls(calls or []) or None)
    if turn.tool_calls and role != "assistant":
        raise bad_record(f"a {role} turn has tool calls; only the assistant's may")
    if role == "tool" and not _is_content(content):
        content = json.dumps(json_value(content), ensure_ascii=False)  # A tool's result, as data.
    if isinstance(content, dict):
        content = [content]
    if isinstance(content, list) and content:
        turn.content = read_parts(content, role in _PROMPTS, listed, context)
    elif isinstance(content, str) and (content or not turn.tool_calls):
        turn.content = (
            split_placeholders(content, listed, context) if role in _PROMPTS else [Text(content)]
        )
    elif content not in (None, "", []) or not turn.tool_calls:
        raise bad_record(
            f"a {role} turn's 'content' or 'value' must be text or a list of parts, "
            f"not {brief(content)}"
        )
    for key in ("tool_call_id", "name", "reasoning_content"):
        if key in fields:
            setattr(turn, key, text_of(fields.pop(key), f"a turn's {key!r}") or None)
    context.note_unused("turn", fields)
    return turn


def _is_content(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [value]
    return value is None or isinstance(value, str) or all(map(is_part, parts))


def _trains(fields: dict[str, Any]) -> bool:
    values = {key: fields.pop(key) for key in _SWITCHES if key in fields}
    for key, value in values.items():
        if value not in (0, 1):
            raise bad_record(f"a turn's {key!r} must be true, false, 0 or 1, not {brief(value)}")
    return all(values.values())


_KINDS = {
    name: kind
    for kind in (*MEDIA_TYPES, "text")
    for name in (kind, f"{kind}_url", f"input_{kind}", f"output_{kind}")
}
_XTUNER = ("<IMG_CONTEXT>", "<VIDEO_CONTEXT>")


def read_parts(
    parts: list[Any], is_prompt: bool, listed: ListedMedia, context: ParseContext
) -> list[Any]:
    """Typed text is literal, unless a placeholder in it is what places some media."""
    content = [_part(part, context) for part in parts]
    texts = [part.text for part in content if isinstance(part, Text)]
    if not (is_prompt and context.placeholders and any("<" in text for text in texts)):
        return content
    media = [part for part in content if isinstance(part, Media)]
    if not media:
        search = listed and not any(isinstance(part, MediaPlaceholder) for part in content)
        return _split(content, listed, context) if search else content
    if any(isinstance(part, dict) and (part.get("path") or part.get("frames")) for part in parts):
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
    return isinstance(value, dict) and value.get("type") in (*_KINDS, *PART_TYPES)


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
    # In Parquet, each part has the keys of all the others too.
    fields = {plain_key(key): value for key, value in part.items() if value is not None}
    name = fields.pop("type", None) or next((key for key in fields if key in _KINDS), None)
    name = plain_key(name) if isinstance(name, str) else None
    result: Any
    if name is not None and name in PART_TYPES:
        result = read_grounding_part(name, fields, context)
    elif name is None or name not in _KINDS:
        raise _unreadable(part)
    elif _KINDS[name] == "text":
        others = fields.pop("alternatives", [])
        texts = [fields.pop("text", None), *(others if isinstance(others, list) else [others])]
        first, *rest = (text_of(text, "a text part") for text in texts)
        result = Text(first, tuple(rest))
    else:
        result = _media(name, fields, context)
    context.note_unused("part", fields)
    return result


def _media(name: str, fields: dict[str, Any], context: ParseContext) -> AnyMedia | MediaPlaceholder:
    """Removes from `fields` those that it reads."""
    kind, is_native = _KINDS[name], "path" in fields
    for key in (name, f"{kind}_url", "source"):
        if isinstance(inner := fields.get(key), dict) and "bytes" not in inner:
            del fields[key]
            fields.update({k: v for k, v in inner.items() if v is not None and k != "type"})
    key = next((k for k in ("path", name, kind, f"{kind}_url", "url", "frames") if k in fields), "")
    if key:
        value = fields.pop(key)
    elif "data" in fields or "base64" in fields:
        value = {"bytes": fields.pop("data", None) or fields.pop("base64", None)}
        fields.pop("format", None), fields.pop("media_type", None)
    elif "file_id" in fields:
        raise bad_record(
            "a part names an uploaded file by 'file_id'; give its path or data instead"
        )
    else:
        return MediaPlaceholder(kind)

    media: AnyMedia
    if kind == "video":
        media = video_of(value, context)
        if media.frames:
            for frame, written in zip(media.frames, value, strict=True):
                if isinstance(written, dict):
                    _set_range(frame, dict(written))
        # Beside a video file, Qwen's `fps` is a rate to sample at, not that of the frames.
        keys = ["processed_fps", "sample_fps"] + ["fps"] * bool(is_native or media.frames)
        if (rate := next((fields.pop(k) for k in keys if k in fields), None)) is not None:
            if not (is_number(rate) and rate > 0):
                raise bad_record(f"a frame rate must be a number above 0, not {brief(rate)}")
            media.fps = float(rate)
    else:
        media = context.media(MEDIA_TYPES[kind], value)
    _set_range(media, fields)
    if isinstance(media, Video | Audio):
        start, end = fields.pop(f"{kind}_start", None), fields.pop(f"{kind}_end", None)
        if "clip" in fields or start or end is not None:
            media.clip = clip_of(fields.pop("clip", [start or 0, end]))
    if fields.get("purpose") in get_args(Purpose):
        media.purpose = fields.pop("purpose")
    if isinstance(fields.get("written"), str):
        media.written = fields.pop("written")
    return media


def _set_range(media: Media, fields: dict[str, Any]) -> None:
    # Without a size it could be seconds, unless it points into a Kaldi archive.
    in_bytes = "size" in fields or media.path.endswith(".ark")
    if type(offset := fields.get("offset")) is not int or not in_bytes:
        return
    media.offset, media.size = fields.pop("offset"), fields.pop("size", None)
    media.digest = text_of(fields.pop("digest", ""), "a digest") or None
    sized = media.size is None or (type(media.size) is int and 0 < media.size < 1 << 62)
    if not (sized and 0 <= offset < 1 << 62):
        raise bad_record("a part's 'offset' and 'size' must be numbers of bytes; correct them")


def _unreadable(part: Any) -> BadSample:
    return bad_record(
        f"cannot read the part {brief(part)}; write {{'type': 'text', 'text': ...}} or "
        "{'type': 'image', 'path': ...}, and likewise for video and audio"
    )


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = structured(value)
    if tools in ("", []):
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise bad_record(f"'tools' must be a list of definitions, or its JSON, not {brief(value)}")
    return json_value(tools)  # type: ignore[no-any-return]


def read_calls(value: Any) -> list[dict[str, Any]]:
    """From OpenAI's `tool_calls` or `function_call`, or the text of a ShareGPT `function_call`."""
    calls = structured(value.strip() if isinstance(value, str) else value)
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        # OpenAI gives the arguments as JSON text, which a template would quote once more.
        arguments = structured(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, dict):
            named = {"name": function["name"], "arguments": json_value(arguments)}
            call_id = {"id": json_value(call["id"])} if call.get("id") is not None else {}
            return {**call_id, "type": "function", "function": named}
    raise bad_record(
        f"cannot read the tool call {brief(call)}; give it a 'name', and 'arguments' as an object "
        "or its JSON"
    )
