"""Coded frames become what a player shows. av leaves that to its caller."""

from collections.abc import Iterable, Iterator

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import VideoReformatter

from mmprep.media import faults
from mmprep.media.image import on_white
from mmprep.media.orientation import Orientation
from mmprep.media.resize import Pixels, resize


def displayed(
    frames: Iterable[av.VideoFrame], stream: av.VideoStream, path: str
) -> Iterator[Pixels]:
    """RGB on white, with square pixels, turned and mirrored as the file asks."""
    reformatter, aspect, orientation = VideoReformatter(), pixel_aspect(stream), None
    for frame in frames:
        size = frame.height, max(1, round(frame.width * aspect))
        faults.require_sane_size(path, *size)
        clear = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
        converted = reformatter.reformat(frame, format="rgba" if clear else "rgb24", threads=1)
        pixels = converted.to_ndarray().astype(np.uint8, copy=False)
        pixels = resize(on_white(pixels) if clear else pixels, size, "bicubic")
        orientation = orientation or orientation_of(frame)
        yield orientation.apply(pixels)


def pixel_aspect(stream: av.VideoStream) -> float:
    """Width over height. Scalers state ratios near 1 only to make up for their rounding."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return aspect if abs(aspect - 1) > 0.01 else 1


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """The display matrix takes the coded point (x, y) to (a·x + c·y, b·x + d·y)."""
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swap, rows, columns = (True, b, c) if abs(b) > abs(a) else (False, d, a)
    return Orientation(swap, -1 if rows < 0 else 1, -1 if columns < 0 else 1)
