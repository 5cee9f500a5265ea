"""The arithmetic of resizing, tiling and sampling. Sizes are (height, width).

The order of the floating-point steps matters: it decides the cases that fall on a boundary, and
these must fall as they do in the models' processors.
"""

import math
from collections.abc import Iterable
from functools import cache

Size = tuple[int, int]


def patch_aligned_size(
    size: Size, step: int, min_pixels: int, max_pixels: int, frames: int = 1
) -> Size:
    """The nearest multiples of `step` whose area is within bounds (Qwen's `smart_resize`).

    A thin strip keeps a side of one step, as in the processor, even if that passes the bound.

    >>> patch_aligned_size((480, 640), 28, 3136, 12845056)
    (476, 644)
    """
    area = frames * size[0] * size[1]
    steps = [round(side / step) for side in size]
    rounded_area = frames * steps[0] * steps[1] * step * step
    if rounded_area > max_pixels:
        shrink = math.sqrt(area / max_pixels)
        steps = [max(1, math.floor(side / shrink / step)) for side in size]
    elif rounded_area < min_pixels:
        grow = math.sqrt(min_pixels / area)
        steps = [math.ceil(side * grow / step) for side in size]
    return steps[0] * step, steps[1] * step


def _with_long_side(size: Size, long_side: int) -> Size:
    ratio = size[1] / size[0]
    if size[1] >= size[0]:
        return int(long_side / ratio), long_side
    return long_side, int(long_side * ratio)


def long_edge_size(size: Size, long_edge: int, limit: int = 4096) -> Size:
    """Idefics3's first resize: the long side to `long_edge`, the short one up to an even number.

    >>> long_edge_size((480, 640), 2048)
    (1536, 2048)
    """
    height, width = _with_long_side(size, long_edge)
    if size[1] >= size[0]:
        height = max(1, height + height % 2)
    else:
        width = max(1, width + width % 2)
    if max(height, width) > limit:
        height, width = _with_long_side((height, width), limit)
    return max(1, height), max(1, width)


def tile_grid(size: Size, tile: int) -> tuple[int, int]:
    """The rows and columns of tiles that Idefics3 stretches an image to.

    >>> tile_grid((1366, 2048), 512)
    (3, 4)
    """
    height, width = _with_long_side(size, math.ceil(max(size) / tile) * tile)
    return max(1, math.ceil(height / tile)), max(1, math.ceil(width / tile))


def frames_at_rate(
    frames: int, source_fps: float, fps: float, min_frames: int, max_frames: int, multiple: int
) -> int:
    """How many of a video's frames to keep at about `fps`; 0 if it has under `multiple`.

    >>> frames_at_rate(90, 30, 2, 4, 768, 2), frames_at_rate(3, 30, 2, 4, 768, 2)
    (6, 2)
    """
    wanted = min(max(frames / source_fps * fps, min_frames), max_frames, frames)
    return math.floor(wanted / multiple) * multiple


def volume_aligned_size(size: Size, frames: int, step: int, least: int, most: int) -> Size:
    """Like `patch_aligned_size`, with bounds on all frames together (Qwen3-VL's video)."""
    if min(size) < step:
        grow = max(step / size[0], step / size[1])
        size = int(size[0] * grow), int(size[1] * grow)
    return patch_aligned_size(size, step, least, most, frames)


def short_edge_size(size: Size, short_edge: int) -> Size:
    """The short side to `short_edge`, at the same aspect ratio.

    >>> short_edge_size((480, 640), 336)
    (336, 448)
    """
    long_edge = int(short_edge * max(size) / min(size))
    return (long_edge, short_edge) if size[1] <= size[0] else (short_edge, long_edge)


@cache
def _grids(least: int, most: int) -> list[tuple[int, int]]:
    pairs = [(r, c) for c in range(1, most + 1) for r in range(1, most // c + 1) if r * c >= least]
    return sorted(pairs, key=math.prod)


def closest_grid(size: Size, tile: int, least: int, most: int) -> tuple[int, int]:
    """The rows and columns nearest in aspect ratio (InternVL's dynamic tiling).

    Of equally near grids, a larger wins if the image has over half of its pixels.

    >>> closest_grid((600, 800), 448, 1, 12), closest_grid((1000, 1000), 448, 1, 12)
    ((3, 4), (3, 3))
    """
    best, nearest = (1, 1), math.inf
    for rows, columns in _grids(least, most):
        distance = abs(size[1] / size[0] - columns / rows)
        filled = size[0] * size[1] > 0.5 * tile * tile * rows * columns
        if distance < nearest or (distance == nearest and filled):
            best, nearest = (rows, columns), distance
    return best


def best_canvas(size: Size, canvases: Iterable[Size]) -> Size:
    """The one that keeps most pixels of the image, and of those the smallest (LLaVA's anyres)."""

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[1] / size[1], canvas[0] / size[0])
        kept = min(int(size[0] * scale) * int(size[1] * scale), size[0] * size[1])
        return kept, -canvas[0] * canvas[1]

    return max(canvases, key=merit)


def fitted_size(size: Size, canvas: Size) -> Size:
    """The largest within `canvas` at the same aspect ratio.

    >>> fitted_size((100, 300), (384, 768))
    (256, 768)
    """
    down, across = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return min(math.ceil(size[0] * across), canvas[0]), canvas[1]
    return canvas[0], min(math.ceil(size[1] * down), canvas[1])


def grid_points(size: Size, count: int) -> list[tuple[float, float, int]]:
    """The centres of a square grid of at most `count` cells, as x, y and 1, column by column.

    >>> grid_points((50, 100), 1)
    [(50.0, 25.0, 1)]
    """
    side = math.isqrt(count)
    return [
        ((x + 0.5) * size[1] / side, (y + 0.5) * size[0] / side, 1)
        for x in range(side)
        for y in range(side)
    ]


def window_starts(samples: int, window: int, hop: int) -> range:
    """Where the windows begin that cover a sound.

    >>> list(window_starts(1_040_000, 480_000, 400_000))
    [0, 400000, 800000]
    """
    return range(0, max(0, samples - window) + hop, hop)
