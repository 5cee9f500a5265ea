"""Rendering with a Jinja template while knowing which characters are whose.

Each text is rendered between marks. Taking the marks out must give exactly the template's ordinary
rendering, which proves that they stand where the text does. The marks are lone surrogates, which
ingest lets into no sample.

Most conversations need only the ordinary rendering: if it equals that of a made-up one of the same
shape with their texts put in, that proves the same.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple

from msgspec import structs

from mmprep.chat.jinja import compile_template
from mmprep.chat.segments import Placeholder, Segment, Tools, kind_of, text_of
from mmprep.errors import BadSample
from mmprep.sample import Media, Part, Role, Text, Turn

MARKED = re.compile("\ud800(\\d+)\ud801(.*?)\ud802", re.DOTALL)
PRINTED_PART = re.compile(r"""\[\{['"]type['"]: ['"]text['"], ['"]text['"]: """)
_THINKING = re.compile(r"(\s*<think>)?(.*?)</think>(.*)", re.DOTALL)
_Style = Literal["none", "whole", "trimmed", "sparing"]
"""Marks go around a text; inside its spaces, for templates that trim; or also around the reasoning
within it and around nothing that is blank, for templates that look at the text."""
_TextKind = Literal["text", "reasoning", "call"]


class _MarkedText(NamedTuple):
    turn: int
    purpose: _TextKind
    media: Media | None


@dataclass
class TextMarkers:
    style: _Style
    pieces: list[_MarkedText] = field(default_factory=list)

    def put(
        self, text: str, turn: int, purpose: _TextKind = "text", media: Media | None = None
    ) -> str:
        if self.style == "none":
            return text
        core = text if self.style == "whole" else text.strip()
        if self.style == "sparing" and not core:
            return text
        lead = text.index(core) if core else len(text)
        self.pieces.append(_MarkedText(turn, purpose, media))
        marked = f"\ud800{len(self.pieces) - 1}\ud801{core}\ud802"
        return text[:lead] + marked + text[lead + len(core) :]

    def put_answer(self, text: str, turn: int) -> str:
        if self.style != "sparing" or not (match := _THINKING.fullmatch(text)):
            return self.put(text, turn)
        reasoning = self.put(match[2], turn, "reasoning")
        return f"{match[1] or ''}{reasoning}</think>{self.put(match[3], turn)}"


def marked_call(call: dict[str, Any], turn: int, marks: TextMarkers) -> dict[str, Any]:
    """The name anchors a call. Each template spells the arguments in its own way."""
    function = call.get("function")
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
        raise BadSample("bad_record", "a tool call has no `function` with a `name`; add it")
    return {**call, "function": {**function, "name": marks.put(name, turn, "call")}}


DROPPED_REASONING = "earlier reasoning that the chat template drops; see --split-answers"


def accounts_for(
    pieces: Sequence[_MarkedText], rendered: Sequence[int], last: int | None, notes: set[str]
) -> bool:
    """Whether each piece was rendered. Only reasoning before the `last` answer may be missing."""
    if list(rendered) == list(range(len(pieces))):
        return True
    counts, dropped = Counter(rendered), False
    for number, piece in enumerate(pieces):
        if not counts[number] and piece.purpose == "reasoning" and piece.turn != last:
            dropped = True
        elif not counts[number] or (counts[number] > 1 and piece.purpose != "call"):
            return False
    if dropped:
        notes.add(DROPPED_REASONING)
    return True


class _Outline(NamedTuple):
    """The rendering of a made-up conversation."""

    segments: list[tuple[str, int | None, int]]
    """Each one's text, its turn, and which of all the turns' parts it is."""
    holds_spaces: bool
    """Whether the spaces around a text were found to be the text's own."""


_MOST_PARTS, _MOST_SHAPES = 64, 1024


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: Mapping[str, Any]
    """The tokenizer's named special tokens, such as `bos_token`, and `--template-arg`."""
    placeholders: Mapping[str, Placeholder]
    """By kind."""
    content: Literal["parts", "one part", "string"] = "string"
    """From parts, the template writes the placeholders. The others hold them in their text."""
    video_source: str | None = None
    """Replaces `source` for conversations with a video."""
    now: datetime = field(default_factory=datetime.now)
    for_tools: "ChatTemplate | None" = None
    """Replaces it for conversations with tools, which `source` has no place for."""
    strings: bool = False
    """With parts, whether a turn that has only text is given as a string all the same."""

    def render(
        self, turns: Sequence[Turn], tools: Tools, notes: set[str], prompt: bool = False
    ) -> list[Segment]:
        """With `prompt`, followed by what asks the model to answer."""
        if self.for_tools and (tools or any(t.tool_calls or t.role == "tool" for t in turns)):
            return self.for_tools.render(turns, tools, notes, prompt)
        # First, since a template without a place for them may fail on an answer that has no text.
        for name in ("tool_calls", "reasoning_content"):
            if name not in self.source and any(getattr(turn, name) for turn in turns):
                raise no_place_for(name)
        plain = self.plain(turns, tools, prompt)
        if self.content == "parts" and not self.strings and _prints_parts(plain, turns):
            return self._with_strings.render(turns, tools, notes, prompt)
        if tools or any(
            t.tool_calls or t.reasoning_content or t.name or t.tool_call_id for t in turns
        ):
            self._check_fields(turns, tools, self.plain(turns, tools) if prompt else plain, notes)
        elif segments := self._by_shape(turns, plain, prompt):
            return segments
        return self._by_marks(turns, tools, plain, notes, prompt)[0]

    @cached_property
    def _with_strings(self) -> "ChatTemplate":
        return replace(self, strings=True)

    @cached_property
    def _outlines(self) -> dict[object, _Outline | None]:
        """By shape. They depend on no sample, so neither does a result on what came before it."""
        return {}

    def _by_shape(self, turns: Sequence[Turn], plain: str, prompt: bool) -> list[Segment] | None:
        shape, parts = list[object]([prompt]), list[Any]()
        for turn in turns:
            shape.append(turn.role)
            parts += turn.content
            for part in turn.content:
                if isinstance(part, Media):
                    shape.append((part.kind, part.purpose))
                elif isinstance(part, Text) and part.text.strip() and "</think>" not in part.text:
                    shape.append(None)
                else:
                    return None
        if (key := tuple(shape)) not in self._outlines:
            if len(parts) > _MOST_PARTS:
                return None
            if len(self._outlines) >= _MOST_SHAPES:
                self._outlines.clear()
            self._outlines[key] = self._outline(turns, prompt)
        if not (outline := self._outlines[key]):
            return None
        segments = []
        for text, number, place in outline.segments:
            if number is None:
                segments.append(Segment(text))
            elif type(part := parts[place]) is not Text:
                segments.append(Segment(text, number, part))
            elif outline.holds_spaces or part.text == part.text.strip():
                segments.append(Segment(part.text, number))
            else:
                return None
        return segments if text_of(segments) == plain else None

    def _outline(self, turns: Sequence[Turn], prompt: bool) -> _Outline | None:
        numbers = count()

        def made_up(part: Part) -> Part:
            return copy(part) if isinstance(part, Media) else Text(f"text{next(numbers)}")

        turns = [Turn(turn.role, list(map(made_up, turn.content))) for turn in turns]
        place_of = {
            part.text if isinstance(part, Text) else id(part): place
            for place, part in enumerate(part for turn in turns for part in turn.content)
        }
        try:
            plain = self.plain(turns, None, prompt)
            segments, style = self._by_marks(turns, None, plain, set(), prompt)
        except BadSample:
            return None
        listed = [
            (s.text, s.turn, place_of.get(id(s.media) if s.media else s.text, -1)) for s in segments
        ]
        if any(turn is not None and place < 0 for _, turn, place in listed):
            return None
        return _Outline(listed, style == "whole")

    def _by_marks(
        self, turns: Sequence[Turn], tools: Tools, plain: str, notes: set[str], prompt: bool
    ) -> tuple[list[Segment], _Style]:
        answers = [n for n, turn in enumerate(turns) if turn.role == "assistant" and not prompt]
        last = answers[-1] if answers else None
        for style in ("whole", "trimmed", "sparing"):
            marks = TextMarkers(style)
            texts = MARKED.split(self._run(turns, tools, marks, prompt))
            numbers = [int(number) for number in texts[1::3]]
            del texts[1::3]
            if "".join(texts) == plain and accounts_for(marks.pieces, numbers, last, notes):
                segments, seen = [Segment(text) for text in texts], set()
                for segment, number in zip(segments[1::2], numbers, strict=True):
                    if number not in seen:  # A tool's answer may repeat the name of the call.
                        segment.turn, _, segment.media = marks.pieces[number]
                        seen.add(number)
                if self.content == "parts":
                    segments = self._place_media(segments, turns)
                return segments, style
        if last is not None and (turns[last].reasoning_content or "").strip() not in plain:
            raise no_place_for("the reasoning of this answer")
        raise BadSample(
            "template",
            "the chat template drops, repeats or rewrites some of this conversation's text, so "
            "its labels cannot be placed; remove the turn or markup that it does not keep",
        )

    def plain(self, turns: Sequence[Turn], tools: Tools = None, prompt: bool = False) -> str:
        """With `prompt`, followed by what asks the model to answer."""
        return self._run(turns, tools, TextMarkers("none"), prompt)

    def message(self, role: Role, text: str) -> dict[str, Any]:
        """In the form that it takes for this role."""
        turn, strings = Turn(role, [Text(text)]), self.strings
        if self.content == "parts" and not strings:
            with suppress(BadSample):
                strings = _prints_parts(self.plain([turn, Turn("user", [Text("a")])]), [turn])
        return replace(self, strings=strings)._message(turn, 0, TextMarkers("none"))

    def _check_fields(
        self, turns: Sequence[Turn], tools: Tools, plain: str, notes: set[str]
    ) -> None:
        """The loss of a label is only counted."""
        if tools and "tools" not in self.source:
            notes.add(UNUSED.format("tool definitions"))
        for name in ("name", "tool_call_id"):
            if any(getattr(turn, name) for turn in turns):
                try:
                    without = self.plain(
                        [structs.replace(turn, **{name: None}) for turn in turns], tools
                    )
                except BadSample:
                    continue  # The template needs it.
                if without == plain:
                    notes.add(UNUSED.format(f"a turn's {name}"))

    def _run(
        self, turns: Sequence[Turn], tools: Tools, marks: TextMarkers, prompt: bool = False
    ) -> str:
        messages = [self._message(turn, number, marks) for number, turn in enumerate(turns)]
        source = self.source
        if self.video_source and any(
            isinstance(part, Media) and part.kind == "video" for t in turns for part in t.content
        ):
            source = self.video_source
        try:
            return compile_template(source, self.now)(
                self.variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # The template is a program of the checkpoint's, not ours.
            empty = next((n for n, turn in enumerate(turns, 1) if not turn.content), None)
            fix = f"turn {empty} is empty, so give it a text" if empty else "adapt its turns"
            raise BadSample(
                "template", f"the chat template refuses this conversation ({error}); {fix}"
            ) from None

    def _message(self, turn: Turn, number: int, marks: TextMarkers) -> dict[str, Any]:
        put, parts = marks.put_answer if turn.role == "assistant" else marks.put, []
        for part in turn.content:
            if isinstance(part, Text):
                parts.append({"type": "text", "text": put(part.text, number)})
            elif isinstance(part, Media) and self.content == "parts":
                parts.append({"type": part.kind})
            elif isinstance(part, Media):
                placeholder = self.placeholders[kind_of(part, self.placeholders)]
                parts.append({"text": marks.put(placeholder.text, number, media=part)})
        message: dict[str, Any] = {"role": turn.role, "content": parts}
        if self.content != "parts" or (self.strings and all("text" in part for part in parts)):
            text = "".join(part["text"] for part in parts)
            message["content"] = (
                [{"type": "text", "text": text}] if self.content == "one part" else text
            )
        if turn.name:
            message["name"] = turn.name
        if turn.tool_call_id:
            message["tool_call_id"] = turn.tool_call_id
        if turn.reasoning_content:
            message["reasoning_content"] = marks.put(turn.reasoning_content, number, "reasoning")
        if turn.tool_calls:
            message["tool_calls"] = [marked_call(call, number, marks) for call in turn.tool_calls]
        return message

    def _place_media(self, segments: list[Segment], turns: Sequence[Turn]) -> list[Segment]:
        """Give each placeholder that the template wrote its media part, in order of kind."""
        for kind, placeholder in self.placeholders.items():
            wanted = [
                (number, part)
                for number, turn in enumerate(turns)
                for part in turn.content
                if isinstance(part, Media) and part.kind == kind
            ]
            written = sum(s.text.count(placeholder.token) for s in segments if s.turn is None)
            if written != len(wanted):
                raise BadSample(
                    "template",
                    f"the chat template writes {written} {placeholder.token} for {len(wanted)} "
                    f"{kind} part(s); give each its own user turn",
                )
            if not wanted:
                continue
            pattern = f"({re.escape(placeholder.text)}|{re.escape(placeholder.token)})"
            items, placed = iter(wanted), []
            for segment in segments:
                if segment.turn is not None:
                    placed.append(segment)
                    continue
                for i, text in enumerate(re.split(pattern, segment.text)):
                    placed.append(Segment(text, *next(items)) if i % 2 else Segment(text))
            segments = placed
        return segments


def _prints_parts(rendering: str, turns: Sequence[Turn]) -> bool:
    """Many templates take parts from the user alone, and would print another turn's list."""
    if not (found := PRINTED_PART.search(rendering)):
        return False
    return not any(isinstance(p, Text) and found[0] in p.text for t in turns for p in t.content)


UNUSED = "{} that the chat template has no place for"


def no_place_for(what: str) -> BadSample:
    return BadSample(
        "template",
        f"the chat template has no place for {what}; give a --template that has, "
        "or write it into the text",
    )
