"""An image file that is given as a video: an animated WebP, PNG or AVIF, or a file of pages."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate

from msgspec.structs import replace

from mmprep.media import faults
from mmprep.media.image import ImageFile
from mmprep.media.pages import brands_of, extra_for
from mmprep.media.resize import Pixels
from mmprep.media.video.listed import ImageFrames, even_timeline
from mmprep.media.video.timeline import Timeline
from mmprep.sample import Image

_UNSTATED = 100
"""Milliseconds for which browsers show a frame that is given none."""


def is_image_file(head: bytes) -> bool:
    """Whether a file that begins so may hold several pictures. A GIF is left to FFmpeg."""
    return (
        head.startswith((b"\x89PNG", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))
        or head[8:12] == b"WEBP"
        or b"avis" in brands_of(head)
        or extra_for(head) is not None
    )


class AnimatedFrames:
    """Frames build on each other and state their own durations, so all are decoded once first."""

    def __init__(self, file: ImageFile, fps: float | None, name: str) -> None:
        faults.require_sane_length(name, file.pages)
        self._file, stated = file, file.durations()
        if not any(stated):
            self.timeline = even_timeline(len(stated), fps, name)
            return
        *ticks, end = accumulate((round(1000 * (ms or _UNSTATED)) for ms in stated), initial=0)
        self.timeline = Timeline(ticks, Fraction(1, 10**6), len(ticks) * 10**6 / end)

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        return self._file.frames(numbers)


def frames_of(image: Image, fps: float | None, name: str) -> AnimatedFrames | ImageFrames | None:
    """None if the file holds only one picture, or the record has chosen one."""
    if image.page is not None or (file := ImageFile(image, whole=True)).pages == 1:
        return None
    if file.is_animation:
        return AnimatedFrames(file, fps, name)
    return ImageFrames([replace(image, page=n + 1) for n in range(file.pages)], fps, name)
