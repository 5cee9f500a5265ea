"""What every part is: a way to turn one kind of media into tokens and tensors."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmprep.chat.segments import Placeholder
from mmprep.format.compact import DecodePlan
from mmprep.format.layouts import Layout
from mmprep.media.orientation import UPRIGHT, Orientation
from mmprep.models.budgets import Budgets
from mmprep.sample import Box, Media, Points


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
    """How the tensors are made: for `--store compact`, and for boxes to follow."""
    repeatable: bool = True
    """Whether a loader could carry out that plan."""
    orientation: Orientation = UPRIGHT
    """How EXIF turned the file's pixels, before the plan."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the tensors that the plan makes, so that they are known before any is decoded."""
    token_values: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For a per-token array of the family, its value at each id of the prompt."""
    sound: "EncodedMedia | None" = None
    """A video's own. Its runs stand between the video's, in the video's `prompt` and `runs`."""

    @property
    def decoded_bytes(self) -> int:
        """With any pixels that are left for the loader to make."""
        unmade = (shape for name, shape in self.shapes.items() if name not in self.tensors)
        return sum(tensor.nbytes for tensor in self.tensors.values()) + sum(map(math.prod, unmade))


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
    compact: bool = False
    """Whether the file's own bytes are stored in place of tensors, where they are smaller."""
    snap: float = 0
    """Seconds by which a video's frame may move to a key frame."""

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

    @property
    def pixels_per_token(self) -> int | None:
        """If its budgets count pixels."""
        return None

    def completed(self, encoded: EncodedMedia, media: Media, context: Context) -> EncodedMedia:
        """For a part that plans: with any tensors that follow from the plan, and from no pixels."""
        return encoded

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
    for name in (shown.name for shown in fields(record) if shown.repr):
        value = getattr(record, name)
        if hasattr(value, "budgets") and not isinstance(value, MediaPart):
            yield from _leaves(value)
        elif value is not None and not callable(value):
            yield name, value
