"""Dialects of preference pairs: two sides, or a conversation with a rejected alternative."""

import re
import string
from copy import copy
from itertools import takewhile
from typing import Any

from mmprep.ingest.dialects.chats import (
    add_record_fields,
    entry,
    prompt_of,
    turn_list,
    turns_or_text,
)
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.media import listed_media
from mmprep.ingest.dialects.turns import as_context, draft_turns, last_prompt, read_drafts
from mmprep.ingest.fields import MEDIA_FIELDS
from mmprep.ingest.values import Fields, bad_record, is_turns, structured
from mmprep.sample import Media, Sample, Text, Turn

REJECTED_MEDIA = ("rejected_images", "rejected_videos", "rejected_audios")
_TAG = re.compile(r"<\w+>|\s+")


def read_preference(fields: Fields, sample: Sample, context: ParseContext) -> None:
    if "input" in fields:
        fields = _with_request(fields, context)
    listed = listed_media(fields, context)
    given = turn_list(fields["messages"], context) if "messages" in fields else []
    if not given and fields.keys() & {"instruction", "input"}:
        given = prompt_of(fields)
    role, prompt = "assistant" if given else "document", draft_turns(given, context)
    chosen = draft_turns(_side(fields["chosen"], role), context)
    rejected = draft_turns(_side(fields["rejected"], role), context)
    # Each side may be a whole conversation. A prompt beside those only repeats their start.
    shared = _shared(chosen, rejected)
    if not prompt or (
        shared and _bare_text(prompt[0]) in filter(None, map(_bare_text, chosen[:shared]))
    ):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif len(prompt) > 1 and prompt[-1:] == chosen:
        prompt = prompt[:-1]
    elif prompt[-1].role == "assistant" and isinstance(fields["chosen"], str):
        raise bad_record(
            "the prompt ends in an answer that is not the chosen one; remove that turn"
        )
    elif shared and "messages" not in fields and chosen[0].role != "assistant":
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        context.notes.add("prompt beside two whole conversations, unused")
    sample.messages = read_drafts([*prompt, *chosen, *rejected], listed, context)
    add_record_fields(listed, fields, sample, context)
    turns, fork = sample.messages, -len(chosen) - len(rejected)
    sample.messages = turns[:fork]
    sample.chosen, sample.rejected = turns[fork : -len(rejected)], turns[-len(rejected) :]
    if sample.rejected[0].role == "document" and isinstance(fields["rejected"], str):
        if media := [part for part in turns[fork].content if isinstance(part, Media)]:
            sample.rejected[0].content[:0] = media  # Two captions of one picture.
        elif not sample.messages:
            _split_off_prompt(sample, sample.chosen[0], sample.rejected[0])


def _side(value: Any, role: str) -> list[Any]:
    """Unlike a plain answer, a side may well be the JSON of a whole dialogue."""
    if type(value) is str and not value.startswith("[{"):
        return [entry(role, value)]
    turns = turns_or_text(value, "document")
    is_text = not is_turns(value) and turns == [entry("document", turns[0].get("content"))]
    return [entry(role, turns[0]["content"])] if is_text else turns


def _with_request(fields: Fields, context: ParseContext) -> Fields:
    """OpenAI's `input` is a request, with its own messages and tools."""
    request = structured(fields["input"])
    if not (isinstance(request, dict) and request.get("messages")):
        return fields
    context.note_unused("input", request, ("messages", "tools"))
    others = {key: value for key, value in fields.items() if key != "input"}
    return others | {key: request[key] for key in ("messages", "tools") if request.get(key)}


def _shared(chosen: list[Any], rejected: list[Any]) -> int:
    """How many turns begin both sides. Each side keeps at least one."""
    shared = 0
    while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
        shared += 1
    return shared


def _bare_text(draft: Turn) -> str:
    """A turn's text without tags or spaces, whatever the turn's form."""
    parts: list[Any] = draft.content if isinstance(draft.content, list) else [draft.content]
    texts = (p.get("text") or p.get("value") if isinstance(p, dict) else p for p in parts)
    return _TAG.sub("", "".join(text for text in texts if isinstance(text, str)))


def _split_off_prompt(sample: Sample, chosen: Turn, rejected: Turn) -> None:
    """What two texts have in common at their start is their prompt, and no target."""
    match chosen.content, rejected.content:
        case [Text(first)], [Text(second)] if prompt := common_prompt(first, second):
            sample.messages = [Turn("document", [Text(prompt)])]
            chosen.content = [Text(first[len(prompt) :])]
            rejected.content = [Text(second[len(prompt) :])]


def common_prompt(first: str, second: str) -> str:
    """It ends before the word in which they part, and leaves each of them an ending.

    >>> [common_prompt("It is blue.", other) for other in ("It is black.", "It is", "No.")]
    ['It is', 'It', '']
    """
    pairs = zip(first.rstrip()[:-1], second.rstrip()[:-1], strict=False)
    start = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if any(text[len(start) : len(start) + 1].isalnum() for text in (first, second)):
        start = start.rstrip(string.ascii_letters + string.digits)
    return start.rstrip()


def read_rejected(fields: Fields, sample: Sample, context: ParseContext) -> None:
    """ms-swift: the record is the chosen side, and its `rejected_` fields make the other of it."""
    other = {key: value for key, value in fields.items() if key not in _replaced(fields)}
    other |= {key.removeprefix("rejected_"): fields[key] for key in REJECTED_MEDIA if key in fields}
    if "messages" in fields:
        good = draft_turns(turn_list(fields["messages"], context), context)
    elif fields.keys() & {"instruction", "input"}:
        good = draft_turns(
            prompt_of(fields) + turns_or_text(fields["output"], "assistant"), context
        )
    else:
        raise bad_record("the two answers have no prompt; name it with --column prompt=KEY")
    bad = good
    if "rejected_messages" in fields:
        bad = draft_turns(turn_list(fields["rejected_messages"], context), context)
        alike = good[: last_prompt(good)] == bad[: last_prompt(bad)]
        if not alike and (fields.keys() - _replaced(fields)).intersection(MEDIA_FIELDS):
            raise bad_record(
                "'rejected_messages' has another prompt, but no media of its own; list that in "
                "'rejected_images', 'rejected_videos' or 'rejected_audios'"
            )
    elif "rejected_response" in fields:
        ending = draft_turns(turns_or_text(fields["rejected_response"], "assistant"), context)
        if any(turn.role == "user" for turn in ending):
            raise bad_record(
                "'rejected_response' has a user's turn; give a whole conversation as "
                "'rejected_messages'"
            )
        bad = [*good[: last_prompt(good)], *ending]
    if good[-1].role != "assistant" or bad[-1].role != "assistant":
        raise bad_record("a side of the pair has no answer after its last prompt; add it")

    sides = []
    for drafts, given in ((good, fields), (bad, other)):
        listed = listed_media(given, context)
        sample.messages = read_drafts(list(map(copy, drafts)), listed, context)
        add_record_fields(listed, given, sample, context)
        sides.append(sample.messages)
    chosen, rejected = sides
    compared = [[_comparable(turn, context) for turn in side] for side in sides]
    if compared[0] == compared[1]:
        raise bad_record(
            "the rejected side equals the chosen one; correct it, or remove the record"
        )
    shared = _shared(*compared)
    sample.messages = chosen[:shared]
    sample.chosen, sample.rejected = chosen[shared:], rejected[shared:]
    for side in (sample.chosen, sample.rejected):  # Sides that differ in their media part early.
        as_context(side[: max((n for n, t in enumerate(side) if t.role == "user"), default=0)])


def _replaced(fields: Fields) -> set[str]:
    """The media fields that the rejected side does not take over."""
    kinds = {key.removeprefix("rejected_") for key in REJECTED_MEDIA if key in fields}
    kinds |= {"channels"} if "audios" in kinds else set()
    return kinds | {kind.removesuffix("s") for kind in kinds}


def _comparable(turn: Turn, context: ParseContext) -> object:
    """Embedded media has no path yet by which it would differ."""
    media = [context.identity(part) for part in turn.content if isinstance(part, Media)]
    return turn, media
