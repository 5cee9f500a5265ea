"""Decoding an image, by its content, into upright RGB."""

import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.geometry import Size
from mmprep.media.meter import meter_for
from mmprep.media.orientation import BY_EXIF, UPRIGHT, Orientation
from mmprep.media.pages import ANIMATIONS, extra_for, frame_numbers, open_page
from mmprep.media.signatures import LEAST_SIDE
from mmprep.media.source import open_source
from mmprep.sample import Media

# Not all that Pillow opens: some of its formats run outside programs or accept almost any bytes.
_FORMATS = [
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO"),
    *("PSD", "DDS", "QOI", "SGI", "SUN", "PCX", "TGA"),  # TGA has no magic bytes, so it is last.
]
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,
    TypeError,
    LookupError,
    OverflowError,
    struct.error,
)
# libjpeg's warnings that mean lost pixels. Pillow would fill those in without a word.
_LOST_DATA = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
_HEADER_FIRST = ("JPEG", "MPO", "WEBP", "BMP")
"""Formats whose size and orientation are known once Pillow has opened them."""
_PNG_METADATA = (b"eXIf", b"exif", b"adobe.xmp")
"""Without these, a PNG states no orientation after its pixels."""
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_DCT_FRAMES = b"\xc0\xc1\xc2"
"""The markers of baseline, extended and progressive JPEGs."""


def read_image(source: Media | str, notes: set[str] | None = None) -> NDArray[np.uint8]:
    """[H, W, 3], with transparency composited on white. Of several, its `page` or the first."""
    image = ImageFile(source)
    if notes is not None:
        notes |= image.notes
    return image.pixels()


def read_turned(source: Media | str) -> tuple[NDArray[np.uint8], Orientation]:
    """Also gives how the file's own pixels were turned upright."""
    image = ImageFile(source)
    return image.pixels(), image.orientation


class ImageFile:
    """An image's upright size and orientation from its header, and its pixels on request.

    A format that may state either of them later in the file is decoded at once. `whole` says that
    the caller takes all of its pages, so that a record need not choose one.
    """

    def __init__(self, source: Media | str, whole: bool = False) -> None:
        with open_source(source) as file:
            self.data, self._name = file.read(), file.name
        self._source = source
        self._image: Image.Image | None = None
        self._pixels: NDArray[np.uint8] | None = None
        self._page: int | None = getattr(source, "page", None)
        self.orientation, self.pages, self.is_animation = UPRIGHT, 1, False
        with self._rejecting():
            plain = _plain_jpeg_size(self.data, self._name) if self._page is None else None
            self.size = plain or self._read_header()
        if self.is_ambiguous and not whole and extra_for(self.data) == "pdf":
            raise BadSample(
                "bad_record",
                f"{self._name} has {self.pages} pages; give the record a `page`, counted from 1",
            )

    @property
    def is_ambiguous(self) -> bool:
        """Whether the file holds several pictures, and the record chose none."""
        return self.pages > 1 and self._page is None

    @property
    def notes(self) -> set[str]:
        if not self.is_ambiguous:
            return set()
        if self.is_animation:
            return {"an animation as an image, of which the first frame is used; see `video`"}
        return {"an image of several pages, of which only one is used; choose it with `page`"}

    def pixels(self) -> NDArray[np.uint8]:
        """[H, W, 3], upright, and with transparency composited on white."""
        with self._rejecting():
            if self._pixels is None and self._image is None:
                self._pixels = _decode_strictly(self.data)
            if self._pixels is None:
                self._pixels = self.orientation.apply(self._decode(self._image or self._open()))
        if meter := meter_for(self._source):
            meter.picture(self._pixels, self.data)
        return self._pixels

    def check(self) -> None:
        """Rejects and measures it as `pixels` does. A JPEG is read whole even at a small scale."""
        shrink = next((n for n in (8, 4, 2) if min(self.size) >= n * LEAST_SIDE), 0)
        image, small = self._image, None
        is_jpeg = not image or (image.format == "JPEG" and image.mode in ("RGB", "L"))
        if shrink and is_jpeg and self.orientation == UPRIGHT and _can_shrink(self.data):
            with self._rejecting():
                small = _decode_strictly(self.data, *(-(-side // shrink) for side in self.size))
        meter = meter_for(self._source)
        if small is None or (meter and not meter.shrunk(small, self.size, shrink, self.data)):
            self.pixels()

    def durations(self) -> list[float]:
        """Of an animation's frames, in milliseconds."""
        return [frame.info.get("duration") or 0 for frame in self._seek(range(self.pages))]

    def frames(self, numbers: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """Those of an animation, from 0, each as `pixels` gives the first."""
        return (self.orientation.apply(_to_rgb(frame)) for frame in self._seek(numbers))

    def _seek(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        with self._rejecting():
            image = self._open()
            frames = frame_numbers(image)
        for number in numbers:
            with self._rejecting():
                image.seek(frames[number])
                image.load()
            yield image

    def _read_header(self) -> Size:
        image = self._image = self._open()
        if image.format in _HEADER_FIRST:
            self.orientation = _orientation(image)
        elif image.format != "PNG" or any(sign in self.data for sign in _PNG_METADATA):
            of_tiff = _orientation(image) if image.format == "TIFF" else None
            pixels = self._decode(image)  # A TIFF turns itself upright, and drops its orientation.
            orientation = _orientation(image)
            self._pixels, self.orientation = orientation.apply(pixels), of_tiff or orientation
            return self._pixels.shape[0], self._pixels.shape[1]
        return image.size if self.orientation.swap else (image.height, image.width)

    def _open(self) -> Image.Image:
        image, self.pages = open_page(self.data, self._name, self._page, _FORMATS)
        self.is_animation = self.pages > 1 and image.format in ANIMATIONS
        faults.require_sane_size(self._name, image.height, image.width)
        if image.format == "PNG" and b"IEND" not in self.data:  # Pillow decodes a tail of zeros.
            raise faults.truncated(self._name, "the PNG has no end chunk")
        return image

    def _decode(self, image: Image.Image) -> NDArray[np.uint8]:
        pixels = _decode_jpeg(self.data, image.mode) if image.format in ("JPEG", "MPO") else None
        if pixels is None:
            image.load()
            pixels = _to_rgb(image)
        return pixels

    @contextmanager
    def _rejecting(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except UnidentifiedImageError:
            raise faults.not_a("image", self._name, self.data) from None
        except Image.DecompressionBombError as error:
            raise BadSample("too_large", f"{self._name}: {error} Shrink it") from None
        except _DECODE_ERRORS as error:
            if any(word in str(error).lower() for word in ("truncated", "premature end")):
                raise faults.truncated(self._name, str(error)) from None
            raise faults.damaged(self._name, error) from None


def _orientation(image: Image.Image) -> Orientation:
    try:
        return BY_EXIF.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)), UPRIGHT)
    except _DECODE_ERRORS:
        return UPRIGHT  # Viewers also show an image whose metadata is broken.


def _plain_jpeg_size(data: bytes, path: str) -> Size | None:
    """Of one that cannot state an orientation. Pillow takes far longer over a header."""
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    header = data[: _jpeg_segments(data)[1]]
    if b"Exif\0" in header or b"Orientation" in header:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # The latter for a subsampling that it has no name for.
        return None
    faults.require_sane_size(path, height, width)
    return (height, width) if colours in ("YCbCr", "Gray") else None


def _decode_jpeg(data: bytes, mode: str) -> NDArray[np.uint8] | None:
    """The fast route, bit-exact with Pillow. None leaves CMYK and harmless quirks to Pillow."""
    pixels = _decode_strictly(data)
    if pixels is None:
        # libjpeg tells only its first warning, so a quirk in the header can hide lost pixels.
        _decode_strictly(_without_metadata(data))
    return pixels if mode in ("RGB", "L") else None


def _decode_strictly(data: bytes, height: int = 0, width: int = 0) -> NDArray[np.uint8] | None:
    """At the least scale that gives this size, if one is given."""
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
            data, "RGB", min_height=height, min_width=width, strict=True
        )
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _LOST_DATA):
            raise
        return None
    return pixels


def _jpeg_segments(data: bytes) -> tuple[list[slice], int]:
    """Those of the header, and where the first scan begins."""
    segments, position = [], 2
    while (marker := _JPEG_MARKER.search(data, position)) and marker[0] != b"\xff\xda":
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        segments.append(slice(marker.start(), position))
    return segments, marker.start() if marker else len(data)


def _can_shrink(data: bytes) -> bool:
    """libjpeg decodes a lossless JPEG at its full size, past the end of a smaller buffer."""
    return any(data[segment.start + 1] in _DCT_FRAMES for segment in _jpeg_segments(data)[0])


def _without_metadata(data: bytes) -> bytes:
    """A JPEG without its application segments, or stray bytes between segments."""
    segments, scan = _jpeg_segments(data)
    kept = (data[segment] for segment in segments if data[segment.start + 1] < 0xE0)
    return b"".join([data[:2], *kept, data[scan:]])


def _stretched(levels: NDArray[Any]) -> NDArray[np.uint8]:
    """Values that state no range, from the least to the greatest, as scientific viewers show them.

    Floats from 0 to 1, and anything from 0 to 255, are taken to have that range. NaN is black.
    """
    finite = levels[np.isfinite(levels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low == high or (low >= 0 and high <= 255):
        low, high = 0, 1 if levels.dtype.kind == "f" and high <= 1 else 255
    scaled = levels.astype(np.float64)
    scaled -= low
    scaled *= 255 / (high - low)
    return np.nan_to_num(scaled, copy=False).clip(0, 255, scaled).round(0, scaled).astype(np.uint8)


def _to_rgb(image: Image.Image) -> NDArray[np.uint8]:
    tags = getattr(image, "tag_v2", {})
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # White is zero.
    # Pillow's own conversion of 16 bits clips at 255.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        deep = np.asarray(image)
        grey = (deep >> tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 8).astype(np.uint8)
        if inverted:
            grey = ~grey
        if (transparent := image.info.get("transparency")) is not None:
            grey[deep == transparent] = 255
        return np.repeat(grey[..., None], 3, axis=2)
    signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    if image.mode in ("I", "F") or (image.mode == "L" and signed):
        levels = np.asarray(image)
        if image.mode != "F":  # Pillow has only unsigned bytes and signed words.
            levels = levels.view(f"{'i' if signed or not tags else 'u'}{levels.itemsize}")
        grey = _stretched(levels)
        return np.repeat((~grey if inverted and image.mode != "L" else grey)[..., None], 3, axis=2)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def on_white(rgba: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """[H, W, 4] composited as a transparent image is."""
    return _to_rgb(Image.fromarray(rgba))
