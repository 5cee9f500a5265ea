"""`--store compact`: an item's original bytes, and the steps that make its tensors of them."""

from collections.abc import Mapping

from msgspec import Struct

ORIGINAL = "original"
"""The `encoding` of such an item, and the name of the uint8 member that holds the bytes."""


class Resize(Struct, frozen=True, array_like=True, tag="resize"):
    size: tuple[int, int]
    resample: str


class Centre(Struct, frozen=True, array_like=True, tag="centre"):
    """Pad with `fill`, or crop."""

    size: tuple[int, int]
    fill: tuple[int, ...] = (0, 0, 0)


class Reverse(Struct, frozen=True, array_like=True, tag="bgr"):
    pass


Steps = tuple[Resize | Centre | Reverse, ...]
"""From an upright RGB picture to one canvas."""


class TensorRecipe(Struct):
    """Each frame gives these canvases, which are cut row by row, until the tensor is full."""

    shape: tuple[int, ...]
    canvases: list[Steps]


class PixelRecipe(Struct, tag="pictures", tag_field="of", omit_defaults=True):
    outputs: dict[str, TensorRecipe]
    frames: list[int]
    """Of the video, or else of the images."""
    ends: list[int] | None = None
    """Where each image ends, if the bytes are images one after another."""
    decoder: str = "av"


class MelRecipe(Struct, tag="sound", tag_field="of", omit_defaults=True):
    """How a sound becomes `mel`. Lengths count samples."""

    rate: int
    longest: int
    window: int
    stride: int
    hop: int
    level: str
    bands: int
    filters: bytes
    """[bands, FFT size / 2 + 1] as little-endian float32, compressed with zlib."""
    clip: tuple[float, float | None] | None = None


DecodeRecipe = PixelRecipe | MelRecipe
DecodePlan = Mapping[str, list[Steps]] | MelRecipe
"""How an item's tensors were made. For pictures, by tensor, the canvases of each frame."""
