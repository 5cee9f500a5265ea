"""Small pictures for the page, with what is drawn over them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import NDArray
from PIL import Image

from mmprep.format.meta import Mark

LARGE, SMALL = 640, 240
"""The longest side, in pixels."""


@dataclass
class Figure:
    uri: str
    width: int
    height: int
    caption: str
    role: str = "main"
    """Or `small`, or `wide` for what has a time axis."""
    across: Sequence[float] = ()
    down: Sequence[float] = ()
    """These two are where lines part it, as shares of its width and height."""
    marks: list[Mark] = field(default_factory=list)

    @classmethod
    def of(cls, image: Image.Image, caption: str = "", role: str = "main") -> Self:
        image.save(data := io.BytesIO(), "JPEG", quality=82)
        uri = "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
        return cls(uri, *image.size, caption, role)


@dataclass
class Gallery:
    """One media item."""

    title: str
    figures: list[Figure]
    note: str = ""


def shrunk(pixels: NDArray[Any], side: int) -> Image.Image:
    """From [H, W, 3], or [H, W, 1] for a mask."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return image
