"""Dialects of conversations: lists of turns, and Alpaca's instructions."""

from collections import Counter
from itertools import zip_longest
from typing import Any

from mmprep.ingest.dialects.blocks import present
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.grounding import read_box, read_points
from mmprep.ingest.dialects.media import ListedMedia, fill_slots, listed_media
from mmprep.ingest.dialects.tools import read_tools
from mmprep.ingest.dialects.turns import as_context, draft_turns, read_drafts, read_turns
from mmprep.ingest.values import (
    Fields,
    bad_record,
    brief,
    is_turns,
    structured,
    text_list,
    text_of,
)
from mmprep.sample import Image, Sample, Text, Turn, Video

_EXCHANGES = (
    ("input", "output"),
    ("user", "assistant"),
    ("human", "assistant"),
    ("question", "answer"),
)
"""The keys of a prompt and its answer, in lists that hold both in one item."""


def read_messages(fields: Fields, sample: Sample, context: ParseContext) -> None:
    turns = fields["messages"]
    first = turns[0] if type(turns) is list else None
    if type(first) is not dict or not ("from" in first or "role" in first):
        turns = turn_list(turns, context)
    if len(turns) == 1 and "system" not in fields:
        turns = [_as_pretraining(turns[0])]
    _read_conversation(turns, fields, sample, context)
    messages = sample.messages
    if messages[-1].role == "user" and any(t.role == "assistant" and t.train for t in messages):
        context.notes.add("conversation that ends in a prompt, with its earlier answers as targets")
    if messages[0].role != "user" and any(key.lower() == "from" for key in turns[0]):
        # ShareGPT was cut into records at arbitrary turns, and its readers drop such leftovers.
        start = next((i for i, turn in enumerate(messages) if turn.role == "user"), 0)
        if any(turn.role == "assistant" for turn in messages[:start]):
            messages[:start] = [turn for turn in messages[:start] if turn.role != "assistant"]
            context.notes.add("answer before the first prompt, dropped")


def _as_pretraining(turn: Any) -> Any:
    """ms-swift writes a plain text as an answer to nothing."""
    match turn:
        case {"role": "assistant", "content": str(), **others} if not any(others.values()):
            return {**turn, "role": "document"}
    return turn


def read_alpaca(fields: Fields, sample: Sample, context: ParseContext) -> None:
    if "answers" in fields:
        best, *others = _answers(fields["answers"])
        answer = [entry("assistant", [{"text": best, "alternatives": others}])]
    else:
        answer = turns_or_text(fields["output"], "assistant")
    history, prompt = _history(fields), _question(fields)
    if len(prompt) == 1:
        _read_conversation([*history, *prompt, *answer], fields, sample, context)
        return
    # Answers within a prompt are context, as in TRL. Those of a history are targets.
    listed = listed_media(fields, context)
    before, asked, said = (draft_turns(turns, context) for turns in (history, prompt, answer))
    as_context(asked)
    sample.messages = read_drafts([*before, *asked, *said], listed, context)
    add_record_fields(listed, fields, sample, context)


def _answers(value: Any) -> list[str]:
    """Of DocVQA's and TextVQA's accepted answers, the one that most people gave comes first."""
    items = value if isinstance(value := text_list(value), list) else [value]
    if not items or not all(isinstance(item, str) and item for item in items):
        raise bad_record(
            f"the answers must be texts that are all right, not {brief(value)}; name the one to "
            "train on, as in --column answer=answers.0.text, or write it with --assistant"
        )
    return [text for text, _ in Counter(items).most_common()]


def entry(role: str, content: Any) -> dict[str, Any]:
    """A turn as a record would write it."""
    return {"role": role, "content": content}


def turn_list(value: Any, context: ParseContext) -> list[Any]:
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
            system = [entry("system", item["system"])] if item.get("system") else []
            return [*system, entry("user", item[keys[0]]), entry("assistant", item[keys[1]])]
    return [item]


def turns_or_text(value: Any, role: str) -> list[Any]:
    if type(value) is str and (not value.startswith("[{") or not _spells_turns(value, role)):
        return [entry(role, value)]
    if is_turns(value := structured(value)):
        return value if isinstance(value, list) else [value]
    return [entry(role, text_of(value, "a prompt or an answer"))]


def _spells_turns(text: str, role: str) -> bool:
    """Whether it is their JSON. A whole dialogue in an answer may be what the prompt asks for."""
    turns = structured(text)
    if not (is_turns(turns) and all(turn.keys() & {"content", "value"} for turn in turns)):
        return False
    return role != "assistant" or (turns[0].get("role") or turns[0].get("from")) in (role, "gpt")


def prompt_of(fields: Fields) -> list[Any]:
    return [*_history(fields), *_question(fields)]


def _history(fields: Fields) -> list[Any]:
    if "history" not in fields:
        return []
    turns, history = [], structured(fields["history"])
    for exchange in history if isinstance(history, list) else [history]:
        if isinstance(exchange, dict):
            turns.append(exchange)
        elif isinstance(exchange, list) and len(exchange) == 2:
            turns += [entry("user", exchange[0]), entry("assistant", exchange[1])]
        else:
            raise bad_record(f"'history' must list [prompt, answer] pairs, not {brief(exchange)}")
    return turns


def _question(fields: Fields) -> list[Any]:
    if "input" in fields and "instruction" in fields:
        return [entry("user", question_of(fields))]
    return turns_or_text(fields.get("instruction", fields.get("input")), "user")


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
    # A template's values are only ever text.
    fill_slots(messages, listed, context.placeholders and "record" not in fields)
    if _RARE.isdisjoint(fields):
        return
    if "system" in fields:
        first = _system(fields["system"], context)
        if (messages[0].role, messages[0].content) != (first.role, first.content):
            messages.insert(0, first)
    sample.tools = read_tools(fields.get("tools", ""))
    for key, read in (("box", read_box), ("point", read_points)):
        if key in fields:
            shown = [t for t in messages if any(isinstance(p, Image | Video) for p in t.content)]
            if not shown:
                raise bad_record(f"there is a {key!r} but no image; add one, or --ignore {key}")
            declared = bool(context.box_units or context.box_layout)
            shown[0].content.append(read(fields[key], context, check=declared))


_RARE = frozenset(("system", "tools", "box", "point"))


def _system(value: Any, context: ParseContext) -> Turn:
    """From a text, Anthropic's and Bedrock's list of blocks, or Gemini's turn."""
    if isinstance(value, str) and value.startswith(("[{", "{")):
        value = held if _is_prompt(held := structured(value)) else value  # A table's cell.
    if not isinstance(value, list | dict):
        return Turn("system", [Text(text_of(value, "'system'"))])
    is_turn = isinstance(value, dict) and ("parts" in value or "content" in value)
    turn = {**value, "role": "system"} if is_turn else entry("system", value)  # type: ignore[dict-item]
    fill_slots(turns := read_turns([turn], {}, context), {})  # The listed media has been placed.
    return turns[-1]


def _is_prompt(value: Any) -> bool:
    """Other JSON, such as the schema of an answer, is the system prompt's text."""
    if isinstance(value, dict) and value.get("role") == "system" and "content" in value:
        return True
    blocks = value.get("parts") if isinstance(value, dict) else value
    return isinstance(blocks, list) and all(
        isinstance(block, dict) and "text" in block and _OF_A_BLOCK.issuperset(present(block))
        for block in blocks
    )


_OF_A_BLOCK = frozenset(["text", "type", "cache_control"])
