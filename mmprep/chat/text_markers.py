"""Marking texts, to find them again in what a Jinja template makes of them.

Each text is rendered between marks. Taking the marks out must give exactly the template's ordinary
rendering, which proves that they stand where the text does. The marks are lone surrogates, which
ingest lets into no sample.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mmprep.errors import BadSample
from mmprep.sample import Media, Turn

MARKED = re.compile("\ud800(\\d+)\ud801(.*?)\ud802", re.DOTALL)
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


def accounts_for(
    pieces: Sequence[_MarkedText], rendered: Sequence[int], turns: Sequence[Turn], notes: set[str]
) -> bool:
    """Whether each piece was rendered. Only the reasoning of earlier answers may be missing."""
    if list(rendered) == list(range(len(pieces))):
        return True
    counts, dropped = Counter(rendered), False
    last = max((i for i, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    for number, piece in enumerate(pieces):
        if not counts[number] and piece.purpose == "reasoning" and piece.turn != last:
            dropped = True
        elif not counts[number] or (counts[number] > 1 and piece.purpose != "call"):
            return False
    if dropped:
        notes.add("earlier reasoning that the chat template drops; see --targets last")
    return True
