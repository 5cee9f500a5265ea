"""The content blocks of Anthropic, Bedrock, Gemini and LLaMA-Factory, rewritten as typed parts.

Besides text and media, three types come out, which belong to a turn and not to its content:
`reasoning` with a `text`, `tool_call` with a `call`, and `tool_result` with a `content`.
"""

import json
from collections.abc import Callable
from typing import Any

from mmprep.ingest.values import as_number, bad_record, brief, json_value, kind_of
from mmprep.query.lookup import plain_key

ContentBlock = dict[str, Any]

OF_THE_TURN = ("reasoning", "tool_call", "tool_result")


def present(fields: dict[str, Any]) -> ContentBlock:
    """With plain keys. In Parquet, each object has the keys of all the others too, as nulls."""
    return {plain_key(key): value for key, value in fields.items() if value is not None}


def plain_block(block: Any) -> Any:
    """Anything that is no object is left for the reader of parts."""
    if not isinstance(block, dict):
        return block
    fields = present(block)
    if isinstance(name := fields.get("type"), str):
        fields["type"] = name = plain_key(name)
        return BY_TYPE[name](fields) if name in BY_TYPE else fields
    for key in fields:
        if (read := _BY_KEY.get(key.replace("_", ""))) and isinstance(fields[key], dict):
            return read(fields.pop(key), fields)
    if fields.pop("thought", None):
        return _reasoning(fields)
    for kind in ("image", "video", "audio"):
        if isinstance(inner := fields.get(kind), dict) and inner.get("source"):
            del fields[kind]
            return {"type": kind, kind: _bedrock_source(inner["source"]), **fields}
    return fields


def _take(fields: ContentBlock, *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _reasoning(fields: ContentBlock) -> ContentBlock:
    text = _take(fields, "thinking", "reasoning", "text", "value")
    return {**fields, "type": "reasoning", "text": text}


def _tool_use(fields: ContentBlock) -> ContentBlock:
    call = {key: fields.pop(key) for key in ("id", "name", "input") if key in fields}
    return {**fields, "type": "tool_call", "call": call}


def _tool_call(fields: ContentBlock) -> ContentBlock:
    call = _take(fields, "value", "tool_call", "text")
    return (
        {**fields, "type": "tool_call", "call": call}
        if call
        else {"type": "tool_call", "call": fields}
    )


def _tool_result(fields: ContentBlock) -> ContentBlock:
    call = _take(fields, "tool_use_id")
    return {**fields, "tool_call_id": call, "content": fields.get("content") or ""}


def _document(fields: ContentBlock, *_: ContentBlock) -> ContentBlock:
    raise bad_record(
        f"a part is a document or another file, {brief(fields)}, and a model is shown only text, "
        "images, videos and sounds; write each page as {'type': 'image', 'path': ..., 'page': N}"
    )


def _hidden(_: ContentBlock) -> ContentBlock:
    raise bad_record("the answer's reasoning is encrypted, so it cannot be trained; remove it")


BY_TYPE: dict[str, Callable[[ContentBlock], ContentBlock]] = {
    "thinking": _reasoning,
    "reasoning": _reasoning,
    "redacted_thinking": _hidden,
    "tool_use": _tool_use,
    "tool_call": _tool_call,
    "tool_result": _tool_result,
    "document": _document,
    "file": _document,
    "input_file": _document,
}


def _camel(fields: Any) -> ContentBlock:
    """Gemini takes both `fileUri` and `file_uri`."""
    items = present(fields).items() if isinstance(fields, dict) else ()
    return {key.replace("_", ""): value for key, value in items}


def _gemini_media(given: ContentBlock, rest: ContentBlock) -> ContentBlock:
    inner = _camel(given)
    kind = str(inner.get("mimetype", "")).partition("/")[0].lower()
    kind = kind or kind_of(str(inner.get("fileuri", ""))) or ""
    if kind not in ("image", "video", "audio"):
        return _document({key: value for key, value in inner.items() if key != "data"})
    part = {"type": kind, kind: inner.get("fileuri") or {"bytes": inner.get("data")}}
    edges = {"startoffset": "start", "endoffset": "end"}
    for key, value in _camel(_take(rest, "videometadata", "video_metadata")).items():
        if key in edges and isinstance(value, dict):  # A protocol buffer's Duration.
            whole, nanos = (as_number(value.get(unit) or 0) for unit in ("seconds", "nanos"))
            value = value if whole is None or nanos is None else whole + nanos / 1e9
        part[edges.get(key, key)] = value
    return part | rest


def _bedrock_source(source: Any) -> Any:
    inner = _camel(source)
    return _camel(inner["s3location"]).get("uri") if "s3location" in inner else source


def _as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(json_value(data), ensure_ascii=False)


def _gemini_result(given: ContentBlock, rest: ContentBlock) -> ContentBlock:
    inner = present(given)
    content, call = _as_text(inner.pop("response", {})), inner.pop("id", None)
    return {**rest, **inner, "type": "tool_result", "content": content, "tool_call_id": call}


def _bedrock_result(given: ContentBlock, rest: ContentBlock) -> ContentBlock:
    inner = present(given)
    if isinstance(blocks := inner.get("content"), list):
        inner["content"] = [
            {"text": _as_text(b["json"])}
            if isinstance(b, dict) and b.get("json") is not None
            else b
            for b in blocks
        ]
    call, content = inner.pop("tooluseid", None), inner.pop("content", None) or ""
    return {**rest, **inner, "type": "tool_result", "tool_call_id": call, "parts": content}


def _bedrock_reasoning(given: ContentBlock, rest: ContentBlock) -> ContentBlock:
    if (text := _camel(_camel(given).get("reasoningtext")).get("text")) is None:
        return _hidden(given)
    return {**rest, "type": "reasoning", "text": text}


def _call(given: ContentBlock, rest: ContentBlock) -> ContentBlock:
    return {**rest, "type": "tool_call", "call": given}


_BY_KEY: dict[str, Callable[[ContentBlock, ContentBlock], ContentBlock]] = {
    "filedata": _gemini_media,
    "inlinedata": _gemini_media,
    "functioncall": _call,
    "functionresponse": _gemini_result,
    "tooluse": _call,
    "toolresult": _bedrock_result,
    "reasoningcontent": _bedrock_reasoning,
    "document": _document,
}
"""Gemini's and Bedrock's blocks have no type, but one key that says what they are."""
