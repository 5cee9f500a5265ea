"""What every kind of template gives: a rendering in which each character has an owner."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mmprep.sample import Media, Text, Turn

Tools = list[dict[str, Any]] | None
EXCHANGE = [Turn("user", [Text("a")]), Turn("assistant", [Text("b")])]
"""For trying out how a template renders."""
_OURS = re.compile("\ud803(.*?)\ud804")
"""Lone surrogates, which ingest lets into no sample."""


class MediaSlot(Media):
    """Stands in a turn for one of a sample's media, so that a rendering can say which is where."""

    number: int = 0
    """Its place among the sample's media."""
    media_kind: str = ""

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.media_kind


@dataclass
class Segment:
    """A stretch of the rendering: the template's own, a turn's text, or a turn's media."""

    text: str
    turn: int | None = None
    media: Media | None = None
    literal: bool = True
    """Whether a control token in it stays text, if it is a turn's."""


@dataclass(frozen=True)
class Placeholder:
    """What a template writes for one media part: `token`, between any markers."""

    token: str
    before: str = ""
    after: str = ""
    holds: tuple[str, ...] = ()
    """The tokens in the prompt that replaces it, if not just `token`. Features fill the first."""
    keeps_markers: bool = True
    """False if that prompt replaces `before` and `after` too."""

    @property
    def text(self) -> str:
        return self.before + self.token + self.after

    @property
    def filler(self) -> str:
        return self.holds[0] if self.holds else self.token

    @property
    def vocabulary(self) -> list[str]:
        """The tokens that end up among the ids."""
        return [token for token in (self.filler, *self.holds[1:], self.before, self.after) if token]


class Template(Protocol):
    def render(self, turns: Sequence[Turn], tools: Tools, notes: set[str]) -> list[Segment]:
        """Adds to `notes` what the rendering leaves out."""


def text_of(segments: Sequence[Segment]) -> str:
    return "".join([segment.text for segment in segments])


def ours(token: str) -> str:
    """A control token that mmprep puts into a turn's text, where one that is typed stays text."""
    return f"\ud803{token}\ud804"


def unmarked(text: str) -> str:
    return _OURS.sub(r"\1", text)


def with_ours_apart(segments: Sequence[Segment]) -> list[Segment]:
    """Each token that `ours` marked becomes a segment that is not literal."""
    return [
        Segment(text, segment.turn, segment.media, literal=not number % 2)
        for segment in segments
        for number, text in enumerate(_OURS.split(segment.text))
    ]


def kind_of(media: Media, kinds: Container[str]) -> str:
    """Speech is a kind of its own for a model that has an encoder for it."""
    return "speech" if media.purpose == "speech" and "speech" in kinds else media.kind
