"""Where turns, answers and end markers lie in a rendering."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from mmprep.chat.segments import EXCHANGE, Segment, Template, text_of
from mmprep.chat.template import ChatTemplate
from mmprep.chat.tokenizer import CharRange
from mmprep.errors import BadSample
from mmprep.sample import Text, Turn


@dataclass(frozen=True)
class Closing:
    """What a template writes after an answer, such as `<|im_end|>` and a newline."""

    marker: str
    trailer: str = ""


@dataclass(frozen=True)
class Framing:
    """What stands around an answer."""

    closings: tuple[Closing, ...]
    header: str = ""
    """Whatever a template writes between this and the end marker is the model's to say."""
    prompt: str = ""
    """The header with which the model is asked to answer, which can be shorter or longer."""
    call_closing: Closing | None = None
    """Ends an answer that calls a tool, if none of `closings` does."""
    resumption: str = ""
    """In such a template, what ends the tool's result, after which the model goes on."""


@dataclass(frozen=True)
class TurnRanges:
    """In characters."""

    turn: Turn
    content: CharRange
    end_marker: CharRange
    end: int


def find_framing(template: ChatTemplate, controls: Collection[str]) -> Framing:
    """Learn it from a trial conversation. Some templates end the last answer differently."""
    turns = EXCHANGE * 2
    segments = template.render(turns, None, set())
    after = {segment.turn: following.text for segment, following in pairwise(segments)}
    closings = _closings(after[1], after[3], controls)
    question = turn_ranges(text_of(segments), segments, turns, Framing(closings))[0]
    header, prompt = after[0][question.end - question.content[1] :], ""
    with suppress(BadSample):
        unanswered, asking = template.plain(turns[:1]), template.plain(turns[:1], prompt=True)
        prompt = asking[len(unanswered) :] if asking.startswith(unanswered) else ""
    framing = Framing(closings, header, prompt)
    with suppress(BadSample):
        return _with_calls(framing, template, controls)
    return framing


def _with_calls(framing: Framing, template: ChatTemplate, controls: Collection[str]) -> Framing:
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    turns = [EXCHANGE[0], Turn("assistant", [], tool_calls=[call])]
    ending = template.render(turns, None, set())[-1].text.rstrip()
    markers = [control for control in controls if ending.endswith(control)]
    if not markers or any(closing.marker in ending for closing in framing.closings):
        return framing
    result = Turn("tool", [Text("\0")], tool_call_id="1")
    resumption = template.plain([*turns, result], prompt=True).rpartition("\0")[2]
    return replace(framing, call_closing=Closing(max(markers, key=len)), resumption=resumption)


def turn_markers(template: Template, added: Collection[str]) -> set[str]:
    """Those `added` tokens that open or close turns. Some tokenizers do not call them special."""
    exchanges, written = EXCHANGE * 2, ""
    for turns in (exchanges, [Turn("system", [Text("c")]), *exchanges]):
        with suppress(BadSample):
            written += text_of(template.render(turns, None, set()))
    # Some templates open every answer with empty reasoning, whose tags datasets write as text.
    return {t for t in added if t[0] in "<[" and t in written and "think" not in t.lower()}


def _closings(earlier: str, final: str, controls: Collection[str]) -> tuple[Closing, ...]:
    """From what follows an earlier answer and the last one."""

    def closing(text: str) -> Closing | None:
        found = [(text.find(control), -len(control)) for control in controls if control in text]
        if not found:
            return None
        start, negative_length = min(found)
        return Closing(
            text[start : start - negative_length], _leading_spaces(text[start - negative_length :])
        )

    if last := closing(final):
        return tuple(dict.fromkeys([last, closing(earlier) or Closing(_leading_spaces(earlier))]))
    # A mere space is no end marker: it would become part of the next header's first token.
    return (Closing(final),) if final.strip(" ") else ()


def _leading_spaces(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def segment_ranges(segments: Sequence[Segment]) -> list[CharRange]:
    return list(pairwise(accumulate((len(segment.text) for segment in segments), initial=0)))


def turn_ranges(
    text: str, segments: Sequence[Segment], turns: Sequence[Turn], framing: Framing
) -> list[TurnRanges]:
    """In the order of the rendering. Markers are looked for in the template's own text only."""
    contents: dict[int, CharRange] = {}
    for segment, (start, end) in zip(segments, segment_ranges(segments), strict=True):
        if segment.turn is not None:
            contents[segment.turn] = contents.get(segment.turn, (start, end))[0], end
    _, *limits = *(start for start, _ in contents.values()), len(text)
    result: list[TurnRanges] = []
    for (number, (start, stop)), limit in zip(contents.items(), limits, strict=True):
        turn, marker, end = turns[number], (stop, stop), stop
        closings = framing.closings
        if turn.tool_calls and framing.call_closing:
            closings = (framing.call_closing, *closings)
        found = [(at, c) for c in closings if (at := text.find(c.marker, stop, limit)) >= 0]
        if found:
            at, closing = found[0]
            end = at + len(closing.marker)
            marker = at, end
            if text.startswith(closing.trailer, end, limit):
                end += len(closing.trailer)
        elif stop > limit or (framing.closings and turn.role == "assistant"):
            raise BadSample(
                "template",
                f"the chat template does not close turn {number + 1} ({turn.role}) by itself; "
                "make user and assistant turns alternate",
            )
        if turn.role == "assistant":
            gap = result[-1].end if result else 0, start
            start = _answer_start(text, gap, stop, turn, framing)
            stop = marker[0] if turn.tool_calls else stop
        result.append(TurnRanges(turn, (start, stop), marker, end))
    return result


def _answer_start(text: str, gap: CharRange, stop: int, turn: Turn, framing: Framing) -> int:
    """`gap` lies between the previous turn and this one's own text, which ends at `stop`."""
    asked = len(framing.prompt) > len(framing.header) and framing.prompt
    # The model is given this, such as an open or empty reasoning, and never says it.
    if asked and 0 <= (at := text.find(asked, gap[0], stop)) < gap[1]:
        return at + len(asked)
    has_markup = bool(turn.tool_calls or turn.reasoning_content)
    headers = [framing.header, framing.prompt, framing.header.rstrip(), framing.resumption]
    for header in headers if has_markup else headers[:1]:
        if header.strip() and (at := text.rfind(header, *gap)) >= 0:
            return at + len(header)
    if has_markup and text[slice(*gap)].strip():
        raise BadSample(
            "template",
            "the chat template opens a tool call or reasoning unlike other answers, so its start "
            "is unknown; write it into the text",
        )
    return gap[1]
