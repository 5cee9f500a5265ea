"""Videos whose frames carry no times: a list of images, a folder of them, or an array."""

import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from mmprep import storage
from mmprep.errors import BadSample
from mmprep.media import faults
from mmprep.media.image import ImageFile, on_white
from mmprep.media.resize import Pixels
from mmprep.media.source import name_of
from mmprep.media.video.timeline import Timeline
from mmprep.sample import Image, Video

ASSUMED_FPS = 2.0
"""For frames whose record gives no rate, as in qwen-vl-utils."""
NPY_MAGIC = b"\x93NUMPY"
_NOT_FRAMES = re.compile(r"\..*|thumbs\.db|.*\.(txt|json|jsonl|csv|xml|ya?ml|md|ini)", re.I)


def even_timeline(frames: int, fps: float | None, name: str) -> Timeline:
    if fps is not None and not 1e-6 < fps < 1e6:
        raise BadSample("bad_record", f"{name} is given {fps} frames a second; mend its `fps`")
    faults.require_sane_length(name, frames)
    rate = float(fps or ASSUMED_FPS)
    return Timeline(list(range(frames)), 1 / Fraction(rate), rate, listed=True, assumed=not fps)


def _by_name(name: str) -> tuple[list[str | int], str]:
    """Numbers sort by value, so that 10.jpg follows 9.jpg."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def listed_frames(video: Video) -> list[Image] | None:
    """The images of a list or a folder; None if the video is one file."""
    if video.frames:
        return video.frames
    return frames_in(video.path) if video.offset is None and storage.is_folder(video.path) else None


def frames_in(folder: str) -> list[Image]:
    names = [name for name in storage.names_in(folder) if not _NOT_FRAMES.fullmatch(name)]
    if not names:
        raise BadSample("missing_media", f"the folder {folder} holds no frames; restore them")
    return [Image(storage.join(folder, name)) for name in sorted(names, key=_by_name)]


class ImageFrames:
    """`still` frames are one image, of which only the first picture is wanted."""

    def __init__(
        self, images: Sequence[Image], fps: float | None, name: str, still: bool = False
    ) -> None:
        self._images, self.timeline = images, even_timeline(len(images), fps, name)
        self._still = still

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        previous = None
        for image in (self._images[number] for number in numbers):
            if image != previous:
                previous, file = image, ImageFile(image)
                if file.is_ambiguous and not self._still:
                    raise BadSample(
                        "bad_media",
                        f"{name_of(image)} is listed as one frame, but holds {file.pages}; give "
                        "it a `page`, or a list of its own to make it a video",
                    )
                pixels = file.pixels()
            yield pixels


class ArrayFrames:
    """A `.npy` of uint8 [frames, H, W], with 1, 3 (RGB) or 4 (RGBA) channels last, or none."""

    def __init__(self, file: BinaryIO, fps: float | None) -> None:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, fortran, dtype = read(file)
        except (ValueError, SyntaxError, TypeError, TokenError) as error:
            raise faults.damaged(file.name, error) from None
        full = (*shape, 1) if len(shape) == 3 else shape
        if (
            dtype != np.uint8
            or fortran
            or len(full) != 4
            or full[3] not in (1, 3, 4)
            or min(full) < 1
        ):
            raise BadSample(
                "bad_media",
                f"{file.name} holds {dtype} {list(shape)}{' in Fortran order' * fortran}; "
                "save a video as uint8 [frames, height, width, 3], in C order",
            )
        faults.require_sane_size(file.name, *full[1:3])
        self._file, self._start, self._shape = file, file.tell(), full[1:]
        self.timeline = even_timeline(full[0], fps, file.name)
        if (size := file.seek(0, 2)) < (declared := self._start + math.prod(full)):
            raise faults.truncated(file.name, f"{size:,} of {declared:,} bytes")

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        size, channels = math.prod(self._shape), self._shape[2]
        for number in numbers:
            self._file.seek(self._start + number * size)
            pixels = np.frombuffer(self._file.read(size), np.uint8).reshape(self._shape)
            yield on_white(pixels) if channels == 4 else pixels.repeat(3 // channels, axis=2)
