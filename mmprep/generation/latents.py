"""Sizes and frames that suit a video autoencoder: cells of 16 pixels, and 4k + 1 frames."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from mmprep.media.geometry import Size

CELL = 16
STRIDE = 4


def canvas(size: Size, max_pixels: int) -> Size:
    """VACE's size for a video: about its shape, within `max_pixels` and its own area.

    >>> canvas((720, 1280), 480 * 832), canvas((256, 256), 480 * 832)
    ((480, 832), (256, 256))
    """
    cells = max(1, min(max_pixels / CELL**2, (size[0] // CELL) * (size[1] // CELL)))
    rows = min(max(1, round(math.sqrt(cells * size[0] / size[1]))), int(cells))
    return rows * CELL, int(cells / rows) * CELL


def frame_budget(size: Size, max_pixels: int, max_frames: int) -> int:
    """In VACE a video that is smaller than `max_pixels` may have that many more frames.

    >>> frame_budget((720, 1280), 480 * 832, 17), frame_budget((256, 256), 480 * 832, 17)
    (17, 117)
    """
    most = max_pixels / CELL**2
    cells = max(1, min(most, (size[0] // CELL) * (size[1] // CELL)))
    return (int(most * ((max_frames - 1) // STRIDE + 1) / cells) - 1) * STRIDE + 1


def whole_strides(frames: int) -> int:
    """
    >>> [whole_strides(n) for n in (0, 1, 4, 5, 20)]
    [1, 1, 1, 5, 17]
    """
    return max(0, frames - 1) // STRIDE * STRIDE + 1


def spread_frames(
    starts: Sequence[float], end: float, rate: float, most: int, keep_last: bool
) -> list[int]:
    """The frames showing at evenly spaced times: about `rate` a second, or over the whole video.

    `starts` are the frames' times, and `end` is when the last one stops showing.
    """
    middle = (starts[-1] + end) / 2
    count = whole_strides(min(most, len(starts) if keep_last else int(middle * rate)))
    step = (middle if keep_last else count / rate) / max(1, count - 1)
    # Times may be rounded to milliseconds, and one that falls on a frame's start is that frame's.
    return [bisect_right(starts, i * step + 6e-4) - 1 for i in range(count)]


def covering(size: Size, target: Size) -> Size:
    """The size to scale to before the middle is cut out.

    >>> covering((720, 1280), (480, 832))
    (480, 853)
    """
    scale = max(target[0] / size[0], target[1] / size[1])
    return round(scale * size[0]), round(scale * size[1])


def fitting(size: Size, target: Size) -> Size:
    """The size to scale to before padding.

    >>> fitting((100, 300), (480, 832))
    (277, 832)
    """
    scale = min(target[0] / size[0], target[1] / size[1])
    return max(1, int(scale * size[0])), max(1, int(scale * size[1]))
