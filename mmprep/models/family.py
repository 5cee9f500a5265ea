"""A family: all that is particular to the checkpoints of one model type."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mmprep.chat.tokenizer import Affixes
from mmprep.format.batching import Batching
from mmprep.format.layouts import Tiles
from mmprep.format.layouts.base import Comparison, PartSettings, config_side
from mmprep.format.meta import MediaItem, TurnSpans
from mmprep.format.model import ModelInfo, TokenArray
from mmprep.models.exchange import Exchange
from mmprep.models.parts.base import EncodedMedia, MediaPart
from mmprep.models.settings import ModelSettings

BuildArray = Callable[[NDArray[Any], Sequence[MediaItem], Sequence[TurnSpans]], NDArray[Any]]
"""A per-token array, from a document's ids, media and turns. Workers must be able to import it."""

Together = Callable[[Mapping[str, MediaPart], Sequence[EncodedMedia]], list[EncodedMedia]]
"""Given the parts and a document's items, those as they are beside each other."""


class NoFastPath(Exception):
    """Raised by a family's `media`, for a checkpoint that its own processor must encode."""


class Incomparable(Exception):
    """Why the processor has no counterpart to a sample."""


@dataclass(frozen=True)
class Checkpoint:
    """What transformers loaded. It stays in the parent process."""

    config: Any
    processor: Any
    tokenizer: Any


def tile_comparisons(
    info: ModelInfo, config: Any, tokens: Callable[[str, int], int | None] = lambda *_: None
) -> Iterator[Comparison]:
    """A `check` for tiles. `tokens` gives a tile's, from its kind and the patches of a side."""
    vision = getattr(config, "vision_config", None)
    for kind, layout in info.media.items():
        if vision and isinstance(layout, Tiles):
            yield f"the {kind} tile size", layout.size, config_side(vision, "image_size")
            if patch := config_side(vision, "patch_size"):
                made = tokens(kind, layout.size // patch)
                yield f"the number of tokens for each {kind} tile", layout.tokens_per_tile, made


@dataclass(frozen=True)
class Family:
    """Only the first three fields are needed. The hooks after them serve one command each."""

    name: str
    model_types: tuple[str, ...] = ()
    """As in `config.json`."""
    media: Callable[[Checkpoint], dict[str, MediaPart]] = lambda checkpoint: {}
    """By kind, with the checkpoint's own budgets."""
    mrope: bool = False
    video_template: Callable[[], str] | None = None
    """For a processor that sets the checkpoint's template aside when there is a video."""
    box_format: str | None = None
    """A key of `BOX_FORMATS`, if its models were trained to write boxes."""
    token_arrays: Mapping[TokenArray, BuildArray] = field(default_factory=dict, compare=False)
    """What its models take for each token, beyond ids, labels and positions."""
    size_arguments: Callable[[str, PartSettings], dict[str, Any] | None] = lambda *_: None
    """For `export` and `verify`: a kind's pixel or tile budgets as the processor takes them."""
    export: Callable[[ModelInfo, ModelSettings, Any], Iterable[str]] = lambda *_: ()
    """Writes further budgets into a processor, and gives the names of those that it then obeys."""
    check: Callable[[ModelInfo, Any], Iterable[Comparison]] | None = None
    """For `PackedDataset.check`: what must agree between the shards and a model's config.

    By default, what a built-in family of the same model type compares, or else the size of tiles.
    """
    spare_tokens: Mapping[str, int] = field(default_factory=dict, compare=False)
    """By model type, how many tokens end its published tokenizer and have no embeddings."""
    reference: Callable[[dict[str, Any]], dict[str, Any]] = lambda media: media
    """For `verify`: adapts the media arguments of the processor. May raise `Incomparable`."""
    unneeded: tuple[str, ...] = ()
    """For `verify`: outputs of the processor that the model reads, but does as well without."""
    batching: Callable[[Any], Batching | None] = lambda config: None
    """How its models are batched, if the types that were tried do not tell."""
    processors: tuple[str, ...] = ()
    """The classes of its processor and of that one's parts. Other types with them may use it."""
    settings: tuple[str, ...] = ()
    """Those of `FOR_SOME` that it takes."""
    configured: Callable[["Family", Checkpoint, ModelSettings], "Family"] = lambda family, *_: (
        family
    )
    """Gives the family for one checkpoint and those settings, if other fields depend on them."""
    exchange: Callable[[Checkpoint, ModelSettings], Exchange] | None = None
    """For a model that holds no chat."""
    together: Together | None = None
    affixes: Affixes | None = None
    """What its processor puts around a chat, if that is not what the tokenizer does."""
    refused: Mapping[str, str] = field(default_factory=dict, compare=False)
    """By kind, why media that the model takes cannot be encoded."""
    budget_advice: str = ""
    """How else its media is limited, for messages."""
