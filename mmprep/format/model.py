"""What a folder says of the model that it is for: all that a reader needs, without its files."""

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from mmprep.format.batching import Batching
from mmprep.format.generation import GenerationInfo
from mmprep.format.layouts import Features, Layout, layout_type
from mmprep.format.meta import IGNORE, MediaItem
from mmprep.format.work import ModelSizes
from mmprep.settings import as_saved

TOKEN_ARRAYS = "token-arrays"
BATCHING = "batching"
LAYOUT = "layout:"
"""In a manifest's `requires`: a family's own per-token arrays, batches that are not plainly packed,
and before its tag a layout."""
NO_CHAT = "no chat"
"""The `template` of a model that takes one item, a question and an answer."""
_FIRST_LAYOUTS = {"tiles", "patches", "mel_windows"}
"""Those that every reader knows."""

if TYPE_CHECKING:
    _AnyLayout = Layout
else:  # Other packages add layouts, so there is no union for msgspec to choose from.
    _AnyLayout = Any


class TokenArray(Struct, frozen=True):
    """Whole numbers with an entry for each token. Its name is also its key in a batch."""

    name: str
    padding: int | None = 0
    """Its value at padding. None is for positions, which count on from the largest so far, and
    close up where `pack` cuts tokens out."""
    axes: int = 0
    """If set, its shape is [axes, tokens]."""
    dummy: int | None = None
    """Its value at the placeholders of dummy media, if that is not `padding`."""

    def shape(self, tokens: int) -> tuple[int, ...]:
        return (self.axes, tokens) if self.axes else (tokens,)


POSITIONS = TokenArray("position_ids", None)
"""Only rows have it. To a model, any other step than 1 would begin a new document."""
MROPE_POSITIONS = TokenArray("mrope_position_ids", None, axes=3)
MROPE_FRACTIONS = TokenArray("mrope_fractions", axes=3)
"""For a model whose positions are no whole numbers: what to add to those, in `FRACTION`s."""
FRACTION = 2.0**-24


class ModelInfo(Struct, frozen=True):
    name: str
    family: str
    model_type: str
    tokenizer: str
    """A digest of the vocabulary and of the rules that split text."""
    template: str
    """A digest of the chat template."""
    vocab_size: int
    pad_id: int
    mrope: bool
    media: dict[str, _AnyLayout]
    """By kind: image, video, audio, and speech if that has an encoder of its own."""
    processor: dict[str, dict[str, Any]]
    """By kind, the budgets and geometry in effect, whether from the checkpoint or from flags."""
    added_tokens: dict[str, int] = {}
    """What encoding added to the tokenizer. The trainer must add the same, with these ids."""
    generation: GenerationInfo | None = None
    """Set if the samples are for a video generator, not a language model."""
    settings: dict[str, Any] | None = None
    """Those given of the settings that shape a sample, for `export`. Older folders have None."""
    prompt_ids: list[int] | None = None
    """What the template writes after a user's turn to ask for an answer."""
    token_arrays: tuple[TokenArray, ...] | UnsetType = UNSET
    """The family's own. Without any, the field is not written, as in older folders."""
    batching: Batching | UnsetType = UNSET
    """Not written where `models.isolation.batching_of` finds plain packing without it."""
    embeddings: int | UnsetType = UNSET
    """Set if the checkpoint has fewer than its tokenizer has tokens. No text has the others."""
    sizes: ModelSizes | UnsetType = UNSET
    """For what its packs cost. Composed models and older folders have none."""

    def __post_init__(self) -> None:
        stored: dict[str, Any] = self.media
        for kind, fields in stored.items():
            if not isinstance(fields, Layout):
                tag = msgspec.convert(fields, _Tagged).layout
                stored[kind] = msgspec.convert(fields, layout_type(tag))

    @property
    def family_arrays(self) -> tuple[TokenArray, ...]:
        return () if self.token_arrays is UNSET else self.token_arrays

    @property
    def features(self) -> dict[str, Features]:
        """The layouts of those kinds of media that `precompute` has made features of."""
        return {kind: m for kind, m in self.media.items() if type(m) is Features}

    @property
    def row_arrays(self) -> list[TokenArray]:
        """All that a packed row has, in the order in which they are stored."""
        usual = TokenArray("input_ids", self.pad_id), TokenArray("labels", IGNORE), POSITIONS
        return [*usual, *[MROPE_POSITIONS] * self.mrope, *self.family_arrays]

    @property
    def document_arrays(self) -> list[TokenArray]:
        """All that an encoded document has."""
        return [array for array in self.row_arrays if array != POSITIONS]

    def identity(self) -> dict[str, Any]:
        """What an encoded folder must still have to be current."""
        fields = as_saved(self)
        # Settings are compared by themselves, and sizes change no sample. Text without the other
        # two is read as with them.
        for name in ("settings", "sizes", "embeddings", *["batching"] * (not self.media)):
            fields.pop(name, None)
        return fields

    def requires(self) -> list[str]:
        """What an older reader would misread."""
        tags = sorted({layout.tag() for layout in self.media.values()} - _FIRST_LAYOUTS)
        features = {TOKEN_ARRAYS: self.family_arrays, BATCHING: self.batching}
        return [LAYOUT + tag for tag in tags] + [name for name, used in features.items() if used]

    @property
    def alone(self) -> tuple[str, ...]:
        return () if self.batching is UNSET else self.batching.alone

    @property
    def has_conflicts(self) -> bool:
        """Whether `conflict` can find any."""
        own_rule = any(type(m).conflict is not Layout.conflict for m in self.media.values())
        exclusive = any(self.exclude_each_other(*kinds) for kinds in combinations(self.media, 2))
        return own_rule or exclusive or bool(self.alone)

    def exclude_each_other(self, kind: str, other: str) -> bool:
        """Whether the model would put the features of each at the placeholders of both."""
        first, second = self.media[kind], self.media[other]
        shared = first.token_id == second.token_id and first.values_key != second.values_key
        return shared and first.fills_every_placeholder

    def conflict(self, documents: Sequence[Sequence[MediaItem]]) -> str | None:
        """What the model cannot take in one batch, given each document's items."""
        present = {item.kind: self.media[item.kind] for items in documents for item in items}
        for kind in present.keys() & self.alone if sum(map(bool, documents)) > 1 else ():
            return f"a document with {kind} beside another with media, which would change it,"
        for kind, other in combinations(present, 2):
            if self.exclude_each_other(kind, other):
                return f"{kind} and {other}"
        return next(filter(None, (layout.conflict(documents) for layout in present.values())), None)

    def stands_alone(self, media: Sequence[MediaItem]) -> bool:
        """Whether these items of a document mean the same to the model without its others."""
        return all(
            layout.stands_alone([item for item in media if item.kind == kind])
            for kind, layout in self.media.items()
        )


class _Tagged(Struct):
    layout: str
