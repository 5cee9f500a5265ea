"""A model as workers see it. Other packages also import from here what a family is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mmprep.chat.boxes import BoxFormat
from mmprep.chat.segments import Template, Tools
from mmprep.chat.spans import Framing
from mmprep.chat.targets import OriginalTargets
from mmprep.chat.tokenizer import Affixes, Tokenizer
from mmprep.format.model import ModelInfo, TokenArray
from mmprep.models.exchange import Exchange
from mmprep.models.family import BuildArray, Checkpoint, Family, Together
from mmprep.models.parts.base import Context, EncodedMedia, MediaPart
from mmprep.models.settings import ModelSettings
from mmprep.settings import Inapplicable

__all__ = ["Checkpoint", "Context", "EncodedMedia", "Family", "MediaPart", "Model", "Renderer"]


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
    """What holds for every sample that it renders."""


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
    token_arrays: Mapping[TokenArray, BuildArray] = field(default_factory=dict)
    exchange: Exchange | None = None
    """If set, samples are encoded by this, and not by a template."""
    together: Together | None = None
    refused: Mapping[str, str] = field(default_factory=dict)
    budget_advice: str = ""
    """These three are the family's."""
