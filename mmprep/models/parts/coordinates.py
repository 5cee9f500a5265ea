"""Following boxes and points from a record's picture to the one that the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmprep.errors import BadSample
from mmprep.format.compact import Centre, Resize, Steps
from mmprep.media.geometry import Size, grid_points
from mmprep.media.orientation import Orientation
from mmprep.models.parts.base import Context
from mmprep.sample import Box, Points

Coordinates = tuple[float, ...]
"""Left, top, right and bottom, or x and y."""
_EXTENTS = {"0-1": 1, "0-1000": 1000}


def upright(prompt: Box | Points, size: Size, turn: Orientation, name: str) -> list[Coordinates]:
    """In pixels of the upright picture, which has `size` and is the given one after `turn`."""
    height, width = size[::-1] if turn.swap else size
    extent = _EXTENTS.get(prompt.units)
    across, down = (width / extent, height / extent) if extent else (1, 1)
    # Annotations are often rounded outwards.
    slack = max(1, max(size) / 1000) if extent else 1

    def turned(x: float, y: float) -> tuple[float, float]:
        if not (-slack <= x * across <= width + slack and -slack <= y * down <= height + slack):
            raise BadSample(
                "bad_record",
                f"({x:g}, {y:g}), in {prompt.units}, lies outside {name}, which is "
                f"{width}x{height}; check its units, and --box-grid if the image has an EXIF "
                "orientation",
            )
        x, y = (y * down, x * across) if turn.swap else (x * across, y * down)
        return x if turn.columns > 0 else size[1] - x, y if turn.rows > 0 else size[0] - y

    if isinstance(prompt, Points):
        return [turned(x, y) for x, y, _ in prompt.points]
    left, top, right, bottom = prompt.box
    xs, ys = zip(turned(left, top), turned(right, bottom), strict=True)
    if left > right or top > bottom:
        raise BadSample("bad_record", f"a box in {name} is inside out; give x1, y1, x2, y2")
    return [(min(xs), min(ys), max(xs), max(ys))]


@dataclass(frozen=True)
class Projection:
    """Where a picture lies on the canvas that some steps make of it. Pairs are down and across."""

    size: Size
    scale: tuple[float, float] = (1, 1)
    shift: tuple[float, float] = (0, 0)

    @classmethod
    def of(cls, size: Size, steps: Steps) -> Self:
        view = cls(size)
        for step in steps:
            (height, width), (down, across), (top, left) = view.size, view.scale, view.shift
            if isinstance(step, Resize):
                y, x = step.size[0] / height, step.size[1] / width
                view = cls(step.size, (down * y, across * x), (top * y, left * x))
            elif isinstance(step, Centre):
                # Towards zero: padded or cropped, an odd pixel goes after the picture.
                y, x = int((step.size[0] - height) / 2), int((step.size[1] - width) / 2)
                view = cls(step.size, view.scale, (top + y, left + x))
        return view

    def shares(self, place: Coordinates) -> Coordinates:
        """From pixels of the picture. Beyond 0 and 1 is what was cropped."""
        axes = [1, 0] * (len(place) // 2)
        return tuple(
            (value * self.scale[axis] + self.shift[axis]) / self.size[axis]
            for value, axis in zip(place, axes, strict=True)
        )


def projections(
    size: Size, canvases: Sequence[Steps], tiled: Size | None
) -> tuple[Projection, Projection]:
    """The canvas that the text describes, and the one that is shown: that of the size `tiled`.

    They differ where tiles are padded beside an overview that is not, since the model then
    drops the features of the padding.
    """
    made = [(Projection.of(size, steps), steps) for steps in canvases]
    made.sort(key=lambda pair: pair[0].size != tiled)
    whole = (view for view, steps in made if not any(isinstance(s, Centre) for s in steps))
    return next(whole, made[0][0]), made[0][0]


SAM_FRAMES = "sam_frames"
MAX_SAM_FRAMES = 100
POINT_MEMBERS = ("points", "boxes")


def point_prompts(
    size: Size, turned: Orientation, count: int, context: Context, name: str
) -> dict[str, NDArray[Any]]:
    """`points` [n, 3] as x, y and a flag, and the record's `boxes` [k, 4], in upright pixels."""
    boxes, given = list[Coordinates](), list[tuple[float, float, int]]()
    for prompt in context.prompts:
        places = upright(prompt, size, context.turn(turned), name)
        if isinstance(prompt, Box):
            boxes += places
        else:
            given += [(x, y, point[2]) for (x, y), point in zip(places, prompt.points, strict=True)]
    points = given or grid_points(size, count)
    if boxes:
        uniform = context.draw.uniform
        points = [(uniform(x1, x2), uniform(y1, y2), 1) for x1, y1, x2, y2 in boxes] + given
        points += [(0, 0, 0)] * (count - len(points))
    return {
        "points": np.array(points, np.float32),
        "boxes": np.array(boxes, np.float32).reshape(-1, 4),
    }
