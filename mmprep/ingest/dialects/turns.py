"""A conversation's turns: who speaks, what is trained, and which entries make one turn.

A turn has `role` and `content`, `from` and `value`, or `role` and `parts`. It is first drafted,
with its content still as it is written, so that two conversations can be compared.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from mmprep.errors import BadSample
from mmprep.ingest.dialects.blocks import OF_THE_TURN, plain_block, present
from mmprep.ingest.dialects.context import ParseContext
from mmprep.ingest.dialects.media import ListedMedia, split_placeholders
from mmprep.ingest.dialects.parts import are_plain, is_kind, is_part, read_parts, spelt_parts
from mmprep.ingest.dialects.selection import SELECTING_KEYS
from mmprep.ingest.dialects.tools import read_calls
from mmprep.ingest.values import as_number, bad_record, brief, json_value, text_of, truth
from mmprep.query.lookup import plain_key
from mmprep.sample import MAX_LOSS_WEIGHT, Role, Text, Turn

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
_CLOSERS = ("]", "}")
"""A text that ends in one may be the JSON of its parts."""
_CONTENT = ("content", "value", "text", "parts")
_SWIFT_SWITCHES = frozenset(["loss", "loss_scale"])
_SWITCHES = _SWIFT_SWITCHES.union(
    ["train", "training", "trainable", "weight", "loss_weight"],
    ["loss_mask", "step_loss_mask", "masked"],
)
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
"""The switches that may also be other numbers than 0 and 1."""
_REASONING = ("reasoning_content", "thinking", "reasoning")
_VERDICTS = ("desirable", "kto_tag", "label")
_OPTIONAL = _SWITCHES | {*_REASONING, *_VERDICTS, "type", "channel"}
_USUAL = {"recipient": "all", "type": "message"}


def read_turns(turns: Sequence[Any], listed: ListedMedia, context: ParseContext) -> list[Turn]:
    """Their content may still hold slots."""
    result, known = [], len(context.references)
    for turn in turns:  # Most datasets have only plain texts, for which drafts cost a tenth.
        try:
            role = _ROLES[turn.get("from") or turn["role"]]
            text = turn.get("value") or turn["content"]
        except (KeyError, TypeError, AttributeError):
            break
        if type(text) is not str or len(turn) != 2 or text.endswith(_CLOSERS):
            break
        placed = role in _PROMPTS and "<" in text
        result.append(
            Turn(role, split_placeholders(text, listed, context) if placed else [Text(text)])
        )
    else:
        return result
    del context.references[known:]
    return read_drafts(draft_turns(turns, context), listed, context)


def read_drafts(drafts: list[Turn], listed: ListedMedia, context: ParseContext) -> list[Turn]:
    """Replaces the content of each by its parts."""
    for turn in drafts:
        content: Any = turn.content
        if type(content) is not str:
            turn.content = read_parts(content, turn.role in _PROMPTS, listed, context)
        elif "<" in content and turn.role in _PROMPTS:
            turn.content = split_placeholders(content, listed, context)
        else:
            turn.content = [Text(content)]
    return drafts


def draft_turns(turns: Sequence[Any], context: ParseContext) -> list[Turn]:
    """The `content` of a draft is a text, or a list of parts as `plain_block` gives them."""
    drafts = []
    for turn in turns:
        try:  # The usual turn: a known speaker, a text or plain parts, and nothing else.
            role = _ROLES[turn.get("from") or turn["role"]]
            content = turn.get("value") or turn["content"]
        except (KeyError, TypeError, AttributeError):
            break
        if len(turn) != 2:
            break
        if type(content) is str:
            if content.endswith(_CLOSERS) and "type" in content:
                break
        elif not are_plain(content):
            break
        drafts.append(Turn(role, content))
    else:
        return drafts
    return _draft_entries(turns, context)


def _draft_entries(turns: Sequence[Any], context: ParseContext) -> list[Turn]:
    entries = [_fields(turn, context) for turn in turns]
    names = [_speaker(fields) for fields in entries]
    drafts: list[Turn] = []
    was_call = was_typed = was_swift = False
    for fields, name, role in zip(entries, names, _roles(names, context), strict=True):
        is_call, is_typed = name in _CALLS, is_kind(fields.get("type"))
        is_swift = not _SWIFT_SWITCHES.isdisjoint(fields)
        # As in ms-swift, the first of several calls says whether they are trained.
        inherited = _weight_of(drafts[-1]) if is_call and was_call else 1.0
        first, *others = _drafts(fields, role, is_call, inherited, context)
        follows = bool(drafts) and drafts[-1].role == first.role != "tool"
        if follows and is_call:
            _join(drafts[-1], first, "")
        elif follows and is_typed and was_typed:  # NeMo gives each part an entry of its own.
            _join(drafts[-1], first, " ")
        elif (
            follows
            and role == "assistant"
            and (is_swift or was_swift)
            and not drafts[-1].tool_calls
        ):
            _join(drafts[-1], first, "")
        else:
            drafts.append(first)
        drafts += others
        was_call, was_typed, was_swift = is_call, is_typed, is_swift
    return drafts


def _join(turn: Turn, more: Turn, space: str) -> None:
    if (turn.train, turn.weight, turn.desirable) != (more.train, more.weight, more.desirable):
        raise _partly_trained()
    before: Any = turn.content
    after: Any = more.content
    if isinstance(before, str) and isinstance(after, str):
        content: Any = before + space + after
    elif before and after:
        content = [*_as_parts(before), *_as_parts(after)]
        if isinstance(content[seam := len(_as_parts(before)) - 1], str) and isinstance(after, str):
            content[seam:] = [content[seam] + space + after]
    else:
        content = before or after
    turn.content = content
    turn.tool_calls = [*(turn.tool_calls or ()), *(more.tool_calls or ())] or None
    thoughts = filter(None, (turn.reasoning_content, more.reasoning_content))
    turn.reasoning_content = "".join(thoughts) or None


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _fields(turn: Any, context: ParseContext) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise bad_record(f"a turn must be an object with a role and content, not {brief(turn)}")
    fields = present(turn)
    context.drop_ignored(fields, _OPTIONAL)
    return fields


def _speaker(fields: dict[str, Any]) -> str:
    name = fields.pop("role", None) or fields.pop("from", None)
    if not name and "parts" in fields:
        return "user"  # Gemini's default.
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


def _drafts(
    fields: dict[str, Any], role: Role, is_call: bool, weight: float, context: ParseContext
) -> list[Turn]:
    """One entry's turn, after those of any results of tools among its blocks."""
    key = next(filter(fields.get, _CONTENT), None) or next((k for k in _CONTENT if k in fields), "")
    content = fields.pop(key, None)
    turn, results = Turn(role, []), list[Turn]()
    _weigh(turn, weight)
    if not (fields or is_call) and type(content) is str and not spelt_parts(content):
        turn.content = content  # type: ignore[assignment]
        return [turn]

    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if is_call:
        calls, content = calls or content, content if calls else None
    turn.tool_calls = read_calls(calls) if calls else []
    switch = _switch(fields)
    if "type" in fields and not is_call:
        content = _typed(content, fields, role)
    if role == "tool" and key != "parts" and not _is_content(content):
        content = json.dumps(json_value(content), ensure_ascii=False)  # A tool's result, as data.
    elif _may_spell_parts(content, role) and (parts := spelt_parts(content)):
        context.notes.add("content that is the JSON text of its parts, parsed")
        content = parts
    blocks = [*_reasoning(fields), *([content] if isinstance(content, dict) else [])]
    blocks += content if isinstance(content, list) else []
    parts, switches = _sort_blocks(blocks, turn, results, context)
    if isinstance(content, str) and (content or not turn.tool_calls):
        turn.content = content  # type: ignore[assignment]
        switches.add(None)
    elif parts:
        turn.content = parts
    elif not isinstance(content, str | list | dict | None) or not (
        turn.tool_calls or turn.reasoning_content or results
    ):
        context.note_unused("turn", fields)  # Such a key may be where its content is.
        raise bad_record(
            f"a {role} turn's 'content' or 'value' must be text or a list of parts, "
            f"not {brief(content)}"
        )
    if turn.tool_calls and role != "assistant":
        raise bad_record(f"a {role} turn has tool calls; only the assistant's may")
    turn.tool_calls = turn.tool_calls or None
    if switch and switch != 1 and any(switches):
        raise bad_record("both a turn and a part of it have a weight; keep only the turn's")
    _set_train(turn, {switch if each is None else each for each in switches or {None}})
    if fields:
        _read_labels(turn, fields, context)
    return [*results, turn] if turn.content or not results else results


def _may_spell_parts(content: Any, role: Role) -> bool:
    """An answer that is one JSON object is what its prompt has asked for."""
    if not isinstance(content, str) or role == "tool":
        return False
    return role != "assistant" or content.startswith("[")


def _typed(content: Any, fields: dict[str, Any], role: Role) -> Any:
    """NeMo's turns have a `type`, and the `value` of a sound is its path."""
    name = plain_key(str(fields["type"]))
    if not is_part({"type": name}):
        return content
    del fields["type"]
    if name == "text" or not isinstance(content, str):
        return content
    if role == "assistant" and is_kind(name):
        raise bad_record(
            f"an answer is the {name} {brief(content)}, and only text can be a target; give its "
            "transcript or description as the answer"
        )
    selecting = {key: fields.pop(key) for key in SELECTING_KEYS & fields.keys()}
    return [{"type": name, "value": content, **selecting}]


def _is_content(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [value]
    return value is None or isinstance(value, str) or all(map(is_part, parts))


def _reasoning(fields: dict[str, Any]) -> list[Any]:
    """As blocks. In axolotl it may be a list of text parts, each with its own switch."""
    key = next(filter(fields.get, _REASONING), None)
    if key is None or isinstance(value := fields.pop(key), bool):
        return []
    for other in _REASONING:  # Some servers give it under two keys.
        if fields.get(other) == value:
            del fields[other]
    items = (item if isinstance(item, dict) else {"text": item} for item in _as_parts(value))
    return [{**item, "type": "reasoning"} for item in items]


def _sort_blocks(
    blocks: list[Any], turn: Turn, results: list[Turn], context: ParseContext
) -> tuple[list[Any], set[float | None]]:
    """Gives `turn` its reasoning and calls. Returns its parts, and the switches of its blocks."""
    parts, switches = list[Any](), set[float | None]()
    called = False
    for block in map(plain_block, blocks):
        name = block.get("type") if isinstance(block, dict) else None
        if isinstance(block, dict) and not _SWITCHES.isdisjoint(block):
            context.drop_ignored(block, _SWITCHES)
            switches.add(_switch(block))
        elif name != "tool_result":
            switches.add(None)
        if (called and name != "tool_call") or (parts and name in ("reasoning", "tool_result")):
            raise bad_record(
                "a turn's blocks are in an order that chat templates cannot write; put results of "
                "tools and reasoning first, and calls last"
            )
        if name not in OF_THE_TURN:
            parts.append(block)
            continue
        del block["type"]
        if name == "tool_result":
            results += _drafts(present(block), "tool", False, 1.0, context)
            continue
        if name == "reasoning":
            text = text_of(block.pop("text"), "reasoning")
            turn.reasoning_content = (turn.reasoning_content or "") + text or None
        else:
            turn.tool_calls = [*(turn.tool_calls or ()), *read_calls(block.pop("call"))]
            called = True
        context.note_unused("part", block)
    return parts, switches


def _switch(fields: dict[str, Any]) -> float | None:
    """The weight that a turn or a part states, 0 if it is not trained. Removes those keys."""
    said = set[float]()
    for key in sorted(_SWITCHES & fields.keys()):
        if (value := fields.pop(key)) == "" or value != value:
            continue
        if (on := truth(value)) is not None:
            said.add(float(on != (key == "masked")))
        elif key in _WEIGHTS:
            said.add(loss_weight(value, f"a turn's {key!r}", key))
        else:
            raise bad_record(
                f"a turn's {key!r} must be true, false, 0 or 1, not {brief(value)}; give a weight "
                f"as 'loss_weight', or add --ignore {key} to train on all answers alike"
            )
    if len(said - {0, 1}) > 1:
        raise bad_record(f"a turn has the weights {sorted(said - {0, 1})}; keep one of them")
    return math.prod(said) if said else None


def loss_weight(value: Any, what: str, key: str) -> float:
    if (weight := as_number(value)) is None or not 0 <= weight <= MAX_LOSS_WEIGHT:
        raise bad_record(
            f"{what} must be a number from 0 to {MAX_LOSS_WEIGHT:,}, not {brief(value)}; correct "
            f"it, or add --ignore {key} to train on all answers alike"
        )
    return weight


def _weight_of(turn: Turn) -> float:
    return turn.train * (turn.weight or 1.0)


def _weigh(turn: Turn, weight: float) -> None:
    turn.train, turn.weight = weight > 0, None if weight in (0, 1) else weight


def _set_train(turn: Turn, switches: set[float | None]) -> None:
    if turn.role not in ("assistant", "document"):
        if any(switches):
            raise bad_record(
                f"a {turn.role} turn is marked as trained, and mmprep trains on the answers or on "
                "all turns; remove the mark, and encode with --targets all if it is meant"
            )
        turn.train = 0 not in switches
    elif len(weights := {_weight_of(turn) if each is None else each for each in switches}) > 1:
        raise _partly_trained()
    else:
        _weigh(turn, weights.pop())


def _partly_trained() -> BadSample:
    return bad_record(
        "a part of one answer is trained more than another, which mmprep cannot do yet; give "
        "them the same 'train', 'loss' or 'weight', or add --ignore with that key to train on all"
    )


def _read_labels(turn: Turn, fields: dict[str, Any], context: ParseContext) -> None:
    for key in ("tool_call_id", "name"):
        if key in fields:
            setattr(turn, key, text_of(fields.pop(key), f"a turn's {key!r}") or None)
    for key in _VERDICTS if turn.role == "assistant" else ():
        if truth(fields.get(key)) is not None:
            judge(turn, fields.pop(key), context)
    if fields.get("channel") in ("analysis", "commentary"):
        raise bad_record(
            f"a turn is in Harmony's channel {fields['channel']!r}, so it is no answer; write it "
            "as the next answer's 'thinking' or 'tool_calls'"
        )
    for key, value in _USUAL.items():
        if fields.get(key) == value:
            del fields[key]
    context.note_unused("turn", fields)
    if fields and context.has_timed_media():
        context.require_harmless("timed turn", fields)


def judge(answer: Turn, tag: Any, context: ParseContext) -> None:
    """KTO's verdict."""
    if (desirable := truth(tag)) is None:
        raise bad_record(f"a 'kto_tag' must be true, false, 0 or 1, not {brief(tag)}; correct it")
    answer.desirable = desirable and answer.desirable is not False
    answer.train = answer.train and desirable
    context.notes.add(f"{'desirable' if desirable else 'undesirable'} answer (KTO)")


def last_prompt(turns: Sequence[Turn]) -> int:
    """How many turns there are up to the last that is not the assistant's."""
    return max((n for n, turn in enumerate(turns, 1) if turn.role != "assistant"), default=0)


def only_last_answer(turns: Sequence[Turn]) -> None:
    as_context(turns[: last_prompt(turns)])


def as_context(turns: Sequence[Turn]) -> None:
    for turn in turns:
        if turn.role == "assistant":
            turn.train = False
