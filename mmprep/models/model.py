"""A model as workers see it, and the records that families are made of."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.boxes import BoxFormat
from mmprep.chat.segments import Placeholder, Template, Tools
from mmprep.chat.spans import Framing
from mmprep.chat.targets import OriginalTargets
from mmprep.chat.tokenizer import Affixes, Tokenizer
from mmprep.format.compact import DecodePlan
from mmprep.format.layouts import Layout, ModelInfo
from mmprep.media.image import UPRIGHT, Orientation
from mmprep.models.budgets import Budgets
from mmprep.models.settings import ModelSettings
from mmprep.sample import Box, Media, Points
from mmprep.settings import Inapplicable


@dataclass(frozen=True)
class EncodedMedia:
    prompt: str
    """Replaces the template's placeholder. It holds the filler token once for each run."""
    runs: list[int]
    """How many tokens each of those stands for. Repeating ids is faster than tokenising them."""
    tensors: dict[str, NDArray[Any]]
    cost: int
    facts: dict[str, Any]
    """Grids and timing: fields of `MediaItem`."""
    positions: list[NDArray[np.int64]] | None = None
    """For M-RoPE, each run's [3, tokens] positions, counted from its start."""
    plan: DecodePlan | None = None
    """How the tensors were made: for `--store compact`, and for boxes to follow."""
    repeatable: bool = True
    """Whether a loader could carry out that plan."""
    orientation: Orientation = UPRIGHT
    """How EXIF turned the file's pixels, before the plan."""


@dataclass(frozen=True)
class Context:
    """What a part needs to know of the sample around its item."""

    images: int = 1
    videos: int = 1
    """How many the document has, to share the sample's totals."""
    seed: str = ""
    prompts: Sequence[Box | Points] = ()
    """Those that refer to this item."""
    decoder: str = "av"
    notes: set[str] = field(default_factory=set)
    stored_grid: bool = False
    """Whether `prompts` refer to the file's pixels as they are stored."""

    def turn(self, orientation: Orientation) -> Orientation:
        """What turns `prompts` upright, given what turned the pixels."""
        return orientation if self.stored_grid else UPRIGHT

    @cached_property
    def draw(self) -> random.Random:
        return random.Random(self.seed)


@dataclass(frozen=True)
class MediaPart(ABC):
    """Turns one kind of media into tokens and tensors. Must pickle without transformers."""

    placeholder: Placeholder
    layout: Layout
    """Its `token_id` is filled in when the model is loaded."""

    @abstractmethod
    def encode(self, media: Media, context: Context) -> EncodedMedia: ...

    @property
    def budgets(self) -> tuple[str, ...]:
        """The fields of `Budgets` that `within` honours."""
        return ()

    @property
    def example_prompt(self) -> str:
        """Holds every marker that it can write."""
        return self.placeholder.text

    def within(self, budgets: Budgets) -> Self:
        """With those of the budgets that are given in place of its own."""
        return self

    def describe(self) -> dict[str, Any]:
        """The settings in effect, for the manifest."""
        return {
            name: value for name, value in _leaves(self) if name not in ("placeholder", "layout")
        }


def _leaves(record: Any) -> Iterator[tuple[str, Any]]:
    """A record's values that are set, with those of the records within it that have budgets."""
    for name, value in (
        (own.name, getattr(record, own.name)) for own in fields(record) if own.repr
    ):
        if hasattr(value, "budgets") and not isinstance(value, MediaPart):
            yield from _leaves(value)
        elif value is not None and not callable(value):
            yield name, value


@dataclass(frozen=True)
class Checkpoint:
    """What transformers loaded. It stays in the parent process."""

    config: Any
    processor: Any
    tokenizer: Any


def _no_media(checkpoint: Checkpoint) -> dict[str, MediaPart]:
    return {}


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...] = ()
    """As in `config.json`."""
    media: Callable[[Checkpoint], dict[str, MediaPart]] = _no_media
    """By kind, with the checkpoint's own budgets."""
    mrope: bool = False
    video_template: Callable[[], str] | None = None
    """For a processor that sets the checkpoint's template aside when there is a video."""
    box_format: str | None = None
    """A key of `BOX_FORMATS`, if its models were trained to write boxes."""


@dataclass(frozen=True)
class Renderer:
    """One way in which turns become tokens: as a chat, or as a document."""

    template: Template
    framing: Framing
    affixes: Affixes
    position: str = "inline"
    trim: bool = False
    wrapper: tuple[str, str] = ("", "")
    """Around each image and video."""
    original: OriginalTargets = field(default_factory=OriginalTargets)
    anywhere: tuple[int, ...] = ()
    """The ids of `original.anywhere`."""
    notes: tuple[str, ...] = ()
    """What holds for every sample in this form."""


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    settings: ModelSettings
    tokenizer: Tokenizer
    chat: Renderer | None
    document: Renderer
    media: Mapping[str, MediaPart]
    tools: Tools = None
    """For conversations that have none."""
    boxes: BoxFormat | None = None
    """If set, boxes and points are written as text."""
    box_notes: tuple[str, ...] = ()
    inapplicable: Inapplicable = field(default_factory=dict)
    """The settings that it does not take."""
