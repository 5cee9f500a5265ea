"""Dialects of conversations: lists of turns, Alpaca's instructions, and preference pairs."""

import re
from itertools import zip_longest
from typing import Any

from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.grounding import read_box, read_points
from mmprep.ingest.dialects.media import (
    ListedMedia,
    apply_clip,
    fill_slots,
    listed_media,
)
from mmprep.ingest.dialects.turns import read_tools, read_turns
from mmprep.ingest.values import Fields, bad_record, brief, is_turns, structured, text_of
from mmprep.sample import Image, Media, Sample, Text, Turn, Video

_EXCHANGES = (
    ("input", "output"),
    ("user", "assistant"),
    ("human", "assistant"),
    ("question", "answer"),
)
"""The keys of a prompt and its answer, in lists that hold both in one item."""
_TAG = re.compile(r"<\w+>|\s+")


def read_messages(fields: Fields, sample: Sample, context: ParseContext) -> None:
    turns = fields["messages"]
    first = turns[0] if type(turns) is list else None
    if type(first) is not dict or not ("from" in first or "role" in first):
        turns = _turn_list(turns, context)
    _read_conversation(turns, fields, sample, context)
    messages = sample.messages
    if messages[0].role != "user" and any(key.lower() == "from" for key in turns[0]):
        # ShareGPT was cut into records at arbitrary turns, and its readers drop such leftovers.
        start = next((i for i, turn in enumerate(messages) if turn.role == "user"), 0)
        if any(turn.role == "assistant" for turn in messages[:start]):
            messages[:start] = [turn for turn in messages[:start] if turn.role != "assistant"]
            context.notes.add("answer before the first prompt, dropped")


def read_alpaca(fields: Fields, sample: Sample, context: ParseContext) -> None:
    answer = _turns_or_text(fields["output"], "assistant")
    _read_conversation([*_prompt(fields), *answer], fields, sample, context)


def read_preference(fields: Fields, sample: Sample, context: ParseContext) -> None:
    prompt = _turn_list(fields["messages"], context) if "messages" in fields else []
    if not prompt and fields.keys() & {"instruction", "input"}:
        prompt = _prompt(fields)
    role = "assistant" if prompt else "document"
    chosen, rejected = (_turns_or_text(fields[key], role) for key in ("chosen", "rejected"))
    # Each side may be a whole conversation. A prompt beside those only repeats their start.
    shared = 0
    while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
        shared += 1
    if not prompt or _bare_text(prompt[0]) in filter(None, map(_bare_text, chosen[:shared])):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif len(prompt) > 1 and prompt[-1] == _turn("assistant", fields["chosen"]):
        prompt = prompt[:-1]
    elif shared and "messages" not in fields:
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        context.notes.add("prompt beside two whole conversations, unused")
    _read_conversation([*prompt, *chosen, *rejected], fields, sample, context)
    turns, fork = sample.messages, -len(chosen) - len(rejected)
    sample.messages = turns[:fork]
    sample.chosen, sample.rejected = turns[fork : -len(rejected)], turns[-len(rejected) :]
    if role == "document" and isinstance(fields["rejected"], str):  # Two captions of one picture.
        sample.rejected[0].content[:0] = [p for p in turns[fork].content if isinstance(p, Media)]


def _bare_text(turn: Any) -> str:
    """A turn's text without tags or spaces, whatever the turn's form."""
    content = turn.get("content") or turn.get("value") if isinstance(turn, dict) else turn
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return _TAG.sub("", "".join(text for text in texts if isinstance(text, str)))


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _turn_list(value: Any, context: ParseContext) -> list[Any]:
    turns = structured(value)
    if isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values()):
        # Older versions of `datasets` save a list of objects as an object of lists.
        turns = [dict(zip(turns, row, strict=True)) for row in zip_longest(*turns.values())]
    if not isinstance(turns, list) or not turns:
        raise bad_record(
            f"the conversation must be a list of turns, each with a role and its content, "
            f"not {brief(value)}"
        )
    return [turn for item in turns for turn in _exchange(item, context)]


def _exchange(item: Any, context: ParseContext) -> list[Any]:
    for keys in _EXCHANGES if isinstance(item, dict) and not is_turns(item) else ():
        if item.keys() >= set(keys):
            context.note_unused("turn", item, ("system", *keys))
            system = [_turn("system", item["system"])] if item.get("system") else []
            return [*system, _turn("user", item[keys[0]]), _turn("assistant", item[keys[1]])]
    return [item]


def _turns_or_text(value: Any, role: str) -> list[Any]:
    if is_turns(value):
        return value if isinstance(value, list) else [value]
    return [_turn(role, text_of(value, "a prompt or an answer"))]


def _prompt(fields: Fields) -> list[Any]:
    turns = []
    history = structured(fields.get("history") or [])
    for exchange in history if isinstance(history, list) else [history]:
        if isinstance(exchange, dict):
            turns.append(exchange)
        elif isinstance(exchange, list) and len(exchange) == 2:
            turns += [_turn("user", exchange[0]), _turn("assistant", exchange[1])]
        else:
            raise bad_record(f"'history' must list [prompt, answer] pairs, not {brief(exchange)}")
    if "input" not in fields and "instruction" in fields:
        return turns + _turns_or_text(fields["instruction"], "user")
    return [*turns, _turn("user", question_of(fields))]


def question_of(fields: Fields) -> str:
    texts = [text_of(fields.get(key, ""), f"the {key}") for key in ("instruction", "input")]
    return "\n".join(filter(None, texts))


def _read_conversation(
    turns: list[Any], fields: Fields, sample: Sample, context: ParseContext
) -> None:
    listed = listed_media(fields, context)
    sample.messages = read_turns(turns, listed, context)
    add_record_fields(listed, fields, sample, context)


def add_record_fields(
    listed: ListedMedia, fields: Fields, sample: Sample, context: ParseContext
) -> None:
    """Add to the sample's turns what the record holds beside them."""
    messages = sample.messages
    fill_slots(messages, listed)
    if _RARE.isdisjoint(fields):
        return
    if system := text_of(fields.get("system", ""), "'system'"):
        first = Turn("system", [Text(system)])
        if messages[0] != first:
            messages.insert(0, first)
    sample.tools = read_tools(fields.get("tools", ""))
    if "clip" in fields:
        apply_clip(fields["clip"], list(sample.media()))
    for key, read in (("box", read_box), ("point", read_points)):
        if key in fields:
            shown = [t for t in messages if any(isinstance(p, Image | Video) for p in t.content)]
            if not shown:
                raise bad_record(f"there is a {key!r} but no image; add one, or --column {key}=")
            declared = bool(context.box_units or context.box_layout)
            shown[0].content.append(read(fields[key], context, check=declared))


_RARE = frozenset(("system", "tools", "clip", "box", "point"))
