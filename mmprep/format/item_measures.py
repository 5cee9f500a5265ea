"""The measures of one media item. The decoders fill them in, so this needs no pyarrow."""

from msgspec import Struct

SIDE, COLOUR_SIDE, FRAMES, ENVELOPE, BANDS = 32, 4, 3, 128, 48
PICTURE = SIDE**2 + 2 * COLOUR_SIDE**2 + 2
"""Bytes of a picture's signature: its grey thumbnail, two of colour, and the grey's extremes."""
SIGNATURE_SIZES = {"image": PICTURE, "video": FRAMES * PICTURE, "audio": ENVELOPE + BANDS}


class ItemMeasures(Struct, array_like=True, gc=False):
    kind: str
    digest: int
    """Of the file's bytes, and of which clip, page or channel is shown."""
    signature: bytes | None = None
    """For near copies. None for features, and where what it needs cannot be decoded."""
    height: int | None = None
    width: int | None = None
    duration: float | None = None
    fps: float | None = None
    blank: bool = False
    """Of one colour, or silent."""
    mask: bool = False
    """A generator's mask, which says nothing of what a sample shows."""
