"""Templates that are fixed strings around each turn, and the one for documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mmprep.chat.segments import Placeholder, Segment, Tools, kind_of, text_of
from mmprep.chat.spans import Closing, Framing
from mmprep.chat.targets import OriginalTargets
from mmprep.chat.template import UNUSED, no_place_for
from mmprep.errors import BadSample
from mmprep.sample import Media, Text, Turn


@dataclass(frozen=True)
class FixedTemplate:
    forms: Mapping[str, str]
    """By role, a turn with {} for its content."""
    closing: Closing
    system: str | None = None
    """For conversations that have none."""
    start: str = ""
    end: str = ""
    first_user: str | None = None
    """If set, the form of the first question, and the system block goes inside it."""
    last_marker: str | None = None
    """Replaces the last answer's end marker."""
    trim: bool = False
    captions: bool = False
    """One exchange, of whose question only the media is kept."""
    bos: bool = True
    """Whether it gets the token with which the tokenizer begins a text."""
    position: str = "front"
    """Where its source puts placeholders; see `arranged`."""
    wrapper: tuple[str, str] = ("", "")
    """Around each image or video."""
    original: OriginalTargets = field(default_factory=OriginalTargets)
    placeholders: Mapping[str, Placeholder] = field(default_factory=dict)

    @property
    def framing(self) -> Framing:
        return Framing((self.closing, *([Closing(self.last_marker)] if self.last_marker else [])))

    def render(self, turns: Sequence[Turn], tools: Tools, notes: set[str]) -> list[Segment]:
        self._check(turns, tools, notes)
        blocks = [self._block(turn, number, notes) for number, turn in enumerate(turns)]
        system = [] if self.system is None else [Segment(self.forms["system"].format(self.system))]
        if turns[0].role == "system":
            system = blocks.pop(0)
        if self.first_user:
            blocks[0][0].text = self.first_user.partition("{}")[0]
            is_blank = not text_of(system[1:-1]) and turns[0].role == "system"
            blocks[0][1:1], system = [] if is_blank else system, []
        if self.last_marker and turns[-1].role == "assistant":
            blocks[-1][-1].text = self.last_marker
        body = [segment for block in blocks for segment in block]
        return [Segment(self.start), *system, *body, Segment(self.end)]

    def _check(self, turns: Sequence[Turn], tools: Tools, notes: set[str]) -> None:
        roles = [turn.role for turn in turns]
        for turn in turns:
            if turn.role not in self.forms:
                raise no_place_for(f"a {turn.role} turn")
            if turn.tool_calls or turn.reasoning_content:
                raise no_place_for("tool_calls" if turn.tool_calls else "reasoning_content")
            for name in ("name", "tool_call_id"):
                if getattr(turn, name):
                    notes.add(UNUSED.format(f"a turn's {name}"))
        if tools:
            notes.add(UNUSED.format("tool definitions"))
        if "system" in roles[1:] and self.closing.marker not in self.forms["system"]:
            raise no_place_for("a system turn after the first")
        if self.first_user and roles[roles[0] == "system"] != "user":
            raise no_place_for("an answer before the first question")
        if self.captions and (
            roles != ["user", "assistant"]
            or not any(isinstance(part, Media) for part in turns[0].content)
        ):
            raise no_place_for("anything but one question with media and one answer")

    def _block(self, turn: Turn, number: int, notes: set[str]) -> list[Segment]:
        segments = _content(turn, number, self.placeholders)
        if self.captions and turn.role == "user":
            if any(segment.text.strip() for segment in segments if not segment.media):
                notes.add(UNUSED.format("a question's words"))
            segments = [segment for segment in segments if segment.media]
        if self.trim:
            segments[0].text = segments[0].text.lstrip()
            segments[-1].text = segments[-1].text.rstrip()
        before, _, after = self.forms[turn.role].partition("{}")
        return [Segment(before), *segments, Segment(after)]


@dataclass(frozen=True)
class DocumentTemplate:
    """Text and media as they come, then an end marker."""

    marker: str
    placeholders: Mapping[str, Placeholder]

    def render(self, turns: Sequence[Turn], tools: Tools, notes: set[str]) -> list[Segment]:
        (turn,) = turns
        if not self.marker:
            raise BadSample("template", "the tokenizer has no EOS to end a document; name one")
        if tools or turn.tool_calls or turn.reasoning_content:
            raise BadSample("bad_record", "a document has tools or reasoning; make it a chat")
        return [*_content(turn, 0, self.placeholders), Segment(self.marker)]


def _content(turn: Turn, number: int, placeholders: Mapping[str, Placeholder]) -> list[Segment]:
    segments = []
    for part in turn.content:
        if isinstance(part, Text):
            segments.append(Segment(part.text, number))
        elif isinstance(part, Media):
            segments.append(Segment(placeholders[kind_of(part, placeholders)].text, number, part))
    return segments or [Segment("", number)]
