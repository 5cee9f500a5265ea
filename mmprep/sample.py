"""The one sample type. Its JSON is the Hugging Face messages form.

No part refers back to its sample, so these records are kept from the garbage collector.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

from msgspec import Struct, structs, to_builtins

Role = Literal["system", "user", "assistant", "tool", "document"]
"""A `document` is text and media outside any chat: a caption, or an interleaved page."""
MAX_LOSS_WEIGHT = 10_000
Purpose = Literal["speech", "source", "mask", "reference"]


class Text(Struct, tag="text", omit_defaults=True, gc=False):
    """Literal text: nothing after ingest looks for placeholders in it."""

    text: str
    alternatives: tuple[str, ...] = ()
    """The other candidates, where a record lists several captions."""


class _Placed(Struct, kw_only=True, omit_defaults=True, gc=False):
    written: str | None = None
    """Its placeholder as the record had it, with any newline that ingest took from beside it."""


class _Checked(_Placed, kw_only=True):
    crc32: int | None = None
    """The `range_checksum` of bytes that stay in an archive, which may be rebuilt after ingest."""


class Media(_Checked):
    """A reference to a file or to a range of its bytes, never the content."""

    kind: ClassVar[str]
    path: str = ""
    offset: int | None = None
    size: int | None = None
    """With an offset but no size, this is an entry of a Kaldi archive, which states its own."""
    digest: str | None = None
    """Identifies bytes that ingest moved into its output, wherever that folder lies."""
    purpose: Purpose | None = None
    """`speech` is for a speech encoder. The others condition the generation of a video."""


class Image(Media, tag="image"):
    kind: ClassVar[str] = "image"
    page: int | None = None
    """From 1, of a file that holds several: TIFF, PDF or HEIC."""


TimeRange = tuple[float, float | None]
"""Start and end in seconds. Without an end, all the rest."""


class Video(Media, tag="video"):
    """`path` is a video, a GIF, a `.npy` array or a folder of frames. `frames` replace it."""

    kind: ClassVar[str] = "video"
    frames: list[Image] | None = None
    fps: float | None = None
    """The rate of frames that carry no times."""
    clip: TimeRange | None = None


class Audio(Media, tag="audio"):
    kind: ClassVar[str] = "audio"
    clip: TimeRange | None = None
    channel: int | None = None
    """From 0: the only channel that is heard. Without it, all are mixed."""
    channels: "list[Audio] | None" = None
    """In place of `path`, one file for each channel. `clip` and `channel` apply to the whole."""


class Tensor(Media, tag="tensor"):
    """Precomputed features in a `.pt` file."""

    kind: ClassVar[str] = "tensor"


Units = Literal["pixels", "0-1", "0-1000"]


class Box(Struct, tag="box", omit_defaults=True, gc=False):
    box: tuple[float, float, float, float]
    """Left, top, right and bottom."""
    of: int = 0
    """Which of the sample's images and videos, from 0."""
    units: Units = "pixels"
    label: str | None = None
    """What it marks."""


class Points(Struct, tag="points", omit_defaults=True, gc=False):
    points: list[tuple[float, float, int]]
    """x and y, then 1 on the object or 0 off it."""
    of: int = 0
    units: Units = "pixels"
    label: str | None = None


M = TypeVar("M", bound=Media)
AnyMedia = Image | Video | Audio | Tensor
Part = Text | Image | Video | Audio | Tensor | Box | Points
MEDIA_TYPES: dict[str, type[AnyMedia]] = {kind.kind: kind for kind in (Image, Video, Audio, Tensor)}


class Turn(Struct, omit_defaults=True, gc=False):
    """The fields from `tool_calls` to `reasoning_content` go to the chat template."""

    role: Role
    content: list[Part]
    train: bool = True
    """False keeps an answer as context without making it a target."""
    tool_calls: list[dict[str, Any]] | None = None
    """Each is {"type": "function", "function": {"name": ..., "arguments": {...}}}."""
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    desirable: bool | None = None
    """KTO's verdict on an answer. An undesirable one never has `train`."""
    weight: float | None = None
    """Multiplies the loss of an answer. It is above 0, and None for 1, which is so not written."""


class Origin(Struct, gc=False):
    id: str
    source: str
    """The annotation file."""
    record: int
    """From 1: the line of a text file, or else the record's position."""


class Sample(Origin):
    messages: list[Turn]
    tools: list[dict[str, Any]] | None = None
    extra: dict[str, Any] = {}
    """Fields of the record that its dialect does not use."""
    chosen: list[Turn] | None = None
    rejected: list[Turn] | None = None
    """In a preference pair, the two endings of `messages`."""
    loss_weight: float = 1.0
    """Multiplies the loss of all its targets. It is above 0."""

    def media(self) -> Iterator[AnyMedia]:
        for turns in (self.messages, self.chosen or (), self.rejected or ()):
            for turn in turns:
                for part in turn.content:
                    if isinstance(part, Media):
                        yield part

    def is_weighted(self) -> bool:
        for turns in (self.messages, self.chosen or (), self.rejected or ()):
            for turn in turns:
                if turn.weight:
                    return True
        return self.loss_weight != 1

    def files(self) -> Iterator[AnyMedia]:
        """Like `media`, but with each list of frames or channels replaced by its files."""
        for media in self.media():
            yield from files_of(media)

    def with_turns(self, change: Callable[[list[Turn]], list[Turn]]) -> Self:
        """`change` is given the messages, and then each ending of a pair."""
        names = ("messages", "chosen", "rejected")
        changed = {name: change(turns) for name in names if (turns := getattr(self, name))}
        return structs.replace(self, **changed)

    def with_parts(self, change: Callable[[Part], Part]) -> Self:
        """Media comes to `change` in the order of `media`."""
        return self.with_turns(
            lambda turns: [structs.replace(t, content=list(map(change, t.content))) for t in turns]
        )

    def continued_text(self) -> str:
        """The plain text that both endings of a pair continue, if it is such a pair."""
        match self.messages, self.chosen, self.rejected:
            case (
                [Turn("document", [Text(start)])],
                [Turn("document", [Text()])],
                [Turn("document", [Text()])],
            ):
                return start
        return ""

    def documents(self) -> dict[str | None, list[Turn]]:
        """The whole conversations that it stands for, by their role in a pair."""
        if self.chosen is None or self.rejected is None:
            return {None: self.messages}
        endings = {"chosen": self.chosen, "rejected": self.rejected}
        if start := self.continued_text():
            return {role: [_after(start, turn)] for role, (turn,) in endings.items()}
        return {role: self.messages + ending for role, ending in endings.items()}

    def as_prompt(self) -> Self:
        """Without the answer that ends it. That is kept as an extra, unless it is undesirable."""
        turns, extra = [*self.messages, *(self.chosen or ())], self.extra
        asked = max((n for n, turn in enumerate(turns, 1) if turn.role != "assistant"), default=0)
        if (answer := turns[asked:]) and answer[-1].desirable is not False:
            match answer:
                case [Turn(content=[Text(text)], tool_calls=None)]:
                    extra = {"reference_answer": text} | extra
                case _:
                    extra = {"reference_answer": to_builtins(answer)} | extra
        return structs.replace(
            self, messages=turns[:asked], extra=extra, chosen=None, rejected=None
        )


def files_of(media: M) -> Sequence[M | Image | Audio]:
    """Its frames or channels, if it lists those, or else itself."""
    return getattr(media, "frames", None) or getattr(media, "channels", None) or (media,)


def _after(start: str, ending: Turn) -> Turn:
    texts = (part.text for part in ending.content if isinstance(part, Text))
    return structs.replace(ending, content=[Text("".join([start, *texts]))])
