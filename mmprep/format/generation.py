"""Samples for models that generate video: what a reader needs to know of them.

Each is a document whose media entries have no placeholder spans. Their `kind` is one of these.
"""

from msgspec import Struct

CAPTIONS = "captions"
"""For tokenizer N, `ids-N` [candidates, longest] and `lengths-N` [candidates]."""
TARGET, SOURCE, MASK, REFERENCE = "video", "source", "mask", "reference"
"""`pixels` [frames, H, W, 3], or 1 channel for a mask. A still is one frame, to be repeated."""
FEATURES = "features"
"""The tensors of a `.pt` file, under their own names."""


class TextEncoder(Struct, frozen=True):
    length: int
    """What prompts are cut and padded to."""
    pad_id: int
    pad_left: bool
    empty: tuple[int, ...]
    """The ids of a caption that was dropped."""


class GenerationInfo(Struct, frozen=True):
    text_encoders: tuple[TextEncoder, ...]
    conditioned: bool
    """Whether each sample has VACE's source, mask and references, even if they are not stored."""
