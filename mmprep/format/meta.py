"""What describes one encoded document, or as `meta.json` one pack."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from mmprep.format.compact import ORIGINAL, DecodeRecipe, PixelRecipe

IGNORE = -100
"""The label of a token that is not a target."""

DECODED = "decoded"
"""The `encoding` of media stored as resized uint8 pixels or float16 mel frames."""

Span = tuple[int, int]
"""Start and length, in tokens from the start of the document."""


class Member(Struct):
    """One `.npy` file. Size and CRC32 cover its header too."""

    file: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    crc32: int


class TurnSpans(Struct, omit_defaults=True, gc=False):
    role: str
    span: Span
    """The whole turn with its header. Turns follow each other without gaps."""
    content: Span
    """Its text and media. For an assistant's turn, the answer."""
    end_marker: Span
    weight: float | None = None
    """Multiplies the loss of the targets in its span. None stands for 1."""


class Document(Struct, omit_defaults=True, gc=False):
    id: str
    source: str
    record: int
    group: str | None
    role: str | None
    extra: dict[str, Any]
    turns: list[TurnSpans]
    loss_weight: float | None = None
    """Likewise for all its targets: its sample's weight, and in a pack times its dataset's."""
    answer: int | None = None
    """If it is its sample's conversation only up to one answer: which one, from 0."""
    reference_logprob: float | None = None
    """Of its targets, by the manifest's `reference` model. A document that was cut has none."""

    @property
    def is_weighted(self) -> bool:
        return bool(self.loss_weight) or any(turn.weight for turn in self.turns)

    def scale_loss(self, factor: float) -> None:
        weight = (self.loss_weight or 1) * factor
        self.loss_weight = None if weight == 1 else float(weight)


class Mark(Struct, omit_defaults=True):
    """A box or a point, for showing it on the stored pixels."""

    place: tuple[float, ...]
    """Left, top, right and bottom, or x and y, as shares from 0 to 1 of the stored picture.

    That is the single tensor of patches, the tiles laid out by `grid`, or else the only tile.
    """
    label: str | None = None


class MediaItem(Struct, omit_defaults=True):
    kind: str
    encoding: str
    ref: str
    """A hash of the reference: equal for two uses of one path."""
    spans: list[tuple[int, int, int]]
    """Document, start within it, and length of each run of placeholder tokens."""
    block: tuple[int, int, int]
    """Likewise for the runs together with their markers, which a cut must keep whole."""
    cost: int
    """The encoder's input positions: vision patches, or mel frames."""
    members: dict[str, Member]
    grid: tuple[int, ...] | None = None
    """Tiles: rows and columns besides any overview. Patches: time, height and width."""
    source_size: tuple[int, int] | None = None
    """Height and width of the upright original."""
    duration: float | None = None
    """Seconds of video, or of the audio that was kept."""
    source_fps: float | None = None
    source_frames: int | None = None
    frame_indices: list[int] | None = None
    timestamps: list[float] | None = None
    """When each kept frame is shown, in seconds after the first frame of the video or clip."""
    seconds_per_grid: float | None = None
    window_frames: list[int] | None = None
    """The valid mel frames of each window."""
    input_size: tuple[int, int] | None = None
    """What the model is told in place of `source_size`, if a budget made the image smaller."""
    marks: list[Mark] | None = None
    """The boxes and points that the text states of this item."""
    recipe: DecodeRecipe | None = None
    """If `encoding` is `original`."""
    with_sound: bool = False
    """Of a video: the next item is its own sound, with the same `block` and `spans` between its."""
    stored: str | None = None
    """Its key in an encoded folder's media, if its members lie there and not in this record."""
    store: int = 0
    """Of a linked pack: which of the manifest's `links` that folder is."""

    @classmethod
    def unwritten(
        cls, kind: str, ref: str, recipe: DecodeRecipe | None, **fields: Any
    ) -> "MediaItem":
        """Without members so far. Unless `fields` say otherwise, it has no tokens."""
        fields = {"spans": [], "block": (0, 0, 0), "cost": 0, **fields}
        encoding = ORIGINAL if recipe else DECODED
        return cls(kind, encoding, ref, members={}, recipe=recipe, **fields)

    def tensor_types(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Types and shapes: of what is stored, and of the pictures that a loader makes of that."""
        made = self.recipe.outputs if isinstance(self.recipe, PixelRecipe) else {}
        stored = {name: (member.dtype, member.shape) for name, member in self.members.items()}
        return {name: ("uint8", tensor.shape) for name, tensor in made.items()} | stored

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensor_types()[name][1]


def vision_patches(media: Iterable[MediaItem]) -> int:
    return sum(item.cost for item in media if item.kind in ("image", "video"))


class Meta(Struct, gc=False):
    documents: list[Document]
    media: list[MediaItem]
    members: dict[str, Member]
    """The token arrays, unless it is a dense record."""


def first_difference(ours: list[int], theirs: list[int]) -> int:
    """Of two lists of ids: how many they have in common at the start.

    >>> first_difference([1, 2, 3], [1, 5, 3]), first_difference([1], [1, 2])
    (1, 1)
    """
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
