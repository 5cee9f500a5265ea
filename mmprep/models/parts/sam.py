"""What a segmentation model gets beside the tiles: unresized pictures, and points in them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmprep.media.geometry import Size, grid_points
from mmprep.media.orientation import Orientation
from mmprep.models.parts.base import Context
from mmprep.models.parts.coordinates import Coordinates, upright
from mmprep.sample import Box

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
